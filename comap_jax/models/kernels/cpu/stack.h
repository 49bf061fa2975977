// All of a model's layers as one kernel: forward and backward over trees, and forward over a paged cache.
#pragma once

#include <sys/mman.h>

#include "layer.h"
#include "paged.h"
#include "tree.h"

// A kernel's arguments, to be taken in order.
struct Arguments {
  ffi::RemainingArgs all;
  size_t taken = 0;

  template <typename Buffer = Floats>
  Buffer next() { return *all.get<Buffer>(taken++); }
};

// Memory that is new costs a fault for each page, and XLA's is new at every call.
inline float* in_huge_pages(float* data, Index count) {
#ifdef MADV_HUGEPAGE
  const uintptr_t start = reinterpret_cast<uintptr_t>(data) & ~uintptr_t{0xFFFF};
  if (count > 1 << 22) madvise(reinterpret_cast<void*>(start), count * sizeof(float), MADV_HUGEPAGE);
#endif
  return data;
}

struct Room : std::unique_ptr<float, decltype(&std::free)> {
  explicit Room(Index count)
      : unique_ptr(in_huge_pages(static_cast<float*>(std::aligned_alloc(64, (count / 16 + 1) * 64)), count), std::free) {}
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
  Index layers, width, state_size, record_size, multiplications = 0;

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
    const Index q = rows(Before::kNorms), kv = rows(Before::kNorms + 4), mlp = rows(kWeights<Before> + After::kNorms + 4);
    shape = {input.dimensions()[0], input.dimensions()[1], kv / dim, q / kv, dim};
    layers = weights_[0].dimensions()[0], width = rows(0), state_size = input.element_count();
    kept_before_ = 3 * rank + (rows(1) ? q + kv : 0), kept_after_ = 4 * rank + width + 2 * mlp;
    record_size = room_for(2 * (q + kv) + q / dim + kept_before_ + kept_after_);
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
    in_blocks<After>(layer, keeps ? it.after : nullptr, nullptr, [&](Pass pass) { After{pass}.forward(x, it.outputs, y); });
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
    return {pass, pass.gather<struct Input>(x, width), pass.gather<struct Cosines>(cosines_.typed_data(), shape.dim / 2),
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
    for (Index i = 0; into && i < kCount; ++i) starts[i + 1] = starts[i] + into->results[kFirst + i].element_count() / layers;

    in_parallel(parts, multiplications, [&](Index part) {
      Weight own[kCount];
      for (Index i = 0; i < kCount; ++i) {
        const Index height = weights_[kFirst + i].dimensions()[1], size = weights_[kFirst + i].element_count() / layers;
        const Index across = height ? size / height : 0;
        own[i] = {{weights_[kFirst + i].typed_data() + layer * size, height, across, across, 1}};
        if (starts[i] < starts[i + 1]) std::fill_n(own[i].gradient = into->sums + part * starts[kCount] + starts[i], size, 0.f);
      }
      for (Index block = part * blocks / parts; block < (part + 1) * blocks / parts; ++block) {
        const Tokens tokens(rows, block);
        work({tokens, own, kept ? kept + tokens.first * each : scratch<Pass>(kMostTokens * each), epsilon_,
              Dropout{seeds, dropout_, tokens},
              tokens.gather<struct Strengths>(strengths_.typed_data(), strengths_.dimensions().back())});
      }
    });

    in_parallel(kCount, 16 * parts * starts[kCount], [&](Index i) {
      for (Index size = starts[i + 1] - starts[i], at = 0; at < size; at += kWide) {
        Vector sum = {};
        for (Index part = 0; part < parts; ++part) sum += load(into->sums + part * starts[kCount] + starts[i] + at);
        store(into->results[kFirst + i].typed_data() + layer * size + at, sum);
      }
    });
  }
};

inline void forward_in_trees(const Stack& stack, const int32_t* ends, Index layer, const float* x, float* y, Record it,
                             bool keeps) {
  stack.forward(layer, x, y, it, keeps, [&] { attend_in_trees(stack.shape, ends, stack.needed(layer), it, it.log_totals); });
}

