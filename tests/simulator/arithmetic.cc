// The instructions that work on one lane's registers. Signed integers wrap around: this builds with -fwrapv.

#include <algorithm>
#include <cmath>

#include "decode.h"

namespace simulator {
namespace {

using u32 = uint32_t;

template <class T>
Action comparison(const Instruction& in) {
  std::string_view test = in.words[1];
  const bool or_unordered = test.size() == 3 && test[2] == 'u';
  if (or_unordered) test.remove_suffix(1);
  // The bits stand for less, equal, greater and unordered.
  const std::map<std::string_view, int> outcomes = {{"lt", 1}, {"eq", 2}, {"le", 3},  {"gt", 4},
                                                    {"ne", 5}, {"ge", 6}, {"num", 7}, {"nan", 8}};
  if (!outcomes.contains(test)) return {};
  return lanewise<T, T>(in, [wanted = outcomes.at(test) | 8 * or_unordered](T a, T b) {
    return (wanted & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0;
  });
}

template <class T>
Action integer(const Instruction& in) {
  using Unsigned = std::make_unsigned_t<T>;
  constexpr u32 kBits = 8 * sizeof(T);
  const std::string_view name = in.words[0];
  auto unary = [&](auto function) { return lanewise<T>(in, [=](T a) { return T(function(a)); }); };
  auto binary = [&](auto function) { return lanewise<T, T>(in, [=](T a, T b) { return T(function(a, b)); }); };
  auto product = [high = in.has("hi")](T a, T b) -> uint64_t {
    if (!high) return uint64_t(a) * uint64_t(b);
    return static_cast<unsigned __int128>(a) * static_cast<unsigned __int128>(b) >> kBits;
  };
  if (name == "setp") return comparison<T>(in);
  if (name == "add") return binary(std::plus());
  if (name == "sub") return binary(std::minus());
  if (name == "and") return binary(std::bit_and());
  if (name == "or") return binary(std::bit_or());
  if (name == "xor") return binary(std::bit_xor());
  if (name == "not") return unary(std::bit_not());
  if (name == "neg") return unary(std::negate());
  if (name == "abs") return unary([](T a) { return a < 0 ? -a : a; });
  if (name == "min") return binary(std::ranges::min);
  if (name == "max") return binary(std::ranges::max);
  if (name == "mul") return lanewise<T, T>(in, product);
  if (name == "mad") return lanewise<T, T, uint64_t>(in, [=](T a, T b, uint64_t c) { return product(a, b) + c; });
  if (name == "div") return binary([](T a, T b) { return b == 0 ? T(-1) : T(__int128(a) / b); });
  if (name == "rem") return binary([](T a, T b) { return b == 0 ? T(-1) : T(__int128(a) % b); });
  if (name == "shl") return lanewise<T, u32>(in, [](T a, u32 by) { return T(by < kBits ? Unsigned(a) << by : 0); });
  if (name == "shr") return lanewise<T, u32>(in, [](T a, u32 by) { return T(by < kBits ? a >> by : -(a < 0)); });
  if (name == "popc") return unary([](Unsigned a) { return std::popcount(a); });
  if (name == "clz") return unary([](Unsigned a) { return std::countl_zero(a); });
  if (name == "bfind" && in.has("shiftamt")) return unary([](Unsigned a) { return a ? std::countl_zero(a) : -1; });
  auto low_bits = [](u32 count) { return count < 64 ? (uint64_t{1} << count) - 1 : ~uint64_t{0}; };
  if (name == "bfe" && std::is_unsigned_v<T>) {
    return lanewise<T, u32, u32>(in, [=](T a, u32 first, u32 count) { return a >> first & low_bits(count); });
  }
  if (name == "bfi") {
    return lanewise<T, T, u32, u32>(in, [=](T a, T into, u32 first, u32 count) {
      return (into & ~(low_bits(count) << first)) | (a & low_bits(count)) << first;
    });
  }
  return {};
}

Action bits32(const Instruction& in) {
  const std::string_view name = in.words[0];
  if (name == "brev") {
    return lanewise<u32>(in, [](u32 a) {
      u32 reversed = 0;
      for (int i = 0; i < 32; ++i) reversed |= (a >> i & 1) << (31 - i);
      return reversed;
    });
  }
  if (name == "prmt" && in.words.size() == 2) {
    return lanewise<u32, u32, u32>(in, [](u32 low, u32 high, u32 selectors) {
      u32 result = 0;
      for (int i = 0; i < 4; ++i) {
        const int8_t byte = (uint64_t{high} << 32 | low) >> 8 * (selectors >> 4 * i & 7);
        result |= u32(uint8_t(selectors >> 4 * i & 8 ? byte >> 7 : byte)) << 8 * i;
      }
      return result;
    });
  }
  if (name == "shf" && in.has("l") && in.has("wrap")) {
    return lanewise<u32, u32, u32>(
        in, [](u32 low, u32 high, u32 by) { return u32((uint64_t{high} << 32 | low) << by % 32 >> 32); });
  }
  if (name == "lop3") {
    return lanewise<u32, u32, u32, u32>(in, [](u32 a, u32 b, u32 c, u32 table) {
      u32 result = 0;
      for (int i = 0; i < 8; ++i) result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
      return result;
    });
  }
  return {};
}

Action float32(const Instruction& in) {
  const std::string_view name = in.words[0];
  if (name == "rcp" && in.has("ftz")) {
    const auto flushed = [](float a) { return std::fpclassify(a) == FP_SUBNORMAL ? a * 0 : a; };
    return lanewise<float>(in, [=](float a) { return flushed(1 / flushed(a)); });
  }
  if (in.has("ftz") || in.has("sat")) return {};
  if (in.has("NaN")) {
    const auto choose = name == "min" ? fminf : fmaxf;
    return lanewise<float, float>(in, [=](float a, float b) { return std::isunordered(a, b) ? NAN : choose(a, b); });
  }
  if (name == "setp") return comparison<float>(in);
  if (name == "add") return lanewise<float, float>(in, std::plus());
  if (name == "sub") return lanewise<float, float>(in, std::minus());
  if (name == "mul") return lanewise<float, float>(in, std::multiplies());
  if (name == "min") return lanewise<float, float>(in, fminf);
  if (name == "max") return lanewise<float, float>(in, fmaxf);
  if (name == "fma") return lanewise<float, float, float>(in, fmaf);
  if (name == "neg") return lanewise<float>(in, std::negate());
  if (name == "abs") return lanewise<float>(in, fabsf);
  if (name == "tanh") return lanewise<float>(in, tanhf);
  if (name == "sqrt") return lanewise<float>(in, sqrtf);
  if (name == "ex2") return lanewise<float>(in, exp2f);
  if (name == "div") return lanewise<float, float>(in, std::divides());
  if (name == "rcp") return lanewise<float>(in, [](float a) { return 1 / a; });
  return {};
}

// `Narrow` is a 16-bit float. A pair of them has the second in its high half.
template <class Narrow>
Action narrow(const Instruction& in) {
  const std::string_view name = in.words[0];
  auto bits = [](auto value) -> u32 { return std::bit_cast<uint16_t>(Narrow(value)); };
  auto in_pairs = [=, values = values_of<Narrow>()](auto function) {
    return [=](auto... pairs) {
      return bits(function(double(values[pairs & 0xffff])...)) | bits(function(double(values[pairs >> 16])...)) << 16;
    };
  };
  if (name == "cvt" && in.operands.size() == 2) return lanewise<float>(in, bits);
  if (name == "cvt")
    return lanewise<float, float>(in, [=](float high, float low) { return bits(high) << 16 | bits(low); });
  if (name == "sub") return lanewise<u32, u32>(in, in_pairs(std::minus()));
  if (name == "mul") return lanewise<u32, u32>(in, in_pairs(std::multiplies()));
  if (name == "max" && in.has("NaN") && in.has("xorsign")) {  // Of the magnitudes, among which NaN has the largest bits
    return lanewise<u32, u32>(in, [](u32 a, u32 b) {
      return std::max(a & 0x7fff, b & 0x7fff) | std::max(a & 0x7fff0000, b & 0x7fff0000) | ((a ^ b) & 0x80008000);
    });
  }
  if (name != "fma") return {};
  return lanewise<u32, u32, u32>(in, in_pairs([](double a, double b, double c) { return a * b + c; }));
}

Action conversion(const Instruction& in) {
  const std::string_view to = in.words.end()[-2], from = in.words.back();
  if (to == "e4m3x2" && from == "f32") {
    auto bits = [](float high, float low) { return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3); };
    return lanewise<float, float>(in, bits);
  }
  if (to == "e4m3x2" && from == "f16x2") {
    return lanewise<u32>(in, [values = values_of<__half>()](u32 pair) {
      return __nv_cvt_float2_to_fp8x2({values[pair & 0xffff], values[pair >> 16]}, __NV_SATFINITE, __NV_E4M3);
    });
  }
  if (to == "f16x2" && from == "e4m3x2") {
    return lanewise<uint16_t>(in, [](uint16_t pair) { return __nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3); });
  }
  if (from == "f32" && in.words.size() == 4 && in.has("rn")) {
    if (to.starts_with("f16")) return narrow<__half>(in);
    if (to.starts_with("bf16")) return narrow<__nv_bfloat16>(in);
  }
  if (to == "f32" && from == "f32" && in.words.size() == 4 && in.has("sat")) {
    return lanewise<float>(in, [](float a) { return fminf(fmaxf(a, 0), 1); });
  }
  if (to == "f32" && from == "s32" && in.has("rn")) return lanewise<int>(in, [](int a) { return float(a); });
  if (in.words.size() != 3) return {};
  if (to == "f32" && from == "f16") return lanewise<uint16_t>(in, [](uint16_t a) { return values_of<__half>()[a]; });
  if (to[0] == 'f' || from[0] == 'f') return {};
  return with_integer(to, [&]<class To>(To) {
    return with_integer(from, [&]<class From>(From) { return lanewise<From>(in, [](From a) { return To(a); }); });
  });
}

// Copies a register, or packs or unpacks a list of its parts.
Action move(const Instruction& in) {
  const int parts = in.operands.size() - 1;
  if (parts == 1) return lanewise<uint64_t>(in, std::identity());
  const int bits = (in.has("b64") ? 64 : in.has("b32") ? 32 : 16) / parts;
  return [=, slots = in.operands, unpacks = in.first_list > 0](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](int lane) {
      uint64_t whole = unpacks ? warp.get<uint64_t>(slots.back(), lane) : 0;
      for (int i = 0; i < parts; ++i) {
        if (unpacks) warp.set(slots[i], lane, whole >> i * bits);
        if (!unpacks) whole |= (warp.get<uint64_t>(slots[1 + i], lane) << (64 - bits) >> (64 - bits)) << i * bits;
      }
      if (!unpacks) warp.set(slots[0], lane, whole);
    });
  };
}

}  // namespace

