// Attention over a paged cache, read where it lies. The shapes are those of `sampling.cache.ByHead`.
#pragma once

#include <numeric>

#include "team.h"

// One layer's pages, with those that each lane lists and its tokens' positions. A lane's padding follows its tokens.
struct Pages {
  float *keys, *values;
  Index size, most;
  const int32_t *listed, *positions;

  Index start(Heads shape, Index lane, Index position, Index head) const {
    return (listed[lane * most + position / size] * shape.kv_heads + head) * shape.dim * size;
  }
};

inline void write_to_pages(Heads shape, Pages pages, Attention it) {
  in_parallel(shape.batch, 512 * shape.tokens() * shape.key_width(), [&](Index lane) {
    for (Index token = lane * shape.length, dim = shape.dim; token < (lane + 1) * shape.length; ++token) {
      const Index position = pages.positions[token], place = position % pages.size;
      for (Index head = 0; position >= 0 && head < shape.kv_heads; ++head) {
        const Index from = (token * shape.kv_heads + head) * dim, to = pages.start(shape, lane, position, head);
        for (Index d = 0; d < dim; ++d) pages.keys[to + d * pages.size + place] = it.keys[from + d];
        copy(it.values + from, dim, pages.values + to + place * dim);
      }
    }
  });
}

// Turns the first `live` of `count` scores into weights, and the rest into 0. Returns their total.
inline float weigh(float* scores, Index live, Index count) {
  std::fill(scores + live, scores + count, kHidden);
  Widest peak = filled(kHidden);
  for (Index k = 0; k < count; k += kWidest) peak = larger(peak, load<Widest>(scores + k));
  float highest = kHidden;
  for (int k = 0; k < kWidest; ++k) highest = std::max(highest, peak[k]);
  for (Index k = 0; k < count; k += kWidest) store(scores + k, exponential(load<Widest>(scores + k) - highest));
  Vector total = {};
  for (Index k = 0; k < count; k += kWide) total += load(scores + k);
  return sum_of(total);
}

// A decoded token reads each page once, so the next is asked for while this one is read.
inline void fetch(const float* row, Index count) {
  for (Index i = 0; i < count; i += 16) __builtin_prefetch(row + i, 0, 2);
}

inline Index paged_multiplications(Heads shape, const int32_t* positions) {
  return 2 * std::accumulate(positions, positions + shape.tokens(), shape.tokens()) * (shape.group + 4) *
         shape.key_width();
}

inline void attend_to_pages(Heads shape, Pages pages, Attention it) {
  const Index lanes = shape.batch, length = shape.length, group = shape.group, dim = shape.dim, size = pages.size;
  in_parallel(lanes * shape.kv_heads, paged_multiplications(shape, pages.positions), [&](Index task) {
    const Index lane = task % lanes, head = task / lanes;
    const int32_t* own = pages.positions + lane * length;
    const Index tokens = std::find(own, own + length, -1) - own, rows = tokens * group;
    if (!tokens) return;
    const Index live = own[tokens - 1] + 1, count = pieces(live, 4 * kWide) * 4 * kWide;
    auto place = [&](Index row) {
      return (((lane * length + row / group) * shape.kv_heads + head) * group + row % group) * dim;
    };
    auto page_of = [&](const float* all, Index at) { return all + pages.start(shape, lane, at, head); };
    float *scores = scratch<struct PagedScores>(rows * (count + dim + 1)), *vectors = scores + rows * count,
          *totals = vectors + rows * dim;

    for (Index row = 0; row < rows; ++row) copy(it.queries + place(row), dim, vectors + row * dim);
    for (Index first = 0; first < live; first += size) {
      const float *page = page_of(pages.keys, first),
                  *next = first + size < live ? page_of(pages.keys, first + size) : page_of(pages.values, 0);
      multiply(
          rows, std::min(size, count - first), dim, [=](Index row, Index d) { return vectors[row * dim + d]; },
          [=](Index d) { return fetch(next + d * size, size), page + d * size; },
          [=](Index row) { return scores + row * count + first; });
    }
    for (Index row = 0; row < rows; ++row) totals[row] = weigh(scores + row * count, own[row / group] + 1, count);
    std::fill_n(vectors, rows * dim, 0.f);
    for (Index first = 0; first < live; first += size) {
      const float *page = page_of(pages.values, first),
                  *next = first + size < live ? page_of(pages.values, first + size) : page;
      multiply(
          rows, dim, std::min(size, live - first), [=](Index row, Index k) { return scores[row * count + first + k]; },
          [=](Index k) { return fetch(next + k * dim, dim), page + k * dim; },
          [=](Index row) { return vectors + row * dim; }, true);
    }
    for (Index row = 0; row < rows; ++row)
      for (Index d = 0; d < dim; d += kWide)
        store(it.outputs + place(row) + d, load(vectors + row * dim + d) / totals[row]);
  });
}
