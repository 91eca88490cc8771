// Describes the products of adapters (LoRA), which have one narrow side, the rank, and so wait only for memory.
//
// A stack of factors has a matrix for each adapter and expert, adapters first. A slot's id is `expert * choices +
// choice`, and a choice past the last adapter takes none.
#pragma once

#include "kernels/product.h"

namespace jax_cutlass::adapters {

// Work rows are sorted by id. Those of id `i` run from `edges[i]` up to `edges[i + 1]`.
struct Sorting {
  Tensor edges;
  int choices;
};

// `out = wide[gather] @ factor[matrix]`, and 0 for rows that have no adapter. All are bfloat16, the gather is optional,
// and the width and the rank are multiples of 8.
struct NarrowProduct {
  Sorting sorting;
  Tensor wide, gather;
  Tensor factor;  // `[matrices, width, rank]`, or with `rank_first` `[matrices, rank, width]`
  bool rank_first;
  Tensor out;
};

// Takes the gradients of an adapter's factors, or of either. Each is `wide[gather].T @ narrow` over a matrix's rows.
struct FactorGradients {
  struct Part {
    Tensor wide, gather, narrow;
    Tensor out;  // This may be float32.
  };

  Sorting sorting;
  Part a, b;   // `a.out` is `[matrices, width, rank]`, and `b.out` is `[matrices, rank, width]`.
  int splits;  // Each `out` has so many stacks, for even shares of every matrix's rows, which the caller adds up.
};

// `out = activation(rows + (x[gather] @ a[matrix]) @ b[matrix])`, for few rows: each reads its own factors. Row `i` has
// the id `ids[order[i]]`, and is 0 if that names no expert. Under PDL only `rows` may come from the launch before.
struct AdaptRows {
  static constexpr int kMaxRank = 256;

  Tensor x, gather, order, ids;
  int experts, choices;
  Tensor a, b;        // These are optional, `[matrices, k, rank]` and `[matrices, rank, n]`.
  Tensor a_up, b_up;  // If `is_pair`, the gate half and the up half each have an adapter of their own, or none.
  bool is_pair;
  std::optional<Activation> activation;
  Tensor rows, out;  // These may be float32.
};

void launch(Stream stream, const NarrowProduct& problem);
void launch(Stream stream, const FactorGradients& problem);
void launch(Stream stream, const AdaptRows& problem);

}  // namespace jax_cutlass::adapters
