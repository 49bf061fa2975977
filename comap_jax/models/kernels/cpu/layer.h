// A layer's work before and after attention. A block of tokens goes through all of it while it is in the near caches.
#pragma once

#include <utility>

#include "parts.h"

// Hands out a block's weights in the order that they are listed, and room for what the backward pass will need.
struct Pass : Tokens {
  const Weight* weights;
  float* kept;
  float epsilon;
  Dropout dropout;
  Columns strengths;

  Columns keep(Index features) { return {std::exchange(kept, kept + features * width), features, width}; }
  Norm norm() { return {*weights++, epsilon}; }

  // Of several roles' adapters side by side, it takes only the run of ranks that some token here uses.
  Projection projection() {
    auto is_idle = [&](Index rank) { return std::count(strengths[rank], strengths[rank + 1], 0.f) == width; };
    Index first = 0, ranks = strengths.features;
    while (ranks && is_idle(first)) ++first, --ranks;
    while (ranks && is_idle(first + ranks - 1)) --ranks;
    const Weight a{weights[2].transposed(), weights[2].gradient};
    const Projection next{weights[0],
                          weights[1],
                          a.part(first, ranks),
                          weights[3].part(first, ranks),
                          dropout,
                          strengths.part(first, ranks),
                          keep(ranks)};
    weights += 4, dropout.seed += dropout.seed ? 2 : 0;
    return next;
  }
};

// From a layer's input, the queries, keys and values.
struct Before {
  static constexpr Index kNorms = 3, kProjections = 3;
  Pass pass;
  const Columns x, cosines, sines;
  const Norm norm = pass.norm(), head_norms[2] = {pass.norm(), pass.norm()};
  const Projection projections[3] = {pass.projection(), pass.projection(), pass.projection()};
  const Columns normed = norm.forward(x, x.another<struct Normed>());

  bool is_normed(int i) const { return i < 2 && head_norms[i].scale.rows; }
  void turn(int i, Columns y, float direction) const {
    if (i < 2) rotate(y, cosines, sines, i ? 1 : 1 / __builtin_sqrtf(2 * sines.features), direction);
  }

  void forward(Attention it) {
    float* const outputs[] = {it.queries, it.keys, it.values};
    for (int i = 0; i < 3; ++i) {
      const Columns y = x.another<struct Other>(projections[i].kernel.rows);
      const Columns raw = is_normed(i) ? pass.keep(y.features) : y;
      projections[i].forward(normed, raw);
      turn(i, is_normed(i) ? head_norms[i].forward(raw, y) : y, 1);
      pass.scatter(y, outputs[i]);
    }
  }

  // Adds to the gradient of x.
  void backward(Attention d, float* d_x) {
    const Columns d_normed = x.another<struct Gradient>();
    const float* const d_outputs[] = {d.queries, d.keys, d.values};
    for (int i = 0; i < 3; ++i) {
      const Columns d_y = pass.gather<struct Other>(d_outputs[i], projections[i].kernel.rows);
      turn(i, d_y, -1);
      if (is_normed(i)) head_norms[i].backward(pass.keep(d_y.features), d_y);
      projections[i].backward(normed, d_y, d_normed, i);
    }
    norm.backward(x, d_normed);
    pass.scatter(d_normed.add(pass.gather(d_x, normed)), d_x);
  }
};

// From a layer's input and attention's output, the layer's.
struct After {
  static constexpr Index kNorms = 1, kProjections = 4;
  Pass pass;
  const Norm norm = pass.norm();
  const Projection o = pass.projection(), gate = pass.projection(), up = pass.projection(), down = pass.projection();
  const Columns x = pass.keep(o.kernel.rows), gates = pass.keep(up.kernel.rows), ups = pass.keep(up.kernel.rows);
  const Columns normed = x.another<struct Normed>(), gated = ups.another<struct Gated>();

  void multiply_gates() const {
    gated.fill([g = gates, u = ups](Index f, Index t) { return g.get(f, t) * sigmoid(g.get(f, t)) * u.get(f, t); });
  }

  // With no `output`, it only fills what is kept.
  void forward(const float* input, const float* attended, float* output) {
    o.forward(pass.gather<struct Other>(attended, o.kernel.columns), pass.gather(input, x), true);
    norm.forward(x, normed);
    gate.forward(normed, gates), up.forward(normed, ups), multiply_gates();
    if (!output) return void(down.lowered(gated));
    const Columns y = x.another<struct Other>();
    down.forward(gated, y);
    pass.scatter(y.add(x), output);
  }

  // Turns the gradient of the output into that of the input.
  void backward(const float* attended, float* gradient, float* d_attended) {
    const Columns d_x = pass.gather<struct Gradient>(gradient, x.features);
    const Columns d_gates = gates.another<struct Gates>(), d_ups = gated, d_normed = x.another<struct Other>();
    multiply_gates(), down.backward(gated, d_x, d_gates);
    d_gates.fill([=, g = gates, u = ups](Index f, Index t) {
      const Widest open = sigmoid(g.get(f, t)), silu = g.get(f, t) * open, d_gated = d_gates.get(f, t);
      d_ups.set(f, t, d_gated * silu);
      return d_gated * u.get(f, t) * (open + silu * (1.f - open));
    });
    norm.forward(x, normed);
    up.backward(normed, d_ups, d_normed), gate.backward(normed, d_gates, d_normed, true);
    norm.backward(x, d_normed);
    pass.scatter(d_x.add(d_normed), gradient);
    const Columns y = pass.gather<struct Other>(attended, o.kernel.columns), d_y = y.another<struct Normed>();
    o.backward(y, d_x, d_y);
    pass.scatter(d_y, d_attended);
  }
};
