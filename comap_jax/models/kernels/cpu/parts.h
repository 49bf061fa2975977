// The parts of a layer, each on a block of tokens, with their gradients. `qwen3.py` says what they must equal.
#pragma once

#include "product.h"

// One that the model lacks has no rows or no columns. One that is not trained has no `gradient`, which is added to.
struct Weight : Matrix {
  float* gradient;

  Weight part(Index first, Index count) const {
    return {{&(*this)(first), count, columns, down, across}, gradient ? gradient + first * columns : nullptr};
  }
  template <typename Value>
  void add_over_tokens(Index width, Value value) const {
    for (Index feature = 0; gradient && feature < rows; ++feature) {
      float each[kMostTokens];
      for (Index token = 0; token < width; token += kWidest) store(each + token, value(feature, token));
      Vector sum = {};
      for (Index token = 0; token < width; token += kWide) sum += load(each + token);
      gradient[feature] += sum_of(sum);
    }
  }
};

// RMSNorm of x, or of each of its heads.
struct Norm {
  Weight scale;
  float epsilon;

  Columns forward(Columns x, Columns y) const {
    for (Index first = 0, size = scale.rows; first < x.features; first += size) {
      const Columns head = x.part(first, size), gain = gains(head);
      y.part(first, size).fill([=, scale = scale](Index f, Index t) {
        return head.get(f, t) * (gain.get(0, t) * scale(f));
      });
    }
    return y;
  }

  // Turns the gradient of y into that of x.
  void backward(Columns x, Columns gradient) const {
    for (Index first = 0, size = scale.rows; first < x.features; first += size) {
      const Columns head = x.part(first, size), gain = gains(head), d = gradient.part(first, size);
      scale.add_over_tokens(x.width, [=](Index f, Index t) { return d.get(f, t) * head.get(f, t) * gain.get(0, t); });
      d.fill([=, scale = scale](Index f, Index t) { return d.get(f, t) * (gain.get(0, t) * scale(f)); });
      const Columns along = mean<struct Along>(d, head);
      along.fill([=](Index, Index t) { return along.get(0, t) * gain.get(0, t) * gain.get(0, t); });
      d.fill([=](Index f, Index t) { return d.get(f, t) - head.get(f, t) * along.get(0, t); });
    }
  }

  template <typename Owner>
  static Columns mean(Columns a, Columns b) {
    const Columns result = a.another<Owner>(1);
    result.fill([=](Index, Index t) {
      Widest sums[4] = {};
      for (Index f = 0; f < a.features; f += 4)
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) sums[i] += a.get(f + i, t) * b.get(f + i, t);
      return ((sums[0] + sums[1]) + (sums[2] + sums[3])) / float(a.features);
    });
    return result;
  }

  Columns gains(Columns x) const {
    const Columns gain = mean<struct Gain>(x, x);
    for (Index t = 0; t < x.width; ++t) gain[0][t] = 1 / __builtin_sqrtf(gain[0][t] + epsilon);
    return gain;
  }
};

struct Dropout {
  typedef uint32_t Bits __attribute__((vector_size(sizeof(Widest))));
  const uint32_t* seed;  // Two numbers, or null for no dropout.
  double rate;
  Tokens tokens;

  static Bits mixed(Bits bits, uint32_t addend) { return bits = (bits + addend) * 0x9E3779B1u, bits ^ bits >> 15; }

  Columns operator()(Columns x) const {
    if (!seed) return x;
    const uint32_t first = seed[0], least = rate * 4294967296.;
    const float gain = 1 / (1 - rate);
    uint32_t rows[kMostTokens] = {};
    std::copy_n(tokens.rows, tokens.count, rows);
    Bits starts[kMostTokens / kWidest];
    for (Index t = 0; t < x.width; t += kWidest) starts[t / kWidest] = mixed(load<Bits>(rows + t) ^ first, seed[1]);
    const Columns y = x.another<Dropout>();
    y.fill([=](Index f, Index t) {
      return mixed(mixed(starts[t / kWidest], f), first) < least ? Widest{} : x.get(f, t) * gain;
    });
    return y;
  }
};

// y = kernel * x + bias + b' * low, where low = strengths * a * dropout(x).
struct Projection {
  Weight kernel, bias, a, b;
  Dropout dropout;
  Columns strengths, low;

  void forward(Columns x, Columns y, bool adds = false) const {
    apply(kernel, x, y, adds);
    if (bias.rows) y.fill([=, bias = bias](Index f, Index t) { return y.get(f, t) + bias(f); });
    if (a.rows) apply(b.transposed(), lowered(x), y, true);
  }

  Columns lowered(Columns x) const {
    if (a.rows) apply(a, dropout(x), low);
    return strengthened(low);
  }

  void backward(Columns x, Columns d_y, Columns d_x, bool adds = false) const {
    apply(kernel.transposed(), d_y, d_x, adds);
    if (kernel.gradient) add_outer(d_y, x, kernel.gradient);
    bias.add_over_tokens(x.width, [=](Index f, Index t) { return d_y.get(f, t); });
    if (!a.rows) return;
    const Columns d_low = low.another<struct Low>();
    apply(b, d_y, d_low), strengthened(d_low);
    if (b.gradient) add_outer(low, d_y, b.gradient);
    if (a.gradient) add_outer(d_low, dropout(x), a.gradient);
    if (!dropout.seed) return apply(a.transposed(), d_low, d_x, true);
    const Columns d_dropped = x.another<Dropout>();
    apply(a.transposed(), d_low, d_dropped);
    d_x.add(dropout(d_dropped));
  }

  Columns strengthened(Columns x) const {
    x.fill([=, by = strengths](Index f, Index t) { return x.get(f, t) * by.get(f, t); });
    return x;
  }
};

// RoPE, in place. Its gradient is the turn in the other `direction`.
inline void rotate(Columns x, Columns cosines, Columns sines, float gain, float direction) {
  for (Index head = 0, half = sines.features; head < x.features; head += 2 * half)
    for (Index f = 0; f < half; ++f)
      for (Index t = 0; t < x.width; t += kWidest) {
        const Widest first = x.get(head + f, t) * gain, second = x.get(head + half + f, t) * gain;
        const Widest cosine = cosines.get(f, t), sine = sines.get(f, t) * direction;
        x.set(head + f, t, first * cosine - second * sine), x.set(head + half + f, t, second * cosine + first * sine);
      }
}

inline Widest sigmoid(Widest x) { return 1.f / (1.f + exponential(-larger(x, filled(-80)))); }
