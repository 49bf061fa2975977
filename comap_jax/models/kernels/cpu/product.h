// Products that read the weights where they lie. XLA's would copy them all for every token decoded.
//
// A few tokens at a time are turned so that each is a column. Every sum then runs over whole vectors of tokens, and a
// weight is one number that multiplies them all.
#pragma once

#include <numeric>

#include "team.h"

// A block's width is a multiple of the first, whatever the processor, and at most the second.
constexpr Index kFewestTokens = 16, kMostTokens = 48;

struct Matrix {
  const float* data;
  Index rows, columns, down, across;

  const float& operator()(Index row, Index column = 0) const { return data[row * down + column * across]; }
  Matrix transposed() const { return {data, columns, rows, across, down}; }
};

// A row for each feature, and a column for each token.
struct Columns {
  float* data;
  Index features, width;

  float* operator[](Index feature) const { return data + feature * width; }
  Widest get(Index feature, Index token) const { return load<Widest>((*this)[feature] + token); }
  void set(Index feature, Index token, Widest x) const { store((*this)[feature] + token, x); }
  Columns part(Index first, Index count) const { return {(*this)[first], count, width}; }

  template <typename Value>
  void fill(Value value) const {
    const Columns own = *this;
    for (Index feature = 0; feature < own.features; ++feature)
      for (Index token = 0; token < own.width; token += kWidest) own.set(feature, token, value(feature, token));
  }
  Columns add(Columns more) const {
    fill([more, own = *this](Index f, Index t) { return own.get(f, t) + more.get(f, t); });
    return *this;
  }
  template <typename Owner>
  Columns another(Index count = 0) const {
    return {scratch<Owner>((count ? count : features) * width), count ? count : features, width};
  }
};

// One block of a list of tokens, each of which is a row of the kernel's arrays.
struct Tokens {
  const int32_t* rows;
  Index first, count, width;

  static Index blocks(Index tokens) { return pieces(tokens, kMostTokens); }
  Tokens(const std::vector<int32_t>& all, Index block) {
    auto start = [size = Index(all.size())](Index i) {
      return i * pieces(size, kFewestTokens) / blocks(size) * kFewestTokens;
    };
    first = start(block), width = start(block + 1) - first;
    rows = all.data() + first, count = std::min<Index>(width, all.size() - first);
  }

  Columns gather(const float* data, Columns x) const {
    if (count < width) std::fill_n(x.data, x.features * width, 0.f);
    transpose(
        count, x.features, [=, rows = rows](Index i) { return data + rows[i] * x.features; },
        [=](Index j) { return x[j]; });
    return x;
  }
  template <typename Owner>
  Columns gather(const float* data, Index features) const {
    return gather(data, {scratch<Owner>(features * width), features, width});
  }
  void scatter(Columns x, float* data) const {
    transpose(
        x.features, count, [=](Index j) { return x[j]; },
        [=, rows = rows](Index i) { return data + rows[i] * x.features; });
  }
};

// y = matrix * x, or += if it `adds`. Memory is quickest in order, so the matrix is cut as it is stored.
inline void apply(Matrix matrix, Columns x, Columns y, bool adds = false) {
  const bool by_rows = matrix.across == 1;
  const Index depth = x.features, width = x.width, stride = by_rows ? matrix.down : matrix.across;
  const Index span = by_rows ? 24 : 192, step = pieces(depth, pieces(depth, by_rows ? 1536 : 128));
  in_parallel(pieces(y.features, span), y.features * depth * width, [&](Index task) {
    const Index top = task * span, rows = std::min(span, y.features - top);
    for (Index start = 0; start < depth; start += step) {
      const Index deep = std::min(step, depth - start);
      auto add = [&](auto factor, auto ahead) {
        multiply(
            rows, width, deep, factor, [from = x[start], width](Index k) { return from + k * width; },
            [to = y[top], width](Index i) { return to + i * width; }, adds || start, ahead);
      };
      const float* corner = &matrix(top, start);
      if (by_rows) {
        const float* next = &matrix(top + 8) + start * span;
        add([=](Index i, Index k) { return corner[i * stride + k]; },
            [=](Index i, Index k, Index count) { return next + i * deep + k * count; });
      } else {
        const float* next = start + step < depth ? corner + step * stride : &matrix(top + span);
        add([=](Index i, Index k) { return corner[k * stride + i]; },
            [=](Index i, Index k, Index) { return next + k * stride + i; });
      }
    }
  });
}

// sums += y * x', which is the gradient of `apply`'s matrix.
inline void add_outer(Columns y, Columns x, float* sums) {
  constexpr Index kSpan = 48;
  in_parallel(pieces(x.features, kSpan), y.features * x.features * x.width, [&](Index task) {
    const Index first = task * kSpan, columns = std::min(kSpan, x.features - first);
    alignas(64) float turned[kMostTokens * kSpan];
    auto row = [&](Index token) { return turned + token * kSpan; };
    transpose(
        columns, x.width, [=](Index j) { return x[first + j]; }, row);
    multiply(
        y.features, columns, x.width, [=](Index i, Index token) { return y[i][token]; }, row,
        [=](Index i) { return sums + i * x.features + first; }, true);
  });
}

// Each row of `outputs` is the matrix, or its transpose, times that row of `inputs`.
inline ffi::Error product(ffi::ThreadPool pool, Floats inputs, Floats stored, Result outputs, bool transposed) {
  const Matrix own{stored.typed_data(), stored.dimensions()[0], stored.dimensions()[1], stored.dimensions()[1], 1};
  const Matrix matrix = transposed ? own.transposed() : own;
  std::vector<int32_t> rows(inputs.dimensions()[0]);
  std::iota(rows.begin(), rows.end(), 0);
  const Index multiplications = (rows.size() + kFewestTokens) * stored.element_count();
  const Team team(pool, multiplications / 4);
  in_parallel(Tokens::blocks(rows.size()), multiplications, [&](Index block) {
    const Tokens tokens(rows, block);
    const Columns x = tokens.gather<struct Factor>(inputs.typed_data(), matrix.columns),
                  y = x.another<struct Product>(matrix.rows);
    apply(matrix, x, y);
    tokens.scatter(y, outputs->typed_data());
  });
  return ffi::Error::Success();
}
