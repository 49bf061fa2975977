// Tree attention and its gradient. A block of queries lists the keys that any of them sees, and reads no other.
//
// Scores have a row for each listed key and a column for each query, so that every sum runs over whole vectors.
#pragma once

#include "team.h"

constexpr Index kQueries = 4 * kWide, kVectors = kQueries / kWidest, kKeysAtOnce = 48, kFewestTasks = 4;

// One block of one head's queries. A row of the block is a token's one query of the group.
class Block {
 public:
  Block(Heads shape, const int32_t* ends, const bool* needed, Index of_batch, Index head, Index block)
      : dim(shape.dim),
        rows(std::min(kQueries, shape.length * shape.group - block * kQueries)),
        ends_(ends + of_batch * shape.length),
        keys_(scratch<Block, int32_t>(2 * shape.length)),
        places_(keys_ + shape.length) {
    const Index first = of_batch * shape.length, group = shape.group;
    for (Index row = 0; row < kQueries; ++row) {
      const Index folded = block * kQueries + std::min(row, rows - 1);
      tokens_[row] = folded / group;
      query_[row] = ((first + tokens_[row]) * shape.kv_heads + head) * group + folded % group;
      is_needed |= needed[first + tokens_[row]];
    }
    for (int32_t key = 0; is_needed && key <= tokens_[rows - 1]; ++key) {
      keys_[listed_] = key;
      places_[listed_] = key * shape.key_width();
      listed_ += ends_[key] > tokens_[0];
    }
    first_key_ = first * shape.key_width() + head * dim;
  }

  static Index blocks(Heads shape) { return pieces(shape.length * shape.group, kQueries); }
  Index query(Index row) const { return query_[row]; }

  // The block's rows of an array that is shaped as the queries are, as columns.
  void gather(const float* array, float* columns) const {
    transpose(
        kQueries, dim, [&](Index row) { return array + query_[row] * dim; },
        [=](Index d) { return columns + d * kQueries; });
  }

  void scatter(const float* columns, float* array) const {
    transpose(
        dim, rows, [=](Index d) { return columns + d * kQueries; },
        [&](Index row) { return array + query_[row] * dim; });
  }

  // The listed keys are taken a run at a time, so that their scores stay in the nearest cache.
  template <typename Work>
  void for_runs(Work work) {
    for (; listed_ > 0; listed_ -= count, keys_ += count, places_ += count)
      count = std::min(kKeysAtOnce, listed_), work();
  }

  // The product of each of the run's rows of `memory` with each of `columns`.
  void score(const float* memory, const float* columns, float* scores) const {
    const float* start = memory + first_key_;
    multiply(
        count, kQueries, dim, [start, places = places_](Index k, Index d) { return start[places[k] + d]; },
        [=](Index d) { return columns + d * kQueries; }, [=](Index k) { return scores + k * kQueries; });
  }

  void hide(float* scores) const {
    for (Index k = 0; k < count; ++k) {
      const int32_t key = keys_[k], end = ends_[key];
      if (key <= tokens_[0] && tokens_[kQueries - 1] < end) continue;
      for (Index j = 0; j < kQueries; j += kWidest) {
        const auto tokens = load<WidestWhole>(tokens_ + j);
        float* own = scores + k * kQueries + j;
        store(own, (tokens >= key) & (tokens < end) ? load<Widest>(own) : filled(kHidden));
      }
    }
  }

  // Adds to each query's column the run's rows of `memory`, with its weights.
  void mix(const float* memory, const float* weights, float* columns) const {
    multiply(
        dim, kQueries, count,
        [start = memory + first_key_, places = places_](Index d, Index k) { return start[places[k] + d]; },
        [=](Index k) { return weights + k * kQueries; }, [=](Index d) { return columns + d * kQueries; }, true);
  }

  // Adds to each of the run's rows of `memory` the block's `own` rows, with that key's weights.
  void spread(const float* weights, const float* own, float* memory) const {
    multiply(
        count, dim, rows, [=](Index k, Index row) { return weights[k * kQueries + row]; },
        [own, dim = dim](Index row) { return own + row * dim; },
        [start = memory + first_key_, places = places_](Index k) { return start + places[k]; }, true);
  }

  const Index dim, rows;
  Index count = 0;
  bool is_needed = false;

 private:
  const int32_t* ends_;
  int32_t *keys_, *places_, tokens_[kQueries];
  Index listed_ = 0, first_key_, query_[kQueries];
};

