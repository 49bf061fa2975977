// What the kernels are built from: vectors, a product of small matrices, and a loop over XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Index = int64_t;
using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Result = ffi::ResultBuffer<ffi::F32>;

// Heads are a multiple of a `Vector` wide. AVX-512 has twice the registers, each twice as wide, for what fills them.
// Sums run in the same order in either, so the result is the same.
#ifdef __AVX512F__
constexpr int kWide = 8, kWidest = 16;
#else
constexpr int kWide = 8, kWidest = 8;
#endif
constexpr float kHidden = -1e30f;
typedef float Vector __attribute__((vector_size(4 * kWide)));
typedef float Widest __attribute__((vector_size(4 * kWidest)));
typedef int32_t Whole __attribute__((vector_size(4 * kWide)));
typedef int32_t WidestWhole __attribute__((vector_size(4 * kWidest)));

// Each is one instruction. Through a reference to a vector, Clang would take the place to be aligned.
template <typename T = Vector>
inline T load(const void* place) {
  T x;
  std::memcpy(&x, place, sizeof x);
  return x;
}
template <typename T>
inline void store(float* place, T x) { std::memcpy(place, &x, sizeof x); }

inline Widest filled(float value) { return value - Widest{}; }
inline Widest larger(Widest a, Widest b) { return a > b ? a : b; }
inline Index pieces(Index count, Index size) { return (count + size - 1) / size; }

