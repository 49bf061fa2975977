// Tree attention and its gradient. A block of queries lists the keys that any of them sees, and reads no other.
//
// Queries are [batch, length, kv_heads, group, head_dim], and keys and values [batch, length, kv_heads, head_dim].
// Scores have a row for each listed key and a column for each query, so that every sum runs over whole vectors.
#pragma once

#include "tiles.h"

constexpr Index kQueries = 4 * kWide, kVectors = kQueries / kWidest, kKeysAtOnce = 48;

// One block of one head's queries. A row of the block is a token's one query of the group.
class Block {
 public:
  Block(const Floats& queries, const Integers& ends, Index of_batch, Index head, Index block)
      : length_(queries.dimensions()[1]),
        heads_(queries.dimensions()[2]),
        group_(queries.dimensions()[3]),
        dim(queries.dimensions()[4]),
        rows(std::min(kQueries, length_ * group_ - block * kQueries)),
        ends_(ends.typed_data() + of_batch * length_),
        keys_(scratch<Block, int32_t>(2 * length_)),
        places_(keys_ + length_) {
    for (Index row = 0; row < kQueries; ++row) {
      const Index folded = block * kQueries + std::min(row, rows - 1);
      tokens_[row] = folded / group_;
      query_[row] = ((of_batch * length_ + tokens_[row]) * heads_ + head) * group_ + folded % group_;
    }
    for (int32_t key = 0; key <= tokens_[rows - 1]; ++key) {
      keys_[listed_] = key;
      places_[listed_] = key * heads_ * dim;
      listed_ += ends_[key] > tokens_[0];
    }
    first_key_ = (of_batch * length_ * heads_ + head) * dim;
  }

  static Index blocks(const Floats& queries) {
    return pieces(queries.dimensions()[1] * queries.dimensions()[3], kQueries);
  }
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
    for (; listed_ > 0; listed_ -= count, keys_ += count, places_ += count) count = std::min(kKeysAtOnce, listed_), work();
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
    multiply<true>(
        dim, kQueries, count,
        [start = memory + first_key_, places = places_](Index d, Index k) { return start[places[k] + d]; },
        [=](Index k) { return weights + k * kQueries; }, [=](Index d) { return columns + d * kQueries; });
  }

  // Adds to each of the run's rows of `memory` the block's `own` rows, with that key's weights.
  void spread(const float* weights, const float* own, float* memory) const {
    multiply<true>(
        count, dim, rows, [=](Index k, Index row) { return weights[k * kQueries + row]; },
        [own, dim = dim](Index row) { return own + row * dim; },
        [start = memory + first_key_, places = places_](Index k) { return start + places[k]; });
  }

 private:
  const Index length_, heads_, group_;

 public:
  const Index dim, rows;
  Index count = 0;

 private:
  const int32_t* ends_;
  int32_t *keys_, *places_, tokens_[kQueries];
  Index listed_ = 0, first_key_, query_[kQueries];
};

inline ffi::Error tree_forward(ffi::ThreadPool pool, Floats queries, Floats keys, Floats values, Integers ends,
                               Result outputs, Result log_totals) {
  const Index heads = keys.dimensions()[2], blocks = Block::blocks(queries);
  in_parallel(pool, keys.dimensions()[0] * heads * blocks, 256 * queries.element_count(), [&](Index task) {
    Block block(queries, ends, task / blocks / heads, task / blocks % heads, task % blocks);
    const Index size = block.dim * kQueries;
    float *asked = scratch<struct Forward>(2 * size), *columns = asked + size;
    alignas(64) float scores[kKeysAtOnce * kQueries];
    block.gather(queries.typed_data(), asked);
    std::fill_n(columns, size, 0.f);

    Widest peaks[kVectors], totals[kVectors] = {}, kept[kVectors];
    for (Widest& peak : peaks) peak = filled(kHidden / 2);
    auto update = [&](float* array, Index count, auto change) {
      for (float* row = array; row < array + count * kQueries; row += kQueries)
#pragma GCC unroll 4
        for (Index j = 0; j < kVectors; ++j) store(row + j * kWidest, change(load<Widest>(row + j * kWidest), j));
    };
    block.for_runs([&] {
      block.score(keys.typed_data(), asked, scores);
      block.hide(scores);
      std::copy_n(peaks, kVectors, kept);
      update(scores, block.count, [&](Widest score, Index j) { return peaks[j] = larger(peaks[j], score), score; });
      for (Index j = 0; j < kVectors; ++j) kept[j] = exponential(kept[j] - peaks[j]), totals[j] *= kept[j];
      update(scores, block.count, [&](Widest score, Index j) {
        const Widest weight = exponential(score - peaks[j]);
        return totals[j] += weight, weight;
      });
      update(columns, block.dim, [&](Widest output, Index j) { return output * kept[j]; });
      block.mix(values.typed_data(), scores, columns);
    });
    update(columns, block.dim, [&](Widest output, Index j) { return output / totals[j]; });
    block.scatter(columns, outputs->typed_data());
    for (Index row = 0; row < block.rows; ++row)
      log_totals->typed_data()[block.query(row)] =
          peaks[row / kWidest][row % kWidest] + __builtin_logf(totals[row / kWidest][row % kWidest]);
  });
  return ffi::Error::Success();
}

