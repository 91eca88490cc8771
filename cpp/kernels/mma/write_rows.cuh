// This epilogue takes float32 accumulators from shared memory to the output, with everything that is fused into a
// product.
#pragma once

#include "kernels/mma/columns.cuh"
#include "kernels/mma/ring.cuh"

namespace jax_cutlass::mma {

// Writes `count` of a tile's rows, whose accumulators start at `from`, and marks them in `written` if there is one.
template <class Shape, bool kMayActivate, class Element, bool kAdjacent, class Terms>
CUTLASS_DEVICE void write_rows(const Params& p, const Columns<Element, Shape::kChannels, kAdjacent>& columns,
                               const TileRow* rows, int count, const Terms& terms, const float* from,
                               uint8_t* written = nullptr) {
  if (!columns.has(0)) return;
  using Values = typename Columns<Element, Shape::kChannels, kAdjacent>::Values;
  const int step = columns.rows_at_once(Shape::kThreads);
  struct OfChannels {
    int first;
    Values scales, bias;
  };
  const auto of_channels = [&](int first) {
    const Values scales =
        Terms::kHasScales ? columns.read(terms.scales + first) : columns.each([](int) { return 1.f; });
    return OfChannels{first, scales, columns.read(terms.bias + first)};
  };
  const OfChannels own = of_channels(0);
  const float beta = p.c ? terms.beta : 0;
  const auto term = [&](int token, const TileRow& row, const OfChannels& channels) {
    const Values accumulators = columns.read(from + token * accumulator_pitch(Shape::kChannels) + channels.first);
    return columns.each([&](int i) {
      return row.dropped ? 0.f : scale_and_bias(accumulators[i], {channels.scales[i], channels.bias[i], row.scale});
    });
  };

  // Shared memory's latency is most of what a row costs, so the simple cases read the next while they write one.
  const auto pipelined = [&](auto write) {
    int token = min(columns.own_row(), count - 1);
    TileRow next_row = rows[token];
    Values next = term(token, next_row, own);
    CUTLASS_PRAGMA_NO_UNROLL
    for (token = columns.own_row(); token < count;) {
      const int target = next_row.target;
      const Values values = next;
      token += step;
      next_row = rows[min(token, count - 1)];
      next = term(min(token, count - 1), next_row, own);
      if (target >= 0) write(int64_t{target} * p.n, values);
    }
  };
  if (count == 0) return;
  if (!kAdjacent && p.atomic) {
    return pipelined([&](int64_t index, const Values& values) { columns.add_atomically(p.out, index, values); });
  }
  if (!(kMayActivate && p.activated) && beta == 0 && !written) {
    return pipelined([&](int64_t index, const Values& values) { columns.store(p.out, index, values); });
  }

  CUTLASS_PRAGMA_NO_UNROLL
  for (int token = columns.own_row(); token < count; token += step) {
    const TileRow row = rows[token];
    if (row.target < 0) continue;
    const int64_t index = int64_t{row.target} * p.n;
    Values values = term(token, row, own);
    if (kMayActivate && p.activated) {
      if (p.pre) columns.store(p.pre, index * (1 + p.gated), values);
      Values up = columns.each([](int) { return 1.f; });
      if (p.gated) {
        up = term(token, row, of_channels(Shape::kChannels / 2));
        if (p.pre) columns.store(p.pre, 2 * index + p.n, up);
      }
      p.activation.apply(values.values, [&](int i) { return up[i]; });
    } else if (beta != 0) {
      const Values c = columns.load(p.c, index);
      values = columns.each([&](int i) { return fmaf(beta, c[i], values[i]); });
    }
    columns.store(p.out, index, values);
    if (written && columns.is_first()) written[row.target] = 1;
  }
}

}  // namespace jax_cutlass::mma