inline float sum_of(Vector x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

// For x below 88. It is exactly 0 below -80, so that no weight is denormal.
inline Widest exponential(Widest x) {
  constexpr float kRounder = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
  Widest rounded = x * 1.44269504f + kRounder, twos = rounded - kRounder;
  Widest r = x - twos * 0.693359375f + twos * 2.12194440e-4f, series = filled(1 / 720.f);
  for (float term : {1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f}) series = series * r + term;
  return x < -80.f ? Widest{} : series * Widest((WidestWhole(rounded) + 127) << 23);
}

// For a few numbers, where a call to memcpy would cost more than the copy.
inline void copy(const float* from, Index count, float* to) {
  Index i = 0;
  for (; i + kWide <= count; i += kWide) store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = from[i];
}

#ifdef __clang__
#define SHUFFLED(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLED(a, b, ...) __builtin_shuffle(a, b, Whole{__VA_ARGS__})
#endif

// to(j)[i] = from(i)[j], for i below `rows` and j below `columns`.
template <typename From, typename To>
inline void transpose(Index rows, Index columns, From from, To to) {
  const Index whole_rows = rows - rows % kWide, whole_columns = columns - columns % kWide;
  for (Index i = 0; i < whole_rows; i += kWide) {
    for (Index j = 0; j < whole_columns; j += kWide) {
      Vector x[kWide], y[kWide];
#pragma GCC unroll 8
      for (int k = 0; k < kWide; ++k) x[k] = load(from(i + k) + j);
#pragma GCC unroll 8
      for (int k = 0; k < kWide; k += 2) {
        y[k] = SHUFFLED(x[k], x[k + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        y[k + 1] = SHUFFLED(x[k], x[k + 1], 2, 10, 3, 11, 6, 14, 7, 15);
      }
#pragma GCC unroll 8
      for (int k = 0; k < kWide; k += 2) {
        const int first = k / 4 * 4 + k % 4 / 2;
        x[k] = SHUFFLED(y[first], y[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        x[k + 1] = SHUFFLED(y[first], y[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
      }
#pragma GCC unroll 8
      for (int k = 0; k < kWide / 2; ++k) {
        store(to(j + k) + i, SHUFFLED(x[k], x[k + 4], 0, 1, 2, 3, 8, 9, 10, 11));
        store(to(j + k + 4) + i, SHUFFLED(x[k], x[k + 4], 4, 5, 6, 7, 12, 13, 14, 15));
      }
    }
  }
  for (Index i = whole_columns < columns ? 0 : whole_rows; i < rows; ++i)
    for (Index j = i < whole_rows ? whole_columns : 0; j < columns; ++j) to(j)[i] = from(i)[j];
}

// Memory that is the calling thread's until it asks again with the same `Owner`.
template <typename Owner, typename T = float>
T* scratch(Index count) {
  thread_local std::vector<T> memory;
  if (Index(memory.size()) < count + 16) memory.resize(count + 16);
  return memory.data() + (64 - reinterpret_cast<uintptr_t>(memory.data()) % 64) % 64 / sizeof(T);
}

// A tile of `multiply` whose sums stay in registers. `ahead(first, k)` is a place to have fetched meanwhile.
template <int kRows, int kVectors, bool kAdds, typename V = Vector, typename Left, typename Right, typename Out,
          typename Ahead = std::nullptr_t>
inline void tiles(Index first, Index rows, Index column, Index depth, Left left, Right right, Out out, Ahead ahead = {}) {
  constexpr int kStep = sizeof(V) / sizeof(float);
  for (; first + kRows <= rows; first += kRows) {
    V sums[kRows][kVectors] = {};
    for (Index k = 0; k < depth; ++k) {
      const float* row = right(k) + column;
      if constexpr (!std::is_null_pointer_v<Ahead>) __builtin_prefetch(ahead(first, k), 0, 2);
#pragma GCC unroll 12
      for (int i = 0; i < kRows; ++i) {
        float factor = left(first + i, k);
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * load<V>(row + j * kStep);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) {
        float* place = out(first + i) + column + j * kStep;
        store(place, kAdds ? load<V>(place) + sums[i][j] : sums[i][j]);
      }
    }
  }
  if constexpr (kRows > 1) tiles<(kRows > 6 ? kRows / 2 : kRows - 1), kVectors, kAdds, V>(first, rows, column, depth, left, right, out);
}

// out = left * right, or += with `kAdds`. `left(i, k)` is a number, and `right(k)` and `out(i)` point to rows, of a
// multiple of `kWide` columns. Each sum runs over k in order, so a row's result does not depend on the other rows.
template <bool kAdds = false, typename Left, typename Right, typename Out>
inline void multiply(Index rows, Index columns, Index depth, Left left, Right right, Out out) {
  Index column = 0, vectors = columns / kWide;
  if constexpr (kWidest > kWide) {
    for (; column + 4 * kWidest <= columns; column += 4 * kWidest)
      tiles<6, 4, kAdds, Widest>(0, rows, column, depth, left, right, out);
    for (; column + 2 * kWidest <= columns; column += 2 * kWidest)
      tiles<8, 2, kAdds, Widest>(0, rows, column, depth, left, right, out);
    vectors -= column / kWide;
  }
  if (rows <= 3 && vectors % 4 == 0)
    for (; column < columns; column += 4 * kWide) tiles<3, 4, kAdds>(0, rows, column, depth, left, right, out);
  if (vectors % 3 == 0)
    for (; column < columns; column += 3 * kWide) tiles<4, 3, kAdds>(0, rows, column, depth, left, right, out);
  for (; column + 2 * kWide <= columns; column += 2 * kWide)
    tiles<6, 2, kAdds>(0, rows, column, depth, left, right, out);
  if (column < columns) tiles<6, 1, kAdds>(0, rows, column, depth, left, right, out);
}

// Runs `task(i)` for each i below `count`. Tasks write to places of their own, so the threads change no result.
// The caller takes tasks too, and waits only for those that have begun: a busy pool cannot block it.
template <typename Task>
void in_parallel(ffi::ThreadPool& pool, Index count, Index multiplications, const Task& task) {
  constexpr Index kWorthAThread = 1 << 20;
  const Index threads = std::min({count, multiplications / kWorthAThread + 1, std::max<Index>(pool.num_threads(), 1)});
  struct Counts {
    std::vector<std::atomic<Index>> begun;
    std::atomic<Index> joined{0}, ended{0};
  };
  std::shared_ptr<Counts> counts(new Counts{std::vector<std::atomic<Index>>(threads)});
  // A thread takes its own share in order, so that what it has fetched ahead is its own, and then helps the others.
  auto work = [counts, count, threads, &task] {
    for (Index own = counts->joined++, turn = own; turn < own + threads; ++turn) {
      const Index share = turn % threads, first = share * count / threads, end = (share + 1) * count / threads;
      for (Index i; (i = first + counts->begun[share]++) < end; ++counts->ended) task(i);
    }
  };
  for (Index i = 1; i < threads; ++i) pool.Schedule(decltype(work)(work));
  work();
  while (counts->ended < count) std::this_thread::yield();
}
