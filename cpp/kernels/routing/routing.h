// Declares the kernels that move rows to their groups and back. Every matrix's row length is a multiple of 8.
#pragma once

#include <vector>

#include "kernels/common/types.h"

namespace jax_cutlass {

enum class Score : int { kSoftmax, kSigmoid, kSqrtSoftplus };

// These are the options of `jax_cutlass.choose_experts`, which has the rules.
struct ChoiceRule {
  Tensor bias;  // This is optional.
  Score score;
  bool normalize, groups_rank_by_best;
  int num_groups, top_groups;
  float scale;
};

// Finds each token's best `top_k` experts, best first, and their gates.
struct ChooseExperts {
  Tensor logits;     // `[tokens, experts]`
  Tensor given_ids;  // With these, nothing is chosen, and `ids` is their copy.
  ChoiceRule rule;
  Tensor gates, ids;  // `[tokens, top_k]`
};

// Begins a block: it normalizes `x`, and multiplies the rounded rows by the router's weight in float32.
struct NormAndRouter {
  static constexpr int kDepth = 512;

  Tensor x, weight;                      // `[tokens, h]` and `[h, experts]`
  Tensor norm, logit_bias, shared_gate;  // These are optional.
  float epsilon;
  Tensor normalized;      // This comes with `norm`.
  Tensor values, scales;  // If these are given, they get the same rows in FP8, as `Quantize` would give them.
  // The logits are the sum of these `[ceil(h / kDepth), tokens, experts]`. A `shared_gate` has one more column.
  Tensor logit_parts;
  std::vector<Tensor> prefetched;  // It starts to bring these arrays of a later launch into L2.
};

// Does the work of `ChooseExperts` and of `Route` for up to 16 tokens, from the parts of their logits.
// A next launch that overlaps it starts at once, so that one must read no earlier launch's results before its own wait.
struct ChooseAndSort {
  Tensor logit_parts;
  ChoiceRule rule;
  Tensor gates, ids;
  Tensor shared_gates;                   // `[tokens, 1]`, if there is a shared gate
  Tensor tokens, position, group_sizes;  // These come together, or not at all.
};

// Sorts `expert_ids` stably, with the ids that name no expert last.
struct Route {
  Tensor expert_ids;
  int top_k;
  Tensor order, tokens;  // These get the slot in each place, and its token.
  Tensor position;       // This gets each slot's place, or -1 if its id names no expert.
  Tensor group_sizes;
  // This is scratch, `[blocks, experts + 1]`. So many blocks share the slots, unless there is only one.
  Tensor histograms;
};

// `out[t] = beta * c[t] + sum of gates[j] * rows[position[j]]`, in order, over the slots `j` of row `t`. Those are
// `segments[t]` to `segments[t + 1]`, or else row `t` of a two-dimensional `position`.
struct Combine {
  Tensor rows, position;
  Tensor segments, gates, c, beta;  // These are optional.

  // These optional rows are added too, with `shared` times the float32 `shared_gates`, `[rows, 1]`, if those are given.
  // Unlike `c`, none is overwritten.
  Tensor residual, shared, shared_gates;

  // With these, long segments are summed in two steps: first each run of 128 slots that lies within one, into a row of
  // the float32 scratch `partials`. `keys` has each slot's segment.
  Tensor keys, partials;

  // Unless this is 0, `position` has each slot's expert among so many, and a slot with a valid expert reads the row of
  // its own number.
  int unsorted_experts;
  Tensor out;
  bool rows_end_with_shared;  // If so, the last of `rows` stand for `shared`.
};

// `out = beta * c`, or 0 without `c`, in the rows whose byte of `written` is 0.
struct Fill {
  Tensor c, beta, written;  // These are optional.
  Tensor out;
};

// `out[group] = alpha * sum of weights[i] * rows[index[i]]` over the group's work rows `i`, less those with a bad
// index.
struct ColumnSums {
  Tensor rows, group_sizes;
  Tensor group_offset, index, weights, alpha;  // These are optional.
  Tensor out;  // `[groups, parts, columns]`. The parts share a group's rows evenly, for the caller to add up.

  int num_groups() const { return out.matrices(); }
  int work_rows() const { return index ? index.size() : rows.rows(); }
};

void launch(Stream stream, const ChooseExperts& problem);
void launch(Stream stream, const NormAndRouter& problem);
void launch(Stream stream, const ChooseAndSort& problem);
void launch(Stream stream, const Route& problem);
void launch(Stream stream, const Combine& problem);
void launch(Stream stream, const Fill& problem);
void launch(Stream stream, const ColumnSums& problem);

}  // namespace jax_cutlass
