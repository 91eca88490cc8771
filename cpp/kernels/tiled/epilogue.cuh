// This epilogue takes a tile's float32 accumulators to the output. They pass through shared memory, so that a thread
// gets adjacent columns of a row, and the gates beside their up halves.
#pragma once

#include "kernels/mma/write_rows.cuh"
#include "kernels/tiled/params.cuh"

namespace jax_cutlass::tiled {

template <class Element, class Shape>
class Epilogue {
  static constexpr int kPitch = accumulator_pitch(Shape::kChannels), kRowBytes = kPitch * sizeof(float);
  static constexpr int kChunkRows = Shape::kTokens * kRowBytes < kMaxSharedBytes ? Shape::kTokens : Shape::kWarpTokens;

 public:
  using Terms = TileTerms<Element, Shape::kTokens, Shape::kChannels, Shape::Recipe::kIsQuantized>;
  static constexpr int kSharedBytes = kChunkRows * kRowBytes;

  CUTLASS_DEVICE Epilogue(const ProductParams& p, const Tile& tile, const Terms& terms, char* shared)
      : p_(p), tile_(tile), terms_(terms), chunk_(reinterpret_cast<float*>(shared)) {}

  // Afterwards the shared memory is free, `terms` included.
  CUTLASS_DEVICE void write(const Accumulators<Shape>& accumulators) const {
    CUTLASS_PRAGMA_NO_UNROLL
    for (int first = 0; first < tile_.rows; first += kChunkRows) {
      if (const int own = Shape::warp_token() - first; in_range(own, kChunkRows)) {
        store_accumulators<Shape>(accumulators, tile_.rows - Shape::warp_token(), chunk_ + own * kPitch);
      }
      __syncthreads();
      const int rows = min(kChunkRows, tile_.rows - first);
      if constexpr (Shape::kAddsFours) {
        add_fours(first, rows);
      } else if (Shape::kVector == 8 && p_.n % 8 == 0 && !p_.atomic) {
        write_chunk<true>(first, rows);
      } else {
        write_chunk<false>(first, rows);
      }
      __syncthreads();
    }
  }

 private:
  static constexpr bool kMayActivate = Shape::kOrder != Order::kNK || Shape::kTakesTransposedLayers;
  static constexpr bool kMayDerive =
      Shape::kOrder == Order::kKN ? Shape::kTakesTransposedLayers : Shape::Recipe::kScaling != Scaling::kGroups;

  template <bool kAdjacent>
  CUTLASS_DEVICE void write_chunk(int first, int rows) const {
    const int width = kMayActivate ? strip_width(p_, Shape::kChannels) : Shape::kChannels;
    const Columns<Element, Shape::kChannels, kAdjacent> columns(p_.n, tile_.strip, width);
    if (kMayDerive && p_.derivative.d_pre) return write_derivative(columns, first, rows);
    write_rows<Shape, kMayActivate>(p_, columns, terms_.rows + first, rows, terms_, chunk_,
                                    tile_.strip ? nullptr : p_.written);
  }

  // Scatters rows that are multiples of 4 long, with Hopper's vector atomics.
  CUTLASS_DEVICE void add_fours(int first, int rows) const {
    constexpr int kLanes = Shape::kChannels / 4, kRowsAtOnce = Shape::kThreads / kLanes;
    const int channel = threadIdx.x % kLanes * 4, column = tile_.strip * Shape::kChannels + channel;
    const float4 bias = *reinterpret_cast<const float4*>(terms_.bias + channel);
#pragma unroll 4
    for (int lowest = 0; lowest < kChunkRows; lowest += kRowsAtOnce) {
      const int token = min(lowest + int(threadIdx.x / kLanes), rows - 1);
      const TileRow row = terms_.rows[first + token];
      const float4 accumulators = axpy(1, *reinterpret_cast<const float4*>(chunk_ + token * kPitch + channel), bias);
      if (lowest + threadIdx.x / kLanes < rows && row.target >= 0 && column < p_.n) {
        ptx::atomic_add(static_cast<float*>(p_.out.data) + int64_t{row.target} * p_.n + column,
                        axpy(row.scale, accumulators, {}));
      }
    }
  }

  template <class ThreadColumns>
  CUTLASS_DEVICE void write_derivative(const ThreadColumns& columns, int first, int rows) const {
    const auto& [d_pre, row_dots, gated] = p_.derivative;
    // Every lane makes equally many passes, for the sake of the shuffles.
    CUTLASS_PRAGMA_NO_UNROLL
    for (int lowest = 0; lowest < rows; lowest += columns.rows_at_once(Shape::kThreads)) {
      const int token = lowest + columns.own_row();
      const int64_t work_row = int64_t{tile_.first_row} + first + token;
      float dot = 0;
      if (token < rows && columns.has(0)) {
        const TileRow row = terms_.rows[first + token];
        const int64_t index = work_row * p_.n, gate_index = index * (1 + gated);
        typename ThreadColumns::Values d_gate = {}, d_up = {}, scaled = {};
        if (tile_.group >= 0) {
          const auto accumulators = columns.read(chunk_ + token * kPitch), gate = columns.load(p_.pre, gate_index);
          const auto up = gated ? columns.load(p_.pre, gate_index + p_.n) : columns.each([](int) { return 1.f; });
          p_.activation.visit([&](auto function) {
            columns.for_each([&](int i) {
              const Activated at = function(gate[i], up[i]);
              const ActivationBackward back = activation_backward(at, row.dropped ? 0.f : accumulators[i], row.scale);
              d_gate[i] = back.d_gate(), d_up[i] = back.d_up(), scaled[i] = back.output();
              dot += back.d_row_scale();
            });
          });
        }
        columns.store(d_pre, gate_index, d_gate);
        if (gated) columns.store(d_pre, gate_index + p_.n, d_up);
        columns.store(p_.out, index, scaled);
      }
      for (int distance = 1; distance < columns.lanes(); distance *= 2)
        dot += __shfl_xor_sync(kAllLanes, dot, distance);
      if (token < rows && columns.is_first()) row_dots[int64_t{tile_.strip} * p_.groups.rows + work_row] = dot;
    }
  }

  const ProductParams& p_;
  const Tile& tile_;
  const Terms& terms_;
  float* chunk_;
};

}  // namespace jax_cutlass::tiled
