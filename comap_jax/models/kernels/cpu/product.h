// A matrix product that copies only its smaller operand. XLA's would copy all the weights for every token decoded.
#pragma once

#include "tiles.h"

template <typename T>
struct Matrix {
  T* data;
  Index rows, columns, down, across;

  T& operator()(Index row, Index column) const { return data[row * down + column * across]; }
  Matrix transposed() const { return {data, columns, rows, across, down}; }
};

// `right` is copied into panels of a few columns. A task takes a block of the rows of `left`, where they lie.
template <typename V, int kRows, int kVectors>
inline void by_panels(ffi::ThreadPool& pool, Matrix<const float> left, Matrix<const float> right, Matrix<float> out) {
  static constexpr Index kPanel = kVectors * sizeof(V) / sizeof(float), kDeepest = 768;
  const Index depth = left.columns, panels = pieces(out.columns, kPanel), step = pieces(depth, pieces(depth, kDeepest));
  float* packed = scratch<struct Panels>(panels * depth * kPanel);
  in_parallel(pool, panels, 8 * depth * out.columns, [&](Index index) {
    const Index first = index * kPanel, width = std::min(kPanel, out.columns - first);
    auto row = [panel = packed + first * depth](Index k) { return panel + k * kPanel; };
    if (width < kPanel) std::fill_n(row(0), depth * kPanel, 0.f);
    if (right.across > 1) return transpose(width, depth, [=](Index j) { return &right(0, first + j); }, row);
    for (Index k = 0; k < depth; ++k) copy(&right(k, first), width, row(k));
  });

  const Index block = panels == 1 && left.across == 1 ? 24 : 48;
  in_parallel(pool, pieces(out.rows, block), out.rows * depth * panels * kPanel, [&](Index index) {
    const Index top = index * block, rows = std::min(block, out.rows - top), down = left.down, across = left.across;
    float* all_sums = scratch<struct Sums>(panels * block * kPanel);
    for (Index start = 0; start < depth; start += step) {
      for (Index first = 0; first < out.columns; first += kPanel) {
        const Index width = std::min(kPanel, out.columns - first), deep = std::min(step, depth - start);
        auto panel = [at = packed + first * depth + start * kPanel](Index k) { return at + k * kPanel; };
        auto sums = [at = all_sums + (step < depth ? first * block : 0)](Index i) { return at + i * kPanel; };
        auto add = [&](auto factors, auto ahead) {
          if (start) tiles<kRows, kVectors, true, V>(0, rows, 0, deep, factors, panel, sums, ahead);
          else tiles<kRows, kVectors, false, V>(0, rows, 0, deep, factors, panel, sums, ahead);
        };
        const float* corner = &left(top, start);
        auto by_rows = [=](Index i, Index k) -> const float& { return corner[i * down + k]; };
        auto by_columns = [=](Index i, Index k) -> const float& { return corner[k * across + i]; };
        // The first panel would wait for memory, and when decoding it is the only one. Memory is quickest in order.
        const float* following = &left(top + block, 0) + start * block;
        auto next_block = [=](Index i, Index k) { return following + i * deep + k * kRows; };
        auto next_tile = [=](Index i, Index k) { return &by_columns(i + kRows + (k & (kRows > 8 ? 15 : 7)), k); };
        auto with = [&](auto factors, auto ahead) { first ? add(factors, nullptr) : add(factors, ahead); };
        across == 1 ? with(by_rows, next_block) : with(by_columns, next_tile);

        if (start + deep < depth) continue;
        if (out.across > 1) transpose(rows, width, sums, [=](Index j) { return &out(top, first + j); });
        else
          for (Index i = 0; i < rows; ++i) copy(sums(i), width, &out(top + i, first));
      }
    }
  });
}

inline void by_best_panels(ffi::ThreadPool& pool, Matrix<const float> left, Matrix<const float> right, Matrix<float> out) {
#ifdef __AVX512F__
  if (out.columns > 16) return by_panels<Widest, 12, 2>(pool, left, right, out);
  by_panels<Widest, 12, 1>(pool, left, right, out);
#else
  if (out.columns > kWide) return by_panels<Vector, 6, 2>(pool, left, right, out);
  by_panels<Vector, 12, 1>(pool, left, right, out);
#endif
}

inline bool are_zeros(const float* row, Index count) {
  Whole others = {};
  Index i = 0;
  for (; i + kWide <= count; i += kWide) others |= load(row + i) != 0.f;
  for (; i < count; ++i) others[0] |= row[i] != 0;
  return sum_of(__builtin_convertvector(others & 1, Vector)) == 0;
}

inline ffi::Error product(ffi::ThreadPool pool, Floats a, Floats b, Result c, bool transpose_left,
                          bool transpose_right) {
  auto matrix = [](const Floats& x, bool transpose) {
    Matrix<const float> stored{x.typed_data(), x.dimensions()[0], x.dimensions()[1], x.dimensions()[1], 1};
    return transpose ? stored.transposed() : stored;
  };
  auto left = matrix(a, transpose_left), right = matrix(b, transpose_right);
  // Padding comes last and is all zeros, as are its gradients, so its rows need no arithmetic.
  while (!transpose_left && left.rows && are_zeros(&left(left.rows - 1, 0), left.columns)) --left.rows;
  std::fill(c->typed_data() + left.rows * right.columns, c->typed_data() + c->element_count(), 0.f);
  if (!left.rows) return ffi::Error::Success();
  const Matrix<float> out{c->typed_data(), left.rows, right.columns, right.columns, 1};
  const bool few_rows = out.rows * (out.columns + left.columns) < left.columns * out.columns;
  if (few_rows) by_best_panels(pool, right.transposed(), left.transposed(), out.transposed());
  else by_best_panels(pool, left, right, out);
  return ffi::Error::Success();
}
