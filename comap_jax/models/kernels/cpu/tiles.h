// What the kernels are built from: vectors, and a product of small matrices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Index = int64_t;
using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Flags = ffi::Buffer<ffi::PRED>;
using Result = ffi::ResultBuffer<ffi::F32>;

// Queries are [batch, length, kv_heads, group, dim], and keys and values [batch, length, kv_heads, dim].
struct Heads {
  Index batch, length, kv_heads, group, dim;

  Index tokens() const { return batch * length; }
  Index key_width() const { return kv_heads * dim; }
  Index query_width() const { return group * key_width(); }
};

// The arrays that attention reads and writes, or their gradients.
struct Attention {
  float *queries, *keys, *values, *outputs;
};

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
inline void store(float* place, T x) {
  std::memcpy(place, &x, sizeof x);
}

inline Widest filled(float value) { return value - Widest{}; }
inline Widest larger(Widest a, Widest b) { return a > b ? a : b; }
inline Index pieces(Index count, Index size) { return (count + size - 1) / size; }

inline float sum_of(Vector x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

// For x below 88. It is exactly 0 below -80, so that no weight is denormal.
inline Widest exponential(Widest x) {
  constexpr float kRounder = 12582912.f;  // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
  Widest rounded = x * 1.44269504f + kRounder, twos = rounded - kRounder;
  Widest r = x - twos * 0.693359375f + twos * 2.12194440e-4f, series = filled(1 / 720.f);
  series = (((((series * r + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f) * r + 0.5f) * r + 1.f) * r + 1.f;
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

// A strip of `multiply`, in tiles whose sums stay in registers.
template <int kRows, int kVectors, typename V, typename Left, typename Right, typename Out, typename Ahead>
inline void tiles(Index first, Index rows, Index column, Index depth, Left left, Right right, Out out, bool adds,
                  Ahead ahead) {
  constexpr int kStep = sizeof(V) / sizeof(float);
  for (; first + kRows <= rows; first += kRows) {
    V sums[kRows][kVectors] = {};
    for (Index k = 0; k < depth; ++k) {
      const float* row = right(k) + column;
      if constexpr (!std::is_null_pointer_v<Ahead>) __builtin_prefetch(ahead(first, k, kRows), 0, 2);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) {
        float factor = left(first + i, k);
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * load<V>(row + j * kStep);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      float* place = out(first + i) + column;
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j)
        store(place + j * kStep, adds ? load<V>(place + j * kStep) + sums[i][j] : sums[i][j]);
    }
  }
  constexpr int kFewer = kRows > 4 ? 4 : kRows == 4 ? 3 : 1;
  if constexpr (kRows > 1) tiles<kFewer, kVectors, V>(first, rows, column, depth, left, right, out, adds, nullptr);
}

// out = left * right, or += if it `adds`. `left(i, k)` is a number, and `right(k)` and `out(i)` point to rows, of a
// multiple of `kWide` columns. Each sum runs over k in order, so a row's result does not depend on the other rows.
// `ahead(i, k, count)` is a place to have fetched while the tile of `count` rows from i is at k.
template <typename Left, typename Right, typename Out, typename Ahead = std::nullptr_t>
inline void multiply(Index rows, Index columns, Index depth, Left left, Right right, Out out, bool adds = false,
                     Ahead ahead = {}) {
  Index column = 0;
#define STRIPS(kRows, kVectors, V)                                                                      \
  for (constexpr Index kStrip = kVectors * sizeof(V) / 4; column + kStrip <= columns; column += kStrip) \
  tiles<kRows, kVectors, V>(0, rows, column, depth, left, right, out, adds, ahead)
#ifdef __AVX512F__
  STRIPS(6, 4, Widest);
  STRIPS(8, 3, Widest);
  STRIPS(8, 2, Widest);
  STRIPS(8, 1, Widest);
#else
  if (rows <= 3 && columns % (4 * kWide) == 0) STRIPS(3, 4, Vector);
  if (columns % (3 * kWide) == 0) STRIPS(4, 3, Vector);
  STRIPS(6, 2, Vector);
#endif
  STRIPS(8, 1, Vector);
}