// The gradients of keys and values have a leading axis of parts, which take the blocks in turn, to be summed later.
inline ffi::Error tree_backward(ffi::ThreadPool pool, Floats queries, Floats keys, Floats values, Integers ends,
                                Floats outputs, Floats log_totals, Floats d_outputs, Result d_queries, Result d_keys,
                                Result d_values) {
  const Index heads = keys.dimensions()[2], parts = d_keys->dimensions()[0];
  std::fill_n(d_keys->typed_data(), d_keys->element_count(), 0.f);
  std::fill_n(d_values->typed_data(), d_values->element_count(), 0.f);
  in_parallel(pool, keys.dimensions()[0] * heads * parts, 512 * queries.element_count(), [&](Index task) {
    const Index part = task % parts, of_part = part * keys.element_count();
    for (Index index = part; index < Block::blocks(queries); index += parts) {
      Block block(queries, ends, task / parts / heads, task / parts % heads, index);
      const Index dim = block.dim, size = dim * kQueries;
      float *asked = scratch<struct Backward>(5 * size), *wanted = asked + size, *d_asked = wanted + size;
      float *asked_rows = d_asked + size, *wanted_rows = asked_rows + size;
      alignas(64) float weights[kKeysAtOnce * kQueries], d_scores[kKeysAtOnce * kQueries];
      float normaliser[kQueries], centre[kQueries];
      for (Index row = 0; row < kQueries; ++row) {
        const Index at = block.query(row) * dim;
        Vector sum = {};
        for (Index d = 0; d < dim; d += kWide)
          sum += load(outputs.typed_data() + at + d) * load(d_outputs.typed_data() + at + d);
        normaliser[row] = log_totals.typed_data()[block.query(row)], centre[row] = sum_of(sum);
        copy(queries.typed_data() + at, dim, asked_rows + row * dim);
        copy(d_outputs.typed_data() + at, dim, wanted_rows + row * dim);
      }
      block.gather(queries.typed_data(), asked);
      block.gather(d_outputs.typed_data(), wanted);
      std::fill_n(d_asked, size, 0.f);

      block.for_runs([&] {
        block.score(keys.typed_data(), asked, weights);
        block.hide(weights);
        block.score(values.typed_data(), wanted, d_scores);
        for (Index k = 0; k < block.count; ++k)
          for (Index j = 0; j < kQueries; j += kWidest) {
            const Index at = k * kQueries + j;
            const Widest weight = exponential(load<Widest>(weights + at) - load<Widest>(normaliser + j));
            store(weights + at, weight);
            store(d_scores + at, weight * (load<Widest>(d_scores + at) - load<Widest>(centre + j)));
          }
        block.mix(keys.typed_data(), d_scores, d_asked);
        block.spread(d_scores, asked_rows, d_keys->typed_data() + of_part);
        block.spread(weights, wanted_rows, d_values->typed_data() + of_part);
      });
      block.scatter(d_asked, d_queries->typed_data());
    }
  });
  return ffi::Error::Success();
}
