// A model's layers, on one call's tokens. `Stack` in __init__.py gives the arguments, and the caller the attention.
#pragma once

#include "layer.h"

// A kernel's arguments, to be taken in order.
struct Arguments {
  ffi::RemainingArgs all;
  size_t taken = 0;

  template <typename Buffer = Floats>
  Buffer next() {
    return *all.get<Buffer>(taken++);
  }
};

// What a layer's backward pass needs, besides its input.
struct Record : Attention {
  float *log_totals, *before, *after;
};

class Stack {
  // The gradients of weights are summed in this many parts. It is fixed, so that the count of cores changes no sum.
  static constexpr Index kParts = 8;
  template <typename Half>
  static constexpr Index kWeights = Half::kNorms + 4 * Half::kProjections;

  const float epsilon_;
  const double dropout_;
  const Flags live_, wanted_;
  const ffi::Buffer<ffi::U32> seeds_;
  const Floats cosines_, sines_, strengths_;
  std::vector<Floats> weights_;
  std::vector<int32_t> live_rows_, wanted_rows_;
  Index kept_before_, kept_after_;

 public:
  const Floats input;
  Heads shape;
  Index layers, width, state_size, attention_size, record_size, multiplications = 0;

  Stack(Arguments& given, float epsilon, double dropout)
      : epsilon_(epsilon),
        dropout_(dropout),
        live_(given.next<Flags>()),
        wanted_(given.next<Flags>()),
        seeds_(given.next<ffi::Buffer<ffi::U32>>()),
        cosines_(given.next()),
        sines_(given.next()),
        strengths_(given.next()),
        input(given.next()) {
    while (weights_.size() < kWeights<Before> + kWeights<After>) weights_.push_back(given.next());
    auto rows = [&](Index i) { return weights_[i].dimensions()[1]; };
    const Index dim = 2 * sines_.dimensions().back(), rank = strengths_.dimensions().back();
    const Index q = rows(Before::kNorms), kv = rows(Before::kNorms + 4),
                mlp = rows(kWeights<Before> + After::kNorms + 4);
    shape = {input.dimensions()[0], input.dimensions()[1], kv / dim, q / kv, dim};
    layers = weights_[0].dimensions()[0], width = rows(0), state_size = input.element_count();
    kept_before_ = 3 * rank + (rows(1) ? q + kv : 0), kept_after_ = 4 * rank + width + 2 * mlp;
    attention_size = room_for(2 * (q + kv) + q / dim),
    record_size = attention_size + room_for(kept_before_ + kept_after_);
    for (Index row = 0; row < shape.tokens(); ++row) {
      if (live_.typed_data()[row]) live_rows_.push_back(row);
      if (wanted_.typed_data()[row]) wanted_rows_.push_back(row);
    }
    multiplications = live_rows_.size() * width * (2 * (q + kv) + 3 * mlp);
  }

  Record record(float* at) const {
    auto take = [&](Index features) { return std::exchange(at, at + room_for(features)); };
    const Index q = shape.query_width(), kv = shape.key_width();
    return {{take(q), take(kv), take(kv), take(q)}, take(q / shape.dim), take(kept_before_), take(kept_after_)};
  }

  // Past its keys and values, the last layer serves only the tokens that are wanted.
  const bool* needed(Index layer) const { return (layer + 1 < layers ? live_ : wanted_).typed_data(); }
  const std::vector<int32_t>& needed_rows(Index layer) const { return layer + 1 < layers ? live_rows_ : wanted_rows_; }

  void clear_all_but(const bool* spared, float* array, Index features) const {
    for (Index row = 0; row < shape.tokens(); ++row)
      if (!spared[row]) std::fill_n(array + row * features, features, 0.f);
  }

  // `x` and `y` may be the same. Unless it `keeps`, the record holds only attention's arrays.
  template <typename Attend>
  void forward(Index layer, const float* x, float* y, Record it, bool keeps, Attend attend) const {
    clear_all_but(live_.typed_data(), it.queries, shape.query_width());
    for (float* array : {it.keys, it.values}) clear_all_but(live_.typed_data(), array, shape.key_width());
    in_blocks<Before>(layer, keeps ? it.before : nullptr, nullptr, [&](Pass pass) { before(pass, x).forward(it); });
    attend();
    in_blocks<After>(layer, keeps ? it.after : nullptr, nullptr,
                     [&](Pass pass) { After{pass}.forward(x, it.outputs, y); });
    if (y && layer + 1 == layers) clear_all_but(needed(layer), y, width);
  }

