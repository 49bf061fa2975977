// Attention over a paged cache, read where it lies. The shapes are those of `sampling.cache.ByHead`.
#pragma once

#include "tiles.h"

struct PagedCache {
  Index pages, heads, head_dim, size, layer;

  PagedCache(const Floats& keys, const Integers& of_layer)
      : pages(keys.dimensions()[1]),
        heads(keys.dimensions()[2]),
        head_dim(keys.dimensions()[3]),
        size(keys.dimensions()[4]),
        layer(*of_layer.typed_data()) {}
  Index start(Index page, Index head) const { return ((layer * pages + page) * heads + head) * head_dim * size; }
};

// The results are the cache's own memory. The new keys and values are [lanes, length, kv_heads, head_dim].
inline ffi::Error paged_write(Floats stored, Floats, Integers layer, Integers pages, Integers positions,
                              Floats new_keys, Floats new_values, Result keys, Result values) {
  const PagedCache cache(stored, layer);
  const Index length = positions.dimensions()[1], dim = cache.head_dim;
  for (Index token = 0; token < Index(positions.element_count()); ++token) {
    const Index position = positions.typed_data()[token], place = position % cache.size;
    if (position < 0) continue;
    const Index page = pages.typed_data()[token / length * pages.dimensions()[1] + position / cache.size];
    for (Index head = 0; head < cache.heads; ++head) {
      const Index from = (token * cache.heads + head) * dim, to = cache.start(page, head);
      for (Index d = 0; d < dim; ++d) keys->typed_data()[to + d * cache.size + place] = new_keys.typed_data()[from + d];
      copy(new_values.typed_data() + from, dim, values->typed_data() + to + place * dim);
    }
  }
  return ffi::Error::Success();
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

// Queries and outputs are [lanes, length, kv_heads, group, head_dim]. A lane's padding follows its tokens.
inline ffi::Error paged_attend(ffi::ThreadPool pool, Floats keys, Floats values, Integers layer, Integers pages,
                               Integers positions, Floats queries, Result outputs) {
  const PagedCache cache(keys, layer);
  const Index lanes = positions.dimensions()[0], length = positions.dimensions()[1], group = queries.dimensions()[3];
  const Index dim = cache.head_dim, size = cache.size;
  std::fill_n(outputs->typed_data(), outputs->element_count(), 0.f);
  Index seen = 0;
  for (Index token = 0; token < lanes * length; ++token) seen += positions.typed_data()[token] + 1;

  in_parallel(pool, lanes * cache.heads, 2 * seen * cache.heads * (group + 4) * dim, [&](Index task) {
    const Index lane = task % lanes, head = task / lanes;
    const int32_t *own = positions.typed_data() + lane * length,
                  *listed = pages.typed_data() + lane * pages.dimensions()[1];
    const Index tokens = std::find(own, own + length, -1) - own, rows = tokens * group;
    if (!tokens) return;
    const Index live = own[tokens - 1] + 1, count = pieces(live, 4 * kWide) * 4 * kWide;
    auto place = [&](Index row) {
      return (((lane * length + row / group) * cache.heads + head) * group + row % group) * dim;
    };
    auto page_of = [&](const Floats& all, Index at) { return all.typed_data() + cache.start(listed[at / size], head); };
    float *scores = scratch<struct PagedScores>(rows * (count + dim + 1)), *vectors = scores + rows * count,
          *totals = vectors + rows * dim;

    for (Index row = 0; row < rows; ++row) copy(queries.typed_data() + place(row), dim, vectors + row * dim);
    for (Index first = 0; first < live; first += size) {
      const float *page = page_of(keys, first), *next = first + size < live ? page_of(keys, first + size) : page_of(values, 0);
      multiply(
          rows, std::min(size, count - first), dim, [=](Index row, Index d) { return vectors[row * dim + d]; },
          [=](Index d) { return fetch(next + d * size, size), page + d * size; }, [=](Index row) { return scores + row * count + first; });
    }
    for (Index row = 0; row < rows; ++row) totals[row] = weigh(scores + row * count, own[row / group] + 1, count);
    std::fill_n(vectors, rows * dim, 0.f);
    for (Index first = 0; first < live; first += size) {
      const float *page = page_of(values, first), *next = first + size < live ? page_of(values, first + size) : page;
      multiply<true>(
          rows, dim, std::min(size, live - first), [=](Index row, Index k) { return scores[row * count + first + k]; },
          [=](Index k) { return fetch(next + k * dim, dim), page + k * dim; }, [=](Index row) { return vectors + row * dim; });
    }
    for (Index row = 0; row < rows; ++row)
      for (Index d = 0; d < dim; d += kWide)
        store(outputs->typed_data() + place(row) + d, load(vectors + row * dim + d) / totals[row]);
  });
  return ffi::Error::Success();
}
