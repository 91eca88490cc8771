// Multiplies W4A8's stages, one after another. A warp decodes a unit of weights to FP8 while wgmma multiplies the last.
//
// The time that one warp takes to issue a stage's instructions sets the pace, more than the tensor cores do. So a stage
// has as few branches as it can, and whatever is slow to come is asked for early.
#pragma once

#include "kernels/arch/wgmma.cuh"
#include "kernels/formats/fp8_decoders.cuh"

namespace jax_cutlass::sm90 {

// Such a cursor moves to the next stage before the current one is done with. At a tile's end it stays where it is.
template <class Stages>
concept LooksAhead = requires(Stages& stages, bool has_more) {
  { stages.wait() } -> std::convertible_to<const uint8_t*>;  // This gives a tile's first stage.
  stages.ask(has_more);                                      // This looks whether the next has come,
  { stages.take() } -> std::convertible_to<const uint8_t*>;  // and this waits for it, if not.
  stages.release_behind();
};

// This is a warp's place in a tile. `Layout` is as for `NibbleLoop`.
template <class Layout, LooksAhead Stages>
struct W4A8Place {
  static constexpr int kStrips = Layout::kStrips;
  static_assert(Layout::kUnits == kStageUnits);

  const NibbleScales& format;
  const Layout& layout;
  Stages& stages;
  const int first_step, steps, in_quad;
  const uint8_t* stage = nullptr;
  int step = 0;

  CUTLASS_DEVICE uint2 words(const uint8_t* in_stage, int strip, int unit) const {
    return *reinterpret_cast<const uint2*>(in_stage + layout.values(strip) + unit * kUnitBytes);
  }

  template <class Decoder>
  CUTLASS_DEVICE StripScales scales(int strip) const {
    const int pair = layout.pair(strip), bytes = Decoder::kScaleBytes ? Decoder::kScaleBytes : format.bytes;
    return {format, stage + Layout::kScaleOffset + pair * bytes, stage + Layout::kZeroOffset + pair,
            (first_step + step) * kStageUnits, in_quad};
  }
};

// A strip's sums are `kPitch` apart, of which those of the first `kHeight` rows are used.
template <class Decoder, int kHeight, int kPitch, class Place>
class W4A8Pipeline {
  static constexpr int kStrips = Place::kStrips;

 public:
  // These are apart from the references, which the compiler would otherwise keep in memory with them.
  struct Registers {
    Decoder decoders[kStrips];
    uint2 words[2][kStrips];
    Fp8Fragment fragments[2][kStrips];
  };

  CUTLASS_DEVICE W4A8Pipeline(Place& place, float* sums, Registers& own) : place_(place), sums_(sums), own_(own) {}

  // Begins the current stage, and tells whether it has a scale that misfits its window.
  CUTLASS_DEVICE bool start() {
    if (Decoder::kReadsAhead) read(place_.stage, 0);
    const bool misfit = begin();
    decode(0);
    return misfit;
  }

  // Starts the current stage's wgmmas, and does for the next stage what `start` does. With `kReplaces`, the products
  // replace the sums.
  template <bool kReplaces>
  CUTLASS_DEVICE bool advance() {
    const uint8_t *stage = place_.stage, *next_stage;
    pin_sums();
    place_.stages.ask(place_.step + 1 < place_.steps);
    CUTLASS_PRAGMA_UNROLL
    for (int unit = 1; unit < kStageUnits; ++unit) {
      if (unit == kStageUnits - 1) next_stage = place_.stages.take();
      const int ahead = unit + Decoder::kReadsAhead;
      ahead < kStageUnits ? read(stage, ahead) : read(next_stage, 0);
      fetch(unit);
      multiply(stage, unit - 1, !kReplaces || unit > 1);
      if (unit > 1) cute::warpgroup_wait<1>();  // Two units have registers.
      decode(unit);
    }
    ++place_.step, place_.stage = next_stage;
    const bool misfit = begin();
    multiply(stage, kStageUnits - 1, true);
    cute::warpgroup_wait<1>();
    decode(0);
    return misfit;
  }

  // Waits for the wgmmas that `advance` started, and releases their stage. `NibbleLoop` says why each stage does.
  CUTLASS_DEVICE void drain() {
    cute::warpgroup_wait<0>();
    pin_sums();
    place_.stages.release_behind();
    __syncwarp();
  }

 private:
  static CUTLASS_DEVICE void for_each_strip(auto function) {
    CUTLASS_PRAGMA_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) function(strip);
  }

  CUTLASS_DEVICE StripScales scales(int strip) const { return place_.template scales<Decoder>(strip); }

  CUTLASS_DEVICE void pin_sums() {
    for_each_strip([&](int strip) { pin<kHeight / 2>(sums_ + strip * kPitch); });
  }

  CUTLASS_DEVICE void read(const uint8_t* stage, int unit) {
    for_each_strip([&](int strip) { own_.words[unit % 2][strip] = place_.words(stage, strip, unit); });
  }

  CUTLASS_DEVICE void fetch(int unit) {
    for_each_strip([&](int strip) { own_.decoders[strip].fetch(scales(strip), unit); });
  }

  CUTLASS_DEVICE bool begin() {
    read(place_.stage, Decoder::kReadsAhead);
    fetch(0);
    bool misfit = false;
    for_each_strip([&](int strip) { misfit |= own_.decoders[strip].begin(scales(strip)); });
    return Decoder::kHasWindows && __any_sync(kAllLanes, misfit);
  }

  CUTLASS_DEVICE void decode(int unit) {
    for_each_strip([&](int strip) {
      own_.decoders[strip].decode(unit, own_.words[unit % 2][strip], own_.fragments[unit % 2][strip]);
      for (uint32_t& word : own_.fragments[unit % 2][strip]) cute::warpgroup_fence_operand(word);
    });
  }

  CUTLASS_DEVICE void multiply(const uint8_t* stage, int unit, bool adds) {
    using Shape = cute::Shape<cute::Int<kPanel>, cute::Int<kHeight>, cute::Int<kUnitDepth>>;
    using Mma =
        decltype(cute::SM90::GMMA::rs_op_selector<typename Decoder::Mma, cutlass::float_e4m3_t, float, Shape>());
    cute::warpgroup_arrive();
    for_each_strip([&](int strip) {
      const Fp8Fragment& a = own_.fragments[unit % 2][strip];
      wgmma<Mma, kHeight>(sums_ + strip * kPitch, adds, a[0], a[1], a[2], a[3], place_.layout.rows(stage, unit));
    });
    cute::warpgroup_commit_batch();
  }

  Place& place_;
  float* const sums_;
  Registers& own_;
};

}  // namespace jax_cutlass::sm90
