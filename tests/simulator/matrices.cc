// The tensor cores' instructions, and those that move their operands.

#include <cmath>

#include "decode.h"

namespace simulator {
namespace {

// Lane `8 * i + row` names a row of matrix `i`, and lane `4 * row + pair` has two of its elements.
Action move_matrices(const Instruction& in) {
  const bool stores = in.words[0] == "stmatrix";
  return [=, slots = in.operands, offset = in.offset, transposes = in.has("trans")](Warp& warp, Lanes) {
    const Warp::Register addresses = warp.registers[stores ? slots.front() : slots.back()];
    for (size_t i = 0; i + 1 < slots.size(); ++i) {
      uint16_t* rows[8];
      for (int row = 0; row < 8; ++row) {
        rows[row] =
            reinterpret_cast<uint16_t*>(warp.memory(Space::kShared, addresses[8 * i + row] + offset, 16, 0, stores));
      }
      for_each_lane(kAllLanes, [&](int lane) {
        auto at = [&](int column) -> uint16_t& { return transposes ? rows[column][lane / 4] : rows[lane / 4][column]; };
        uint16_t &low = at(lane % 4 * 2), &high = at(lane % 4 * 2 + 1);
        if (stores) low = warp.get<uint32_t>(slots[1 + i], lane), high = warp.get<uint32_t>(slots[1 + i], lane) >> 16;
        if (!stores) warp.set(slots[i], lane, uint32_t{high} << 16 | low);
      });
    }
  };
}

// A factor's type. One instruction takes 32 bytes of k.
struct Narrow {
  explicit Narrow(std::string_view name)
      : bytes(name[0] == 'e'   ? 1
              : name == "tf32" ? 4
                               : 2),
        depth(32 / bytes),
        values(name == "e4m3"   ? values_of<__nv_fp8_e4m3>()
               : name == "e5m2" ? values_of<__nv_fp8_e5m2>()
               : name == "bf16" ? values_of<__nv_bfloat16>()
                                : values_of<__half>()) {}

  float at(const void* data, int index) const {
    if (bytes == 4) return std::bit_cast<float>(static_cast<const uint32_t*>(data)[index] & 0xffffe000);
    return values[bytes == 1 ? static_cast<const uint8_t*>(data)[index] : static_cast<const uint16_t*>(data)[index]];
  }

