// Checks a decoding product, and lays out its stages.

#include "kernels/decode/decode.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "kernels/arch/launch.h"
#include "kernels/decode/kernel.cuh"

namespace jax_cutlass::decode {
namespace {

Layout layout_of(const Product& product) {
  switch (product.w.format) {
    case Format::kFloat:
      return product.transpose_w ? Layout::kNK : Layout::kKN;
    case Format::kFp8:
      return Layout::kFp8;
    case Format::kInt4:
      return Layout::kInt4;
    case Format::kFp4:
      return product.w.group_size == kMxfp4Group ? Layout::kMxfp4 : Layout::kNvfp4;
    default:
      throw std::invalid_argument("the decoding kernel lacks this format");
  }
}

// The weights are checked and described as those of a grouped GEMM, whose rows stand for the tokens.
Matrix matrix_of(const Problem& problem, const Weights& weights, int groups) {
  const bool is_down = !problem.activation;
  const DType element = problem.x.dtype;
  const int64_t h = (is_down ? problem.out : problem.x).columns();
  const auto row = [&](int64_t length) { return Tensor{.dtype = element, .rank = 2, .dims = {1, length}}; };
  const Product product{.element = element,
                        .x = {.format = Format::kFloat, .values = row(is_down ? weights.inner : h)},
                        .w = weights.w,
                        .transpose_w = weights.transpose_w,
                        .bias = weights.bias,
                        .activation = problem.activation,
                        .w_up = weights.w_up,
                        .bias_up = weights.bias_up,
                        .out = row(is_down ? h : weights.inner)};
  require(h > 0 && weights.inner > 0 && product.num_groups() == groups,
          "the decoding kernel needs every expert's weights");
  product.check();

  Matrix m{mma::params_of(product)};
  require(has_aligned_rows(product, m) && m.n % 8 == 0,
          "the decoding kernel needs rows that are multiples of 16 bytes long");
  m.layout = layout_of(product);
  m.depth = 8 * kChunkBytes / kChannels / product.recipe().w_bits;
  m.steps = ceil_div(m.k, m.depth);
  m.per_tile = is_down ? m.steps : ceil_div(m.n, kChannels);
  m.has_long_groups = m.layout == Layout::kInt4 && m.nibbles.format.units_per_group % kLongGroupUnits == 0;

  int end = kChunkBytes;
  const auto place = [&](bool is_needed, int bytes) { return is_needed ? std::exchange(end, end + bytes) : 0; };
  const bool is_packed = m.layout >= Layout::kInt4;
  const int scales = kChannels * kChunkUnits / (m.has_long_groups ? kLongGroupUnits : 1);
  m.scales_at = place(m.layout == Layout::kFp8 || m.layout == Layout::kNvfp4, 4 * kChannels);
  m.bias_at = place(bool(m.bias), 4 * kChannels);
  m.group_scales_at = place(is_packed, scales * m.nibbles.format.bytes);
  m.zero_points_at = place(is_packed && m.nibbles.format.has_zero_points, scales);
  m.rows_at = end;
  return m;
}

int stage_bytes(const Matrix& m, int tile_tokens) {
  return ceil_div(m.rows_at + (tile_tokens - 1) * m.row_bytes() + 2 * m.depth, 128) * 128;
}

}  // namespace

void launch(Stream stream, const Problem& problem) {
  const Chooser chooser = Chooser::of(problem.choice);
  const int tokens = chooser.tokens, tile_tokens = problem.tile_tokens;
  const bool is_down = !problem.activation, has_shared = bool(problem.shared.w);
  require(tokens <= kMaxTokens && tokens * (chooser.rule.top_k + has_shared) <= kMaxSlots,
          "the decoding kernel takes at most 8 tokens and 128 slots");
  require(tile_tokens <= kMaxTokens && std::has_single_bit(unsigned(tile_tokens)), "a tile has 1, 2, 4 or 8 tokens");
  require(is_down || !problem.residual, "only the down projection adds a residual");

  Params params{.chooser = chooser,
                .x = problem.x.as<uint16_t>(),
                .residual = problem.residual,
                .out = problem.out,
                .x_pitch = int(problem.x.columns()),
                .out_pitch = int(problem.out.columns()),
                .tile_tokens = tile_tokens,
                .shared_tiles = has_shared ? ceil_div(tokens, tile_tokens) : 0,
                .is_down = is_down,
                .next_overlaps = stream.next_overlaps};
  const Matrix& routed = params.matrices[0] = matrix_of(problem, problem.routed, chooser.rule.experts);
  const Matrix& shared = params.matrices[1] = has_shared ? matrix_of(problem, problem.shared, 1) : routed;
  params.stage_bytes = std::max(stage_bytes(routed, tile_tokens), stage_bytes(shared, tile_tokens));

  const DType element = problem.x.dtype;
  const int routed_tiles = tokens * chooser.rule.top_k;
  expect(is_down ? problem.x : problem.out, {element},
         {(routed_tiles + params.shared_tiles) * tile_tokens, std::max(problem.routed.inner, problem.shared.inner)});
  for (const Tensor& rows : {is_down ? problem.out : problem.x, problem.residual}) {
    expect(rows, {element, DType::kFloat32}, {tokens, is_down ? routed.n : routed.k});
  }
  const int64_t places =
      int64_t{routed_tiles} * routed.per_tile.divisor + int64_t{params.shared_tiles} * shared.per_tile.divisor;
  require(places < 1 << 30, "the experts are too wide for the decoding kernel");

  const DeviceFacts& device = device_facts(stream.device);
  require(problem.shared_bytes <= device.shared_memory_per_block,
          "this program was planned for a card with more shared memory: export it again on a GPU of this kind");
  int warps = problem.warps;
  const auto stages = [&] {
    return ((problem.shared_bytes - int{sizeof(Header)}) / warps - 4 * tokens * kChannels) / params.stage_bytes;
  };
  const int fewest_warps = std::max(kMinWarps, tokens);
  require(warps >= fewest_warps && warps <= kMaxWarps && warps % 2 == 0,
          "a decoding block has 4 to 16 warps, in pairs, and one for each token");
  while (warps - 2 >= fewest_warps && stages() < kMinStages) warps -= 2;
  params.stages = std::min(stages(), kMaxStages);
  require(params.stages >= kMinStages, "the decoding kernel needs more shared memory");

  with_element(element, [&]<class Element>(Element) {
    leave_room_for_next(stream, reinterpret_cast<const void*>(decode_kernel<Element>));
    enqueue(stream, "launching the decoding kernel", decode_kernel<Element>,
            {.blocks = std::min<int64_t>(is_down ? ceil_div(routed.n, kChannels) : places, device.multiprocessors),
             .threads = 32 * warps,
             .shared_bytes = problem.shared_bytes,
             .max_shared_bytes = device.shared_memory_per_block,
             .waits = true},
            params);
  });
}

}  // namespace jax_cutlass::decode
