"""The launches of vLLM's `fused_experts`, with its tuned H200 tiles where it has them: it has none for an H100.

Its activation and quantizer are in another library, which needs the engine's PyTorch. One kernel here does both, which
saves vLLM a launch in FP8.
"""

import json

import torch
import triton
import triton.language as tl

from benchmarks.case import Holding, Layout
from benchmarks.contenders import torch_fp8, vllm_parts
from benchmarks.contenders.torch_experts import spread

BLOCKS = 8  # of 128 columns, to a thread block


@triton.jit
def _factor_kernel(source, values, scales, WIDTH: tl.constexpr, SWIGLU: tl.constexpr, BLOCKS: tl.constexpr):
    row = tl.program_id(0)
    blocks = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    columns = 128 * blocks[:, None] + tl.arange(0, 128)[None, :]
    present = columns < WIDTH
    start = source + row * WIDTH * (2 if SWIGLU else 1)
    a = tl.load(start + columns, mask=present, other=0.0).to(tl.float32)
    if SWIGLU:
        a = a * tl.sigmoid(a) * tl.load(start + WIDTH + columns, mask=present, other=0.0).to(tl.float32)
    if scales is not None:
        largest = tl.maximum(tl.max(tl.abs(a), axis=1), 1e-10)
        tl.store(scales + row * (WIDTH // 128) + blocks, largest / 448, mask=128 * blocks < WIDTH)
        a = a * (448 / largest)[:, None]
    tl.store(values + row * WIDTH + columns, a.to(values.dtype.element_ty), mask=present)


def left_operand(source, swiglu, fp8):
    """A product's left operand, and its scales."""
    if not (swiglu or fp8):
        return source, None
    rows, width = len(source), source.shape[1] // (2 if swiglu else 1)
    values = source.new_empty(rows, width, dtype=torch.float8_e4m3fn if fp8 else source.dtype)
    scales = source.new_empty(rows, width // 128, dtype=torch.float32) if fp8 else None
    _factor_kernel[rows, triton.cdiv(width, 128 * BLOCKS)](source, values, scales, width, swiglu, BLOCKS)
    return values, scales


def convert(experts, **samples):
    """Each weight as `[experts, n, k]`, with its scales or None; and the values that the samples stand for."""
    held, values = {}, dict(samples)
    for name, w in samples.items():
        if experts.format == "fp8":
            codes, scales = torch_fp8.weight(w.mT)
            held[name] = spread(experts, codes), spread(experts, scales)
            values[name] = (codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)).mT.to(w.dtype)
        else:
            held[name] = spread(experts, w.mT.contiguous()), None
    return held, values


def _with_tiles(experts, gates, **rest):
    (tokens, top_k), (w, scales) = gates.shape, experts["w_out"]
    count, hidden, intermediate = w.shape
    dtype, block = (None, None) if scales is None else ("fp8_w8a8", [128, 128])
    suffix = ",dtype=fp8_w8a8,block_shape=[128,128]" if dtype else ""
    table = vllm_parts.FOLDER / f"configs/E={count},N={intermediate},device_name=NVIDIA_H200{suffix}.json"
    if table.exists():
        tuned = {int(size): tiles for size, tiles in json.loads(table.read_text()).items() if size.isdigit()}
        tiles = tuned[min(tuned, key=lambda size: abs(size - tokens))]
    else:
        tiles = vllm_parts.fused_moe.get_default_config(tokens, count, intermediate, hidden, top_k, dtype, block)
    return {"experts": experts, "gates": gates, "tiles": tiles, "block": block, **rest}


@Holding(convert)
@Layout(before=_with_tiles)
def serve(x, expert_ids, gates, experts, tiles, block):
    (tokens, top_k), fp8, count = gates.shape, block is not None, len(experts["w_in"][0])
    assignment = vllm_parts.fused_moe._prepare_expert_assignment(expert_ids, tiles, tokens, top_k, count, None)

    def product(source, weight, down):
        (a, a_scales), (w, w_scales) = left_operand(source, down, fp8), weight
        out = x.new_empty(tokens, top_k, w.shape[1])
        vllm_parts.fused_moe.invoke_fused_moe_triton_kernel(
            *(a, w, out, a_scales, w_scales, gates, *assignment),
            mul_routed_weight=down,
            top_k=1 if down else top_k,
            config=tiles,
            compute_type=tl.bfloat16,
            use_fp8_w8a8=fp8,
            use_int8_w8a8=False,
            use_int8_w8a16=False,
            use_int4_w4a16=False,
            per_channel_quant=False,
            block_shape=block,
        )
        return out

    projection, y = product(x, experts["w_in"], down=False), torch.empty_like(x)
    torch.ops._moe_C.moe_sum(product(projection.flatten(0, 1), experts["w_out"], down=True), y, None, None)
    return y