  // Turns `gradient` from the output's into the input's. `d` is room for attention's, and `sums` for the weights'.
  template <typename Attend>
  void backward(Index layer, const float* x, Record it, float* gradient, Attention d, const Floats* d_weights,
                float* sums, Attend attend) const {
    const Gradients into{d_weights, sums};
    in_blocks<After>(layer, it.after, &into, [&](Pass pass) { After{pass}.backward(it.outputs, gradient, d.outputs); });
    clear_all_but(needed(layer), d.outputs, shape.query_width());
    attend();
    in_blocks<Before>(layer, it.before, &into, [&](Pass pass) { before(pass, x).backward(d, gradient); });
  }

  Index sums_size(const std::vector<Floats>& d_weights) const {
    Index size = 0;
    for (const Floats& it : d_weights) size += kParts * it.element_count() / layers;
    return size;
  }

 private:
  struct Gradients {
    const Floats* results;
    float* sums;
  };

  Index room_for(Index features) const { return pieces(shape.tokens(), kFewestTokens) * kFewestTokens * features; }

  Before before(Pass pass, const float* x) const {
    return {pass, pass.gather<struct Input>(x, width),
            pass.gather<struct Cosines>(cosines_.typed_data(), shape.dim / 2),
            pass.gather<struct Sines>(sines_.typed_data(), shape.dim / 2)};
  }

  // Calls `work` on each block of the tokens that this half of the layer serves.
  template <typename Half>
  void in_blocks(Index layer, float* kept, const Gradients* into, const std::function<void(Pass)>& work) const {
    constexpr bool kIsAfter = std::is_same_v<Half, After>;
    constexpr Index kFirst = kIsAfter * kWeights<Before>, kCount = kWeights<Half>;
    const std::vector<int32_t>& rows = kIsAfter ? needed_rows(layer) : live_rows_;
    const Index blocks = Tokens::blocks(rows.size()), parts = into ? std::min(blocks, kParts) : blocks;
    const Index each = kIsAfter ? kept_after_ : kept_before_, projection = 7 * layer + kIsAfter * Before::kProjections;
    const uint32_t* seeds = seeds_.element_count() ? seeds_.typed_data() + 2 * projection : nullptr;
    Index starts[kCount + 1] = {};
    for (Index i = 0; into && i < kCount; ++i)
      starts[i + 1] = starts[i] + into->results[kFirst + i].element_count() / layers;

    in_parallel(parts, multiplications, [&](Index part) {
      Weight own[kCount];
      for (Index i = 0; i < kCount; ++i) {
        const Index height = weights_[kFirst + i].dimensions()[1], size = weights_[kFirst + i].element_count() / layers;
        const Index across = height ? size / height : 0;
        own[i] = {{weights_[kFirst + i].typed_data() + layer * size, height, across, across, 1}};
        if (starts[i] < starts[i + 1])
          std::fill_n(own[i].gradient = into->sums + part * starts[kCount] + starts[i], size, 0.f);
      }
      for (Index block = part * blocks / parts; block < (part + 1) * blocks / parts; ++block) {
        const Tokens tokens(rows, block);
        work({tokens, own, kept ? kept + tokens.first * each : scratch<Pass>(kMostTokens * each), epsilon_,
              Dropout{seeds, dropout_, tokens},
              tokens.gather<struct Strengths>(strengths_.typed_data(), strengths_.dimensions().back())});
      }
    });

    in_parallel(kCount, 16 * parts * starts[kCount], [&](Index i) {
      const Index size = starts[i + 1] - starts[i], rank = strengths_.dimensions().back();
      if (!size) return;
      float *sums = into->sums + starts[i], *result = into->results[kFirst + i].typed_data() + layer * size;
      const bool is_turned = (i - Half::kNorms) % 4 == 2;  // As `Pass` turns an adapter's `a`.
      for (Index at = 0; at < size; at += kWide) {
        Vector sum = {};
        for (Index part = 0; part < parts; ++part) sum += load(sums + part * starts[kCount] + at);
        store((is_turned ? sums : result) + at, sum);
      }
      if (is_turned)
        transpose(
            rank, size / rank, [=](Index r) { return sums + r * (size / rank); },
            [=](Index k) { return result + k * rank; });
    });
  }
};
