// Tree attention and its gradient. A block of queries lists the keys that any of them sees, and reads no other.
//
// Queries are [batch, length, kv_heads, group, head_dim], and keys and values [batch, length, kv_heads, head_dim].
// Scores have a row for each listed key and a column for each query, so that every sum runs over whole vectors.
#pragma once

#include "tiles.h"

constexpr Index kQueries = 3 * kWide, kVectors = kQueries / kWide;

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
      keys_[count] = key;
      places_[count] = key * heads_ * dim;
      count += ends_[key] > tokens_[0];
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

  // The product of each listed row of `memory` with each of `columns`.
  void score(const float* memory, const float* columns, float* scores) const {
    const float* start = memory + first_key_;
    tiles<4, kVectors, false>(
        0, count, 0, dim, [start, places = places_](Index k, Index d) { return start[places[k] + d]; },
        [=](Index d) { return columns + d * kQueries; }, [=](Index k) { return scores + k * kQueries; });
  }

  void hide(float* scores) const {
    for (Index k = 0; k < count; ++k) {
      const int32_t key = keys_[k], end = ends_[key];
      if (key <= tokens_[0] && tokens_[kQueries - 1] < end) continue;
      for (Index j = 0; j < kQueries; j += kWide) {
        const Whole tokens = load<Whole>(tokens_ + j);
        float* own = scores + k * kQueries + j;
        store(own, where((tokens >= key) & (tokens < end), load(own), filled(kHidden)));
      }
    }
  }

  // For each query, the sum of the listed rows of `memory` with its weights.
  void mix(const float* memory, const float* weights, float* columns) const {
    const float* start = memory + first_key_;
    std::fill_n(columns, dim * kQueries, 0.f);
    for (Index first = 0; first < count; first += kKeysAtOnce)
      tiles<4, kVectors, true>(
          0, dim, 0, std::min(kKeysAtOnce, count - first),
          [start, places = places_ + first](Index d, Index k) { return start[places[k] + d]; },
          [=](Index k) { return weights + (first + k) * kQueries; }, [=](Index d) { return columns + d * kQueries; });
  }

  // Adds to each listed row of `memory` the block's rows of `array`, with that key's weights.
  void spread(const float* weights, const float* array, float* memory) const {
    float* own = scratch<struct Rows>(rows * dim);
    for (Index row = 0; row < rows; ++row) copy(array + query_[row] * dim, dim, own + row * dim);
    for (Index first = 0; first < count; first += kKeysAtOnce)
      multiply<true>(
          std::min(kKeysAtOnce, count - first), dim, rows,
          [=](Index k, Index row) { return weights[(first + k) * kQueries + row]; },
          [own, dim = dim](Index row) { return own + row * dim; },
          [start = memory + first_key_, places = places_ + first](Index k) { return start + places[k]; });
  }

 private:
  static constexpr Index kKeysAtOnce = 48;
  const Index length_, heads_, group_;

 public:
  const Index dim, rows;
  Index count = 0;

 private:
  const int32_t* ends_;
  int32_t *keys_, *places_, tokens_[kQueries];
  Index first_key_, query_[kQueries];
};

inline ffi::Error tree_forward(ffi::ThreadPool pool, Floats queries, Floats keys, Floats values, Integers ends,
                               Result outputs, Result log_totals) {
  const Index heads = keys.dimensions()[2], blocks = Block::blocks(queries);
  in_parallel(pool, keys.dimensions()[0] * heads * blocks, 256 * queries.element_count(), [&](Index task) {
    const Block block(queries, ends, task / blocks / heads, task / blocks % heads, task % blocks);
    float *columns = scratch<struct Forward>((block.dim + block.count) * kQueries),
          *scores = columns + block.dim * kQueries;
    block.gather(queries.typed_data(), columns);
    block.score(keys.typed_data(), columns, scores);
    block.hide(scores);

    Vector peaks[kVectors], totals[kVectors] = {};
    for (Vector& peak : peaks) peak = filled(kHidden);
    auto update = [&](float* array, Index count, auto change) {
      for (float* row = array; row < array + count * kQueries; row += kQueries)
        for (Index j = 0; j < kVectors; ++j) store(row + j * kWide, change(load(row + j * kWide), j));
    };
    for (Index k = 0; k < block.count; ++k)
      for (Index j = 0; j < kVectors; ++j) peaks[j] = larger(peaks[j], load(scores + k * kQueries + j * kWide));
    update(scores, block.count, [&](Vector score, Index j) {
      const Vector weight = exponential(score - peaks[j]);
      totals[j] += weight;
      return weight;
    });
    block.mix(values.typed_data(), scores, columns);
    update(columns, block.dim, [&](Vector output, Index j) { return output / totals[j]; });
    block.scatter(columns, outputs->typed_data());
    for (Index row = 0; row < block.rows; ++row)
      log_totals->typed_data()[block.query(row)] =
          peaks[row / kWide][row % kWide] + __builtin_logf(totals[row / kWide][row % kWide]);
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
      const Block block(queries, ends, task / parts / heads, task / parts % heads, index);
      float* columns = scratch<struct Backward>((block.dim + 2 * block.count) * kQueries);
      float *weights = columns + block.dim * kQueries, *d_scores = weights + block.count * kQueries;
      float normaliser[kQueries], centre[kQueries];
      for (Index row = 0; row < kQueries; ++row) {
        Vector sum = {};
        for (Index at = block.query(row) * block.dim, d = 0; d < block.dim; d += kWide)
          sum += load(outputs.typed_data() + at + d) * load(d_outputs.typed_data() + at + d);
        normaliser[row] = log_totals.typed_data()[block.query(row)], centre[row] = sum_of(sum);
      }

      block.gather(queries.typed_data(), columns);
      block.score(keys.typed_data(), columns, weights);
      block.hide(weights);
      block.gather(d_outputs.typed_data(), columns);
      block.score(values.typed_data(), columns, d_scores);
      for (Index k = 0; k < block.count; ++k)
        for (Index j = 0; j < kQueries; j += kWide) {
          const Index at = k * kQueries + j;
          const Vector weight = exponential(load(weights + at) - load(normaliser + j));
          store(weights + at, weight);
          store(d_scores + at, weight * (load(d_scores + at) - load(centre + j)));
        }
      block.mix(keys.typed_data(), d_scores, columns);
      block.scatter(columns, d_queries->typed_data());
      block.spread(d_scores, queries.typed_data(), d_keys->typed_data() + of_part);
      block.spread(weights, d_outputs.typed_data(), d_values->typed_data() + of_part);
    }
  });
  return ffi::Error::Success();
}
