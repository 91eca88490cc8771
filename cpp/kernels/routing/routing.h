// The kernels that move rows to their groups and back. Every matrix's row length is a multiple of 8.
#pragma once

#include "kernels/common/types.h"

namespace jax_cutlass {

enum class Score : int { kSoftmax, kSigmoid, kSqrtSoftplus };

// The best `top_k` experts of each token, best first, and their gates. `jax_cutlass.choose_experts` has the rules.
struct ChooseExperts {
  Tensor logits;     // `[tokens, experts]`
  Tensor bias;       // Optional
  Tensor given_ids;  // With these, nothing is chosen, and `ids` is their copy.
  Score score;
  bool normalize, groups_rank_by_best;
  int num_groups, top_groups;
  float scale;
  Tensor gates, ids;  // `[tokens, top_k]`
};

// A stable counting sort of `expert_ids`, with the ids that name no expert last.
struct Route {
  Tensor expert_ids;
  int top_k;
  Tensor order, tokens;  // The slot in each place, and its token
  Tensor position;       // Each slot's place, or -1 if its id names no expert
  Tensor group_sizes;
  Tensor histograms;  // Scratch, `[blocks, experts + 1]`. So many blocks share the slots, unless there is only one.
};

// `out[t] = beta * c[t] + sum of gates[j] * rows[position[j]]`, in order, over the slots `j` of row `t`. Those are
// `segments[t]` to `segments[t + 1]`, or else row `t` of a two-dimensional `position`.
struct Combine {
  Tensor rows, position;
  Tensor segments, gates, c, beta;  // Optional

  // With these, long segments are summed in two steps: first each run of 128 slots that lies within one, into a row of
  // the float32 scratch `partials`. `keys` has each slot's segment.
  Tensor keys, partials;

  // Unless 0, `position` has each slot's expert among so many, and a slot with a valid one has the row of its own
  // number.
  int unsorted_experts;
  Tensor out;
};

// `out = beta * c`, or 0 without `c`, in the rows whose byte of `written` is 0.
struct Fill {
  Tensor c, beta, written;  // Optional
  Tensor out;
};

// `out[group] = alpha * sum of weights[i] * rows[index[i]]` over the group's work rows `i`, less those with a bad
// index.
struct ColumnSums {
  Tensor rows, group_sizes;
  Tensor group_offset, index, weights, alpha;  // Optional
  Tensor out;  // `[groups, parts, columns]`. The parts share a group's rows evenly, for the caller to add up.

  int num_groups() const { return out.matrices(); }
  int work_rows() const { return index ? index.size() : rows.rows(); }
};

void launch(Stream stream, const ChooseExperts& problem);
void launch(Stream stream, const Route& problem);
void launch(Stream stream, const Combine& problem);
void launch(Stream stream, const Fill& problem);
void launch(Stream stream, const ColumnSums& problem);

}  // namespace jax_cutlass
