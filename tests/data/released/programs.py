"""Names the programs that `make.py` exports.

A name is a compute capability, an operation, its sizes and its options. Most options are arguments. The others:

    large                  forces the card's large kernels; `dynamic`, `halved` and `tile=` then force their plan
    mma=, wgmma=           force a variant of the streamer; `split=` and `stream` then partition k
    equal                  `matmul`, under `vmap` if there are several groups
    grad                   the gradients too
    int4, fp8, plain       the weight's format, as are `mxfp4` and `nvfp4`; `train` is `quantize="fp8"`
    channel, apart         FP8 with a scale for each channel; NVFP4 with a global scale for each
    x1, x128, token        make x an `Fp8Array`
    clamped                a `SwiGLU` with all its parameters
    release=               which release stored it, if not the first; `make.py` adds this
"""

import itertools

from jax_cutlass._cuda.plans import variants

ALL = "gather row_scale bias alpha c beta offset"
SMALL, ODD, DEEP, EXPERTS = "m=21 k=40 n=24 g=3", "m=21 k=19 n=13 g=3", "m=21 k=160 n=24 g=2", "t=9 e=2 top=2"
LAYER, ODD_LAYER, WHOLE_LAYER = f"{EXPERTS} h=40 i=16", f"{EXPERTS} h=19 i=13", f"{EXPERTS} h=40 i=64"
ONE_TOKEN = "t=1 e=5 top=4 h=40 i=16"

_FORMATS = {
    "w16a16": ["", "fp16"],
    "w8a16": ["fp8", "fp8 channel fp16"],
    "w8a8": ["fp8 x1", "fp8 channel token", "fp8 x128 fp16"],
    "w4a16": ["int4 group=64 zeros scales32", "nvfp4 apart", "mxfp4", "int4 fp16 scales16", "nvfp4", "int4 group=0"],
    "w4a8": ["int4 group=64 zeros scales32 train", "nvfp4 apart train"],
    "widened w4a8": ["int4 group=32 train"],
}
_OPTIONS = [f"{ALL} unique", "equal bias", "gather bias32 c32 out32", f"{ALL} atomic", "row_scale scatter offset1"]


def _streamer_variants():
    """Each row, with stream-K if it has that. The formats and the options take turns."""
    for table, rows in (("mma", variants.STREAMER), ("wgmma", variants.WGMMA)):
        formats = {recipe: itertools.cycle(own) for recipe, own in _FORMATS.items()}
        for i, (variant, options) in enumerate(zip(rows, itertools.cycle(_OPTIONS), strict=False)):
            short = 5 if getattr(variant, "vector", 8) == 1 else 0
            steps = 7 if table == "wgmma" and variant.has_stream_k else 2
            groups = 1 if "equal" in options else 2
            sizes = f"m={variant.tokens + 6} k={steps * variant.depth + 32 - short} n={40 - short} g={groups}"
            card = ("9.0", "8.0", "8.9")[i % 3] if table == "mma" and variant.has_stream_k else "9.0"
            tile = f"{table}={variant.tokens}x{variant.channels}x{variant.depth}"
            partition = "stream" if variant.has_stream_k else f"split={1 + i % 3}"
            order = "transposed " * (variant.recipe == "w16a16" and variant.transpose_w)
            yield f"{card} product {sizes} {next(formats[variant.recipe])} {order}{options} {tile} {partition}"


def _tiled_variants():
    for i, variant in enumerate(variants.TILED):
        tile = f"tile={variant.tokens}x{variant.channels}x{variant.vector}"
        options = "int4 group=32 zeros" if variant.is_quantized else f"{tile} {_OPTIONS[i % len(_OPTIONS)]}"
        sizes = SMALL if variant.vector == 8 else ODD
        yield f"{('8.0', '8.9')[i % 2]} product {sizes} large {options} {'fp16' * (i % 2)} grad"