  int bytes, depth;
  const float* values;
};

// A factor as [k][row of A, or column of B].
template <int kSide>
using Factor = float[32][kSide];

// `side` is 16 for A's four registers, or 8 for B's two.
template <int kSide>
void from_registers(const Warp& warp, const int* slots, int side, const Narrow& type, Factor<kSide>& to) {
  const int per_word = 4 / type.bytes, blocks = side / 8;
  for (int i = 0; i < 2 * blocks; ++i) {
    for_each_lane(kAllLanes, [&](int lane) {
      for (int j = 0; j < per_word; ++j) {
        const int k = i / blocks * type.depth / 2 + lane % 4 * per_word + j;
        to[k][i % blocks * 8 + lane / 4] = type.at(&warp.registers[slots[i]][lane], j);
      }
    });
  }
}

// These add the `depth` values of `term(k, column)` to each of eight sums.
void add_in_float32(float (&sums)[8], int depth, auto term) {
  float fresh[8] = {};
  for (int k = 0; k < depth; ++k) {
    for (int column = 0; column < 8; ++column) fresh[column] += term(k, column);
  }
  for (int column = 0; column < 8; ++column) sums[column] += fresh[column];
}

// In FP8, wgmma cuts every addend off at the 14th bit of the largest, and keeps 14 bits of their sum.
void add_in_14_bits(float (&sums)[8], int depth, auto term) {
  const auto bits = [](float value) { return std::bit_cast<int32_t>(value); };
  int32_t exponents[8], counts[8];
  float inverses[8];
  for (int column = 0; column < 8; ++column) exponents[column] = std::max(bits(sums[column]) & 0x7f800000, 14 << 23);
  for (int k = 0; k < depth; ++k) {
    for (int column = 0; column < 8; ++column)
      exponents[column] = std::max(exponents[column], bits(term(k, column)) & 0x7f800000);
  }
  for (int column = 0; column < 8; ++column) {  // Infinity and NaN spread as usual.
    for (int k = 0; k < depth && exponents[column] == 0x7f800000; ++k) sums[column] += term(k, column);
  }
  for (int column = 0; column < 8; ++column) {
    inverses[column] = std::bit_cast<float>(((254u + 13) << 23) - exponents[column]);
    counts[column] = int32_t(sums[column] * inverses[column]);
  }
  for (int k = 0; k < depth; ++k) {
    for (int column = 0; column < 8; ++column) counts[column] += uint32_t(int32_t(term(k, column) * inverses[column]));
  }
  for (int column = 0; column < 8; ++column) {
    if (std::isfinite(sums[column]))
      sums[column] = std::bit_cast<float>(bits(counts[column] / inverses[column]) & ~0x3ff);
  }
}

// `d = a.T @ b + c`, for 16 rows. `c` may be null.
template <int kSide>
void multiply(Warp& warp, const int* d, const Factor<16>& a, const Factor<kSide>& b, const int* c, int depth, int n,
              bool in_14_bits = false) {
  for (int first = 0; first < n; first += 8) {
    for (int row = 0; row < 16; ++row) {
      const auto slot = [&](int column) { return first / 2 + row / 8 * 2 + column % 2; };
      const auto lane = [&](int column) { return row % 8 * 4 + column / 2; };
      const auto term = [&](int k, int column) { return a[k][row] * b[k][first + column]; };
      float sums[8];
      for (int column = 0; column < 8; ++column) sums[column] = c ? warp.get<float>(c[slot(column)], lane(column)) : 0;
      in_14_bits ? add_in_14_bits(sums, depth, term) : add_in_float32(sums, depth, term);
      for (int column = 0; column < 8; ++column) warp.set(d[slot(column)], lane(column), sums[column]);
    }
  }
}

// The operands are four of D, four of A, two of B and four of C.
Action mma(const Instruction& in) {
  const Narrow type(in.words.end()[-2]);
  if (!in.has("m16n8k" + std::to_string(type.depth))) return {};
  return [=, slots = in.operands](Warp& warp, Lanes) {
    Factor<16> a;
    Factor<8> b;
    from_registers(warp, &slots[4], 16, type, a);
    from_registers(warp, &slots[8], 8, type, b);
    multiply(warp, &slots[0], a, b, &slots[10], type.depth, 8);
  };
}

// Reads `count` rows or columns from `first` on. They must stay as they are until the wgmma has been waited for.
template <int kSide>
void from_shared(Warp& warp, uint64_t descriptor, bool is_k_major, int first, int count, const Narrow& type,
                 Factor<kSide>& to) {
  expect(descriptor >> 62 == 1, "a swizzle other than that of 128 bytes");
  auto field = [&](int shift) -> uint32_t { return (descriptor >> shift & 0x3fff) * 16; };
  std::vector<std::pair<const char*, std::array<char, 16>>> chunks;
  chunks.reserve(2 * count);
  const int per_chunk = 16 / type.bytes;
  for (int i = 0; i < count; i += is_k_major ? 1 : per_chunk) {
    for (int k = 0; k < type.depth; k += is_k_major ? per_chunk : 1) {
      const int side = first + i, line = is_k_major ? side : k;
      const int along = is_k_major ? k * type.bytes : side / 64 * field(16) + side % 64 * 2;
      const uint32_t address = field(0) + line / 8 * field(32) + line % 8 * 128 + along;
      const char* chunk = warp.memory(Space::kShared, swizzled(address), 16, 0, false);
      for (int j = 0; j < per_chunk; ++j) (is_k_major ? to[k + j][i] : to[k][i + j]) = type.at(chunk, j);
      std::memcpy(&chunks.emplace_back(chunk, std::array<char, 16>{}).second, chunk, 16);
    }
  }
  warp.products.add([chunks = std::move(chunks)] {
    for (const auto& [chunk, was] : chunks) expect(!std::memcmp(chunk, &was, 16), "an operand overwritten under wgmma");
  });
}

// The operands are D, four of A or its descriptor, B's descriptor, whether to add, two signs, and in 16 bits whether
// each factor in shared memory is transposed. Each warp does its own 16 rows.
Action wgmma(const Instruction& in) {
  const Narrow a_type(in.words.end()[-2]), b_type(in.words.back());
  const bool a_in_registers = in.text.find('{') != in.text.rfind('{');
  return [=, slots = in.operands, sums = in.first_list](Warp& warp, Lanes) {
    const int* rest = &slots[sums + (a_in_registers ? 4 : 1)];
    auto is_k_major = [&](int from_end) { return a_type.bytes != 2 || !warp.get<int>(slots.end()[from_end], 0); };
    expect(warp.get<int>(rest[2], 0) == 1 && warp.get<int>(rest[3], 0) == 1, "a negated factor");
    Factor<16> a;
    Factor<256> b;
    if (a_in_registers) {
      from_registers(warp, &slots[sums], 16, a_type, a);
    } else {
      from_shared(warp, warp.get<uint64_t>(slots[sums], 0), is_k_major(-2), warp.first_thread % 128 / 2, 16, a_type, a);
    }
    from_shared(warp, warp.get<uint64_t>(rest[0], 0), is_k_major(-1), 0, 2 * sums, b_type, b);
    multiply(warp, &slots[0], a, b, warp.get<int>(rest[1], 0) & 1 ? &slots[0] : nullptr, a_type.depth, 2 * sums,
             a_type.bytes == 1);
  };
}

Action action_of(const Instruction& in) {
  const std::string_view name = in.words[0];
  if (name == "ldmatrix" || name == "stmatrix") return move_matrices(in);
  if (name == "mma") return mma(in);
  if (name != "wgmma") return {};
  if (in.has("mma_async")) return wgmma(in);
  return [slots = in.operands, commits = in.has("commit_group")](Warp& warp, Lanes) {
    if (commits) warp.products.commit();
    if (!slots.empty()) warp.products.wait(warp.get<int>(slots[0], 0));
  };
}

}  // namespace

Action decode_matrices(Instruction& instruction) {
  const Action action = action_of(instruction);
  if (action) instruction.flow = Instruction::kWholeWarp;
  return action;
}

}  // namespace simulator
