"""Names the programs that `make.py` adds: those with something that no earlier release stored.

A name is a compute capability, an operation, its sizes and its options. Most options are arguments. The others, in
this archive or an earlier one:

    large                  forces the card's large kernels; `dynamic`, `halved`, `tile=` and `left` force their plan
    mma=, wgmma=           force a variant of the streamer; `split=` and `stream` then partition k
    equal                  `matmul`, under `vmap` if there are several groups
    grad                   the gradients too
    int4, fp8, plain       the weight's format, as are `mxfp4` and `nvfp4`; `train` is `quantize="fp8"`
    compressed             a `CompressedArray`, which is a constant of the program unless it is `given`
    channel, apart         FP8 with a scale for each channel; NVFP4 with a global scale for each
    x1, x128, token        make x an `Fp8Array`
    rank=, adapters=       make each weight a `LowRank`, and pass `adapter_ids`
    shared=                a shared expert of this width
    clamped                a `SwiGLU` with all its parameters
    release=               which release stored it; `make.py` adds this
"""

import itertools

from jax_cutlass._cuda.plans import variants

SMALL, LAYER = "m=21 k=40 n=24 g=3", "e=2 top=2 h=40 i=16 swiglu"
DEEP = "k=312 n=32 g=2"  # Compressed constants of one shape are the same, so the archive holds them once.
ROUTER = "groups=1 top_groups=1 scale=1"

_FORMATS = {
    "tf32": ["fp32"],
    "w12a16": ["compressed"],
    "w4a8": ["int4 group=64 zeros train", "nvfp4 train"],
    "widened w4a8": ["int4 group=32 train"],
}
_OPTIONS = ["gather row_scale bias alpha c beta offset unique", "", "gather bias32 c32", "row_scale atomic"]


def _of_variants(rows):
    """The formats, the options and the partitions take turns."""
    formats = {recipe: itertools.cycle(own) for recipe, own in _FORMATS.items()}
    for i, (variant, options) in enumerate(zip(rows, itertools.cycle(_OPTIONS), strict=False)):
        if isinstance(variant, variants.TiledVariant):
            tile = f"large tile={variant.tokens}x{variant.channels}x{variant.vector}"
            own = f"m=21 {DEEP} compressed" if variant.is_compressed else f"{SMALL} fp32 grad"
            yield f"{('8.0', '8.9')[i % 2]} product {own} {options} {tile}"
            continue
        table = "wgmma" if isinstance(variant, variants.WgmmaVariant) else "mma"
        tile = f"{table}={variant.tokens}x{variant.channels}x{variant.depth}"
        partition = "stream" if variant.has_stream_k and i % 3 else "split=2"
        order = "transposed" * (variant.recipe == "tf32" and variant.transpose_w)
        format = next(formats[variant.recipe])
        yield f"9.0 product m={variant.tokens + 6} {DEEP} {format} {order} {options} {tile} {partition}"


def _products():
    yield f"9.0 product {SMALL} large fp32 gather bias grad"
    yield f"9.0 product m=21 {DEEP} large compressed bias"
    yield "9.0 product m=5 k=64 n=32 g=2 compressed given"
    yield f"9.0 product m=21 {DEEP} large int4 train gather"
    yield f"8.9 product m=21 {DEEP} large nvfp4 train"
    yield f"9.0 product m=21 {DEEP} mxfp4 fp16"
    yield f"9.0 product m=5 {DEEP} int4 invariant"
    yield f"9.0 product {SMALL} gather row_scale scatter c beta"  # The shallow family
    yield "8.0 product m=21 k=72 n=24 g=3 scatter"  # A sort of its own
    yield "9.0 product m=12 k=256 n=264 g=1 large left equal fp8 x1 bias"
    yield from (f"{card} accumulate m=21 k=40 n=24 g=3 large" for card in ("9.0", "8.0"))


def _layers():
    yield f"9.0 moe t=9 {LAYER} pair rank=8 adapters=2"
    yield f"9.0 moe t=9 {LAYER} large rank=8 grad"
    yield "9.0 moe t=9 e=2 top=2 h=128 i=128 swiglu pair int4 train"
    yield "9.0 moe t=9 e=2 top=2 h=128 i=128 swiglu pair large mxfp4 train"
    yield f"9.0 moe t=9 {LAYER} pair large fp32 grad"


def _blocks():
    yield f"9.0 block t=3 e=4 top=2 h=40 i=16 swiglu pair {ROUTER} norm logit_bias residual shared=24 shared_gate"
    yield f"9.0 block t=1 e=4 top=2 h=40 i=16 swiglu pair {ROUTER} residual shared=16 shared_gate"
    grouped = "groups=2 top_groups=1 scale=2 sigmoid bias"
    yield f"9.0 block t=9 e=4 top=2 h=128 i=128 swiglu pair {grouped} norm fp8 shared=128 wgmma=16x64x128"
    yield f"9.0 block t=2 e=4 top=2 h=128 i=128 swiglu pair {ROUTER} int4 zeros shared=128"
    yield "8.0 block t=2 e=8 top=2 h=40 i=16 gelu groups=4 top_groups=2 scale=1 sqrtsoftplus max norm fp16"


def _others():
    yield "9.0 choose_experts t=5 e=64 top=4 groups=8 top_groups=2 scale=3 sqrtsoftplus max bias fp32"
    yield f"8.0 choose_experts t=5 e=9 top=3 {ROUTER} given"
    yield "9.0 convert k=200 n=24 g=1 int4 group=0 zeros"
    yield "8.0 convert k=72 n=24 g=2 nvfp4 fp32"
    yield "9.0 convert k=72 n=24 g=1 int4 group=32 zeros requantize transposed"
    yield "8.0 convert k=64 n=24 g=1 int4 group=32 requantize g_idx"
    yield "9.0 convert k=72 n=24 g=1 nvfp4 requantize fp16"
    yield "8.9 convert k=136 n=24 g=1 fp8 channel"


def names(new_variants):
    every = itertools.chain(_of_variants(new_variants), _products(), _layers(), _blocks(), _others())
    return [" ".join(name.split()) for name in every]