def _products():
    yield f"9.0 product {SMALL} large {ALL} unique grad"
    yield f"9.0 product {SMALL} large dynamic {ALL} atomic transposed fp16 grad"
    yield f"9.0 product {DEEP} large halved bias32 c32 beta out32 grad"
    yield f"9.0 product {ODD} large gather c grad"
    yield "9.0 product m=520 k=192 n=8 g=1 large bias grad"  # A lead, and column sums in parts
    yield "9.0 product m=1030 k=8 n=8 g=2 scatter c beta"  # Long ordered sums
    yield "9.0 product m=40 k=3 n=5 g=1025 unique"  # Tiny groups
    yield "9.0 product m=5 k=264 n=24 g=1 equal mma=16x128x64 split=8"
    yield "9.0 product m=5 k=384 n=24 g=2 fp8 channel wgmma=16x64x128 split=3"
    yield "9.0 product m=0 k=16 n=8 g=2 bias c beta unique grad"
    yield "8.0 product m=5 k=0 n=8 g=2 bias mxfp4"
    yield "9.0 product m=5 k=16 n=8 g=0 bias c scatter grad"


def _formats():
    for card in ("9.0", "8.9"):
        yield f"{card} product {DEEP} large mxfp4 {ALL} unique grad"
        yield f"{card} product m=21 k=75 n=13 g=2 large nvfp4 apart bias grad"
        yield f"{card} product {DEEP} large fp8 channel token gather bias"
        yield f"{card} product {DEEP} large fp8 x128 c32 out32"
    yield f"9.0 product {DEEP} large halved int4 group=64 g_idx scales32"
    yield f"9.0 product {DEEP} large fp8 channel fp16 c atomic"
    yield f"9.0 product {DEEP} large nvfp4 fp16"
    yield f"9.0 product {DEEP} large int4 train gather"
    yield f"9.0 product {DEEP} mxfp4 fp16 grad"
    yield f"8.0 product {DEEP} large fp8 channel"
    yield f"9.0 product {SMALL} large train row_scale grad"
    yield f"9.0 product {SMALL} plain x5 c beta"
    yield f"9.0 product {SMALL} plain w5 transposed fp16"


def _layers():
    """Those that force nothing and have no gradient are chains, which overlap on Hopper."""
    yield f"9.0 moe {LAYER} clamped pair bias"
    yield f"9.0 moe {LAYER} geglu pair bias32 int4 group=32 zeros"
    yield f"9.0 moe {LAYER} swiglu pair fp8"
    yield f"9.0 moe {WHOLE_LAYER} relu2 fp8 channel"
    yield f"9.0 moe {LAYER} swiglu pair nvfp4 apart wgmma=16x64x128 stream"
    yield f"8.0 moe {LAYER} silu bias mxfp4"
    for format in ("", "fp8", "fp8 wgmma=16x64x128 split=1", "mxfp4"):
        yield f"9.0 moe {ONE_TOKEN} swiglu pair bias {format}"
    yield f"8.9 moe {ONE_TOKEN} gelu fp16"
    for card in ("9.0", "8.0"):
        yield f"{card} moe {LAYER} large clamped pair bias fp16 grad"
        yield f"{card} moe {LAYER} large geglu pair transposed grad"
        yield f"{card} moe {LAYER} large swiglu pair nvfp4 grad"
    yield f"9.0 moe {ODD_LAYER} large dynamic relu bias32 fp16 grad"
    yield f"9.0 moe {LAYER} large swiglu pair fp8 channel"
    yield f"8.9 moe {LAYER} large swiglu pair train grad"
    yield "9.0 moe t=384 e=1 top=1 h=40 i=128 large swiglu pair train grad"
    yield "9.0 moe t=0 e=2 top=2 h=16 i=8 swiglu pair grad"


def _others():
    yield from ("9.0 multi grad", "8.0 multi out32 fp16")
    yield "9.0 quantize g=2 m=136 k=144 block=128 axis=-2"
    yield "8.9 quantize g=2 m=5 k=139 block=1 axis=-1 fp16"
    yield "9.0 quantize g=2 m=5 k=139 block=1 axis=-1 channel"
    yield "8.0 quantize g=1 m=136 k=24 block=1 axis=-2 channel fp32"
    yield from ("9.0 route t=9 top=2 e=5", "8.0 route t=400 top=3 e=70")
    yield "9.0 choose_experts t=5 e=70 top=3 groups=1 top_groups=1 scale=1 fp32"
    yield "8.0 choose_experts t=5 e=64 top=4 groups=8 top_groups=3 scale=3 sigmoid bias"
    yield "8.9 choose_experts t=1 e=9 top=2 groups=1 top_groups=1 scale=1 unnormalized fp16"


_KINDS = [_streamer_variants, _tiled_variants, _products, _formats, _layers, _others]
NAMES = [" ".join(name.split()) for kind in _KINDS for name in kind()]