// Only the tokens that are `needed` are sure to get an output.
inline void attend_in_trees(Heads shape, const int32_t* ends, const bool* needed, Attention it, float* log_totals) {
  const Index heads = shape.kv_heads, blocks = Block::blocks(shape);
  in_parallel(shape.batch * heads * blocks, 256 * shape.tokens() * shape.query_width(), [&](Index task) {
    Block block(shape, ends, needed, task / blocks / heads, task / blocks % heads, task % blocks);
    if (!block.is_needed) return;
    const Index size = shape.dim * kQueries;
    float *asked = scratch<struct Forward>(2 * size), *columns = asked + size;
    alignas(64) float scores[kKeysAtOnce * kQueries];
    block.gather(it.queries, asked);
    std::fill_n(columns, size, 0.f);

    Widest peaks[kVectors], totals[kVectors] = {};
    for (Widest& peak : peaks) peak = filled(kHidden / 2);
    block.for_runs([&] {
      block.score(it.keys, asked, scores);
      block.hide(scores);
      for (Index j = 0, end = block.count * kQueries; j < kVectors; ++j) {
        Widest peak = peaks[j], total = {};
        for (Index at = j * kWidest; at < end; at += kQueries) peak = larger(peak, load<Widest>(scores + at));
        for (Index at = j * kWidest; at < end; at += kQueries) {
          const Widest weight = exponential(load<Widest>(scores + at) - peak);
          store(scores + at, weight), total += weight;
        }
        const Widest kept = exponential(peaks[j] - peak);
        for (Index at = j * kWidest; at < size; at += kQueries) store(columns + at, load<Widest>(columns + at) * kept);
        peaks[j] = peak, totals[j] = totals[j] * kept + total;
      }
      block.mix(it.values, scores, columns);
    });
    for (Index at = 0; at < size; at += kWidest)
      store(columns + at, load<Widest>(columns + at) / totals[at / kWidest % kVectors]);
    block.scatter(columns, it.outputs);
    for (Index row = 0; row < block.rows; ++row)
      log_totals[block.query(row)] =
          peaks[row / kWidest][row % kWidest] + __builtin_logf(totals[row / kWidest][row % kWidest]);
  });
}

// A head's blocks are dealt out to parts. Their number does not depend on the cores, so that those change no sum.
inline Index tree_parts(Heads shape) { return pieces(kFewestTasks, shape.batch * shape.kv_heads); }

// `d.keys` and `d.values` have room for each part's. The first ends up with their sum.
inline void attend_in_trees_backward(Heads shape, const int32_t* ends, const bool* needed, Attention it,
                                     const float* log_totals, Attention d) {
  const Index heads = shape.kv_heads, parts = tree_parts(shape), each = shape.tokens() * shape.key_width();
  in_parallel(2 * parts, 32 * each,
              [&](Index i) { std::fill_n((i % 2 ? d.keys : d.values) + i / 2 * each, each, 0.f); });
  in_parallel(shape.batch * heads * parts, 512 * shape.tokens() * shape.query_width(), [&](Index task) {
    const Index part = task % parts, of_part = part * each;
    for (Index index = part; index < Block::blocks(shape); index += parts) {
      Block block(shape, ends, needed, task / parts / heads, task / parts % heads, index);
      const Index dim = block.dim, size = dim * kQueries;
      float *asked = scratch<struct Backward>(5 * size), *wanted = asked + size, *d_asked = wanted + size;
      float *asked_rows = d_asked + size, *wanted_rows = asked_rows + size;
      std::fill_n(d_asked, size, 0.f);
      if (!block.is_needed) {
        block.scatter(d_asked, d.queries);
        continue;
      }
      alignas(64) float weights[kKeysAtOnce * kQueries], d_scores[kKeysAtOnce * kQueries];
      float normaliser[kQueries], centre[kQueries];
      for (Index row = 0; row < kQueries; ++row) {
        const Index at = block.query(row) * dim;
        Vector sum = {};
        for (Index i = at; i < at + dim; i += kWide) sum += load(it.outputs + i) * load(d.outputs + i);
        normaliser[row] = log_totals[block.query(row)], centre[row] = sum_of(sum);
        copy(it.queries + at, dim, asked_rows + row * dim);
        copy(d.outputs + at, dim, wanted_rows + row * dim);
      }
      block.gather(it.queries, asked);
      block.gather(d.outputs, wanted);

      block.for_runs([&] {
        block.score(it.keys, asked, weights);
        block.hide(weights);
        block.score(it.values, wanted, d_scores);
        for (Index k = 0; k < block.count; ++k)
          for (Index j = 0; j < kQueries; j += kWidest) {
            const Index at = k * kQueries + j;
            const Widest weight = exponential(load<Widest>(weights + at) - load<Widest>(normaliser + j));
            store(weights + at, weight);
            store(d_scores + at, weight * (load<Widest>(d_scores + at) - load<Widest>(centre + j)));
          }
        block.mix(it.keys, d_scores, d_asked);
        block.spread(d_scores, asked_rows, d.keys + of_part);
        block.spread(weights, wanted_rows, d.values + of_part);
      });
      block.scatter(d_asked, d.queries);
    }
  });
  in_parallel(2, 32 * (parts - 1) * each, [&](Index which) {
    float* sums = which ? d.keys : d.values;
    for (Index part = 1; part < parts; ++part)
      for (Index i = 0; i < each; i += kWide) store(sums + i, load(sums + i) + load(sums + part * each + i));
  });
}