// `states` is for each layer's input after the first, and `records` for each layer's record. Either may be empty.
inline ffi::Error tree_forward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, Result output, Result states,
                               Result records, float epsilon, double dropout) {
  Arguments given{arguments};
  const Stack stack(given, epsilon, dropout);
  const int32_t* ends = given.next<Integers>().typed_data();
  const bool keeps = records->element_count();
  if (keeps && Index(records->element_count()) != stack.layers * stack.record_size)
    return ffi::Error::InvalidArgument("The layers' records have another size than the kernel needs.");
  const Room room(keeps ? 0 : stack.record_size);
  for (Result it : {states, records}) in_huge_pages(it->typed_data(), it->element_count());
  const Team team(pool, stack.multiplications);
  const float* x = stack.input.typed_data();
  for (Index layer = 0; layer < stack.layers; ++layer) {
    const bool is_kept = states->element_count() && layer + 1 < stack.layers;
    float* y = is_kept ? states->typed_data() + layer * stack.state_size : output->typed_data();
    const Record it = stack.record(keeps ? records->typed_data() + layer * stack.record_size : room.get());
    forward_in_trees(stack, ends, layer, std::exchange(x, y), y, it, keeps);
  }
  return ffi::Error::Success();
}

// Without records, it computes each again. The results are the gradients of the input and of each weight, if not empty.
inline ffi::Error tree_backward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                                float epsilon, double dropout) {
  Arguments given{arguments};
  const Stack stack(given, epsilon, dropout);
  const int32_t* ends = given.next<Integers>().typed_data();
  const Floats states = given.next(), records = given.next(), d_output = given.next();
  float* gradient = (*results.get<Floats>(0))->typed_data();
  std::vector<Floats> d_weights;
  for (size_t i = 1; i < results.size(); ++i) d_weights.push_back(**results.get<Floats>(i));

  const Heads shape = stack.shape;
  const Index queries = shape.tokens() * shape.query_width(), keys = tree_parts(shape) * shape.tokens() * shape.key_width();
  const bool were_kept = records.element_count();
  const Room room(were_kept ? 0 : stack.record_size), sums(stack.sums_size(d_weights)), heads(2 * (queries + keys));
  const Attention d{heads.get(), heads.get() + queries, heads.get() + queries + keys, heads.get() + queries + 2 * keys};
  const Team team(pool, stack.multiplications);
  std::copy_n(d_output.typed_data(), stack.state_size, gradient);
  stack.clear_all_but(stack.needed(stack.layers - 1), gradient, stack.width);
  for (Index layer = stack.layers - 1; layer >= 0; --layer) {
    const float* x = layer ? states.typed_data() + (layer - 1) * stack.state_size : stack.input.typed_data();
    const Record it = stack.record(were_kept ? records.typed_data() + layer * stack.record_size : room.get());
    if (!were_kept) forward_in_trees(stack, ends, layer, x, nullptr, it, true);
    stack.backward(layer, x, it, gradient, d, d_weights.data(), sums.get(),
                   [&] { attend_in_trees_backward(shape, ends, stack.needed(layer), it, it.log_totals, d); });
  }
  return ffi::Error::Success();
}

// A cache, as the memory was found. Only what has been written is ever used, and the rest is never touched.
inline ffi::Error unwritten(ffi::ThreadPool, Result keys, Result values) {
  for (Result it : {keys, values}) in_huge_pages(it->typed_data(), it->element_count());
  return ffi::Error::Success();
}

// `keys` and `values` are the cache's own memory.
inline ffi::Error paged_forward(ffi::ThreadPool pool, ffi::RemainingArgs arguments, Result output, Result keys,
                                Result values, float epsilon, double dropout) {
  Arguments given{arguments};
  const Stack stack(given, epsilon, dropout);
  const Integers listed = given.next<Integers>(), positions = given.next<Integers>();
  const Record it = stack.record(scratch<Record>(stack.record_size));
  const Team team(pool, stack.multiplications / 4 + paged_multiplications(stack.shape, positions.typed_data()));
  for (Index layer = 0, each = keys->element_count() / stack.layers; layer < stack.layers; ++layer) {
    const Pages pages{keys->typed_data() + layer * each, values->typed_data() + layer * each, keys->dimensions().back(),
                      listed.dimensions()[1], listed.typed_data(), positions.typed_data()};
    stack.forward(layer, (layer ? *output : stack.input).typed_data(), output->typed_data(), it, false, [&] {
      write_to_pages(stack.shape, pages, it);
      if (!stack.needed_rows(layer).empty()) attend_to_pages(stack.shape, pages, it);
    });
  }
  return ffi::Error::Success();
}
