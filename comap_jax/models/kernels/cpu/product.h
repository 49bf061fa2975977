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

inline void by_panels(ffi::ThreadPool& pool, Matrix<const float> left, Matrix<const float> right, Matrix<float> out) {
  constexpr Index kPanel = 2 * kWide, kBlock = 48, kDeepest = 768;
  const Index depth = left.columns, panels = pieces(out.columns, kPanel), step = pieces(depth, pieces(depth, kDeepest));
  float* packed = scratch<struct Panels>(panels * depth * kPanel);
  in_parallel(pool, panels, 8 * depth * out.columns, [&](Index panel) {
    const Index first = panel * kPanel, width = std::min(kPanel, out.columns - first);
    float* row = packed + first * depth;
    for (Index k = 0; k < depth; ++k, row += kPanel) {
      if (right.across == 1 && width == kPanel) std::copy_n(&right(k, first), kPanel, row);
      else for (Index j = 0; j < kPanel; ++j) row[j] = j < width ? right(k, first + j) : 0;
    }
  });

  in_parallel(pool, pieces(out.rows, kBlock), out.rows * depth * panels * kPanel, [&](Index block) {
    const Index top = block * kBlock, rows = std::min(kBlock, out.rows - top);
    alignas(64) float sums[kBlock][kPanel];
    for (Index start = 0; start < depth; start += step) {
      for (Index first = 0; first < out.columns; first += kPanel) {
        const float *corner = &left(top, start), *panel = packed + first * depth + start * kPanel;
        const Index width = std::min(kPanel, out.columns - first), deep = std::min(step, depth - start);
        const Index down = left.down, across = left.across;
        auto of_right = [=](Index k) { return panel + k * kPanel; };
        auto of_sums = [&](Index i) { return sums[i]; };
        if (across == 1) tiles<6, 2, false>(0, rows, 0, deep, [=](Index i, Index k) { return corner[i * down + k]; }, of_right, of_sums);
        else tiles<6, 2, false>(0, rows, 0, deep, [=](Index i, Index k) { return corner[k * across + i]; }, of_right, of_sums);

        if (out.across == 1 && width == kPanel) {
          for (Index i = 0; i < rows; ++i)
            for (Index j = 0; j < kPanel; j += kWide) {
              Vector& stored = vector_at(&out(top + i, first + j));
              stored = start ? stored + vector_at(sums[i] + j) : vector_at(sums[i] + j);
            }
        } else {
          for (Index j = 0; j < width; ++j)
            for (Index i = 0; i < rows; ++i) out(top + i, first + j) = sums[i][j] + (start ? out(top + i, first + j) : 0);
        }
      }
    }
  });
}

inline ffi::Error product(ffi::ThreadPool pool, Floats a, Floats b, Result c, bool transpose_left, bool transpose_right) {
  auto matrix = [](const Floats& x, bool transpose) {
    Matrix<const float> stored{x.typed_data(), x.dimensions()[0], x.dimensions()[1], x.dimensions()[1], 1};
    return transpose ? stored.transposed() : stored;
  };
  const auto left = matrix(a, transpose_left), right = matrix(b, transpose_right);
  const Matrix<float> out{c->typed_data(), left.rows, right.columns, right.columns, 1};
  const bool few_rows = out.rows * (out.columns + left.columns) < left.columns * out.columns;
  if (few_rows) by_panels(pool, right.transposed(), left.transposed(), out.transposed());
  else by_panels(pool, left, right, out);
  return ffi::Error::Success();
}