Action decode_arithmetic(const Instruction& in) {
  const std::string_view name = in.words[0], type = in.words.back();
  if (name == "mov") return move(in);
  if (name == "cvt") return conversion(in);
  if (name == "selp") {
    return lanewise<uint64_t, uint64_t, u32>(in, [](uint64_t a, uint64_t b, u32 first) { return first & 1 ? a : b; });
  }
  if (type == "pred") return integer<u32>(in);  // Only the lowest bit counts.
  if (type == "f32") return float32(in);
  if (type == "u16x2" && name == "max") {
    return lanewise<u32, u32>(in,
                              [](u32 a, u32 b) { return std::max(a >> 16, b >> 16) << 16 | std::max<uint16_t>(a, b); });
  }
  if (type == "s16x2" && name == "max") {
    const auto larger = [](int16_t a, int16_t b) -> u32 { return uint16_t(std::max(a, b)); };
    return lanewise<u32, u32>(in, [=](u32 a, u32 b) { return larger(a >> 16, b >> 16) << 16 | larger(a, b); });
  }
  if (name == "vabsdiff4" && type == "u32") {
    return lanewise<u32, u32, u32>(in, [](u32 a, u32 b, u32) {
      u32 result = 0;
      for (int bit = 0; bit < 32; bit += 8) result |= std::abs(uint8_t(a >> bit) - uint8_t(b >> bit)) << bit;
      return result;
    });
  }
  if (type == "f16x2") return narrow<__half>(in);
  if (type == "bf16x2") return narrow<__nv_bfloat16>(in);
  if (type[0] == 'f' || in.has("sat") || in.has("cc")) return {};
  if (Action action = type == "b32" ? bits32(in) : nullptr) return action;
  return with_integer(type, [&]<class T>(T) { return integer<T>(in); });
}

}  // namespace simulator
