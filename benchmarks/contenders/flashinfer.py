"""FlashInfer's Colonels layer, which runs both GEMMs and the combine in one kernel.

Its package needs many others, so nvcc builds the kernels straight from its templates. The sort is vLLM's, and FP8's
quantizer is the one that vLLM is timed with. TACTICS is a sample of the hundreds that FlashInfer's own tuner tries.
"""

import fcntl
import functools
import importlib.util
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jinja2
import torch
import tvm_ffi

from benchmarks.case import Holding, Tuning
from benchmarks.contenders import vllm_parts, vllm_triton

PACKAGE = Path(importlib.util.find_spec("flashinfer").origin).parent
DATA, BUILT, FFI = PACKAGE / "data", PACKAGE / "built_for_benchmarks", Path(tvm_ffi.__file__).parent
NVCC = [
    *("nvcc", "-O3", "-std=c++20", "-DNDEBUG", "-use_fast_math", "--expt-relaxed-constexpr", "-w"),
    *("-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"),
    *(f"-I{DATA}/csrc", f"-I{DATA}/include", f"-I{FFI}/include", f"-L{FFI}/lib"),
]
GEMV, MAX_GEMV_TOKENS = "bf16_gemv", 8


class Tactic(NamedTuple):
    """A template, and its parameters under the names that it gives them."""

    template: str
    BM: int
    BN: int
    WN: int
    STAGES: int
    RED_STORE: bool = False
    Z_SPLIT: int = 1

    def __str__(self):
        return "-".join(map(str, self))

    def suits(self, tokens, mean_group):
        if self.template == GEMV:
            return tokens <= MAX_GEMV_TOKENS
        return min(mean_group / 3, 64) <= self.BM <= max(16, 4 * mean_group)


def _tactics(prefix):
    plain = (
        (8, 32, 8, 5),
        (8, 64, 8, 3),
        (16, 64, 4, 3),
        (32, 32, 8, 4),
        (48, 32, 8, 4),
        (64, 64, 8, 2),
        (128, 32, 8, 3),
    )
    persistent = (16, 32, 8, 5), (48, 32, 8, 4), (64, 64, 8, 2), (80, 32, 8, 4), (128, 32, 8, 3)
    return [Tactic(prefix, *tile) for tile in plain] + [Tactic(f"{prefix}_persistent", *tile) for tile in persistent]


TACTICS = {"bf16": _tactics("bf16"), "fp8": _tactics("w8a8")}
TACTICS["bf16"] += [Tactic(GEMV, 1, 16 * n, n, 1, Z_SPLIT=z) for n, z in ((1, 1), (2, 1), (4, 2), (8, 4))]
TACTICS["fp8"] += [Tactic("w8a8_persistent", m, 32, 8, stages, RED_STORE=True) for m, stages in ((16, 5), (128, 3))]


def _build(tactic):
    BUILT.mkdir(exist_ok=True)
    source, draft, library = (BUILT / f"{tactic}.{suffix}" for suffix in ("cu", "part", "so"))
    with open(BUILT / f"{tactic}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each model's worker asks for the same kernels.
        if not library.exists():
            templates = jinja2.Environment(loader=jinja2.FileSystemLoader(DATA / "csrc/colonels"))
            config, fp8 = tactic._asdict() | {"ACTIVATION": "SWIGLU"}, tactic in TACTICS["fp8"]
            template = templates.get_template(f"{tactic.template}.jinja")
            source.write_text(template.render(variant=tactic.template, arch=90, config=config, fp8=fp8, ratio=2))
            subprocess.run([*NVCC, source, "-ltvm_ffi", "-o", draft], check=True)
            draft.replace(library)
    return library


@functools.cache
def _libraries(format):
    """Builds all of a format's kernels side by side."""
    with ThreadPoolExecutor(len(TACTICS[format])) as compilers:
        return {tactic: compilers.submit(_build, tactic) for tactic in TACTICS[format]}


@functools.cache
def _kernel(format, tactic):
    return tvm_ffi.load_module(_libraries(format)[tactic].result())


def _interleaved(w, run):
    """Of `[experts, n, k]`, whose gate rows come first: runs of gate rows and of up rows, in turn."""
    return w.unflatten(1, (2, -1, run)).transpose(1, 2).flatten(1, 3).contiguous()


def _convert(experts, **samples):
    held, values = vllm_triton.convert(experts, **samples)
    w, scales = held["w_in"]
    return held | {"w_in": (_interleaved(w, 8), None if scales is None else _interleaved(scales, 1))}, values


def _candidates(case):
    ids, experts = case.operands["expert_ids"], case.experts
    return [{"tactic": each} for each in TACTICS[experts.format] if each.suits(len(ids), ids.size / experts.count)]


@Holding(_convert)
@Tuning(_candidates)
def serve(x, expert_ids, gates, experts, tactic):
    (w_in, in_scales), (w_out, out_scales) = experts["w_in"], experts["w_out"]
    fp8 = in_scales is not None
    if tactic.template == GEMV:  # It needs no sort, and reads only the first of the three.
        routing = expert_ids, expert_ids, expert_ids[0, :1]
    else:
        routing = vllm_parts.align(expert_ids, tactic.BM, len(w_in), pad_sorted_ids=True)
    (rows, row_scales), y = vllm_triton.left_operand(x, swiglu=False, fp8=fp8), torch.zeros_like(x)
    launched = _kernel("fp8" if fp8 else "bf16", tactic).run(
        *(rows, w_in, w_out, *routing, gates, y, row_scales, in_scales, out_scales),
        *(None, None),  # There is no scratch memory, and there are no completion flags.
        *(gates.shape[1], tactic.STAGES, 1.0),  # The last scales the result.
        *(0.5, False, torch.cuda.current_stream().cuda_stream, 0),  # Hopper's SwiGLU uses only the stream of these.
    )
    if not launched:
        raise ValueError("the tactic does not fit this shape")
    return y
