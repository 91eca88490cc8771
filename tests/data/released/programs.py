"""Names the programs that `make_exports.py` exports.

A name is a compute capability, an operation, its sizes and its options. Most options are arguments. The others:

    large                  forces the card's large kernels; `dynamic`, `halved` and `tile=` then force their plan
    mma=, wgmma=           force a variant of the streamer; `split=` and `stream=` then partition k
    equal                  `matmul`, under `vmap` if there are several groups
    grad                   the gradients too
    int4, fp8, plain       the weight's format; `train` is `quantize="fp8"`; `x1` and `x128` make x an `Fp8Array`
"""

from jax_cutlass._cuda import streamer_variants, tiled_plan

ALL = "gather row_scale bias alpha c beta offset"
SMALL, ODD, DEEP, EXPERTS = "m=21 k=40 n=24 g=3", "m=21 k=19 n=13 g=3", "m=21 k=160 n=24 g=2", "t=9 e=2 top=2"
LAYER, ODD_LAYER, WHOLE_LAYER = f"{EXPERTS} h=40 i=16", f"{EXPERTS} h=19 i=13", f"{EXPERTS} h=40 i=64"

_FORMATS = {"kn": "", "nk": "transposed", "fp8": "fp8", "fp8 both": "fp8 x1", "int4": "int4 group=64"}


def _streamer_variants():
    for table, variants in (("mma", streamer_variants.VARIANTS), ("wgmma", streamer_variants.WGMMA_VARIANTS)):
        for i, variant in enumerate(variants):
            short = 5 if getattr(variant, "vector", 8) == 1 else 0
            sizes = f"m={variant.tokens + 5} k={variant.depth + 32 - short} n={40 - short} g=2"
            card = "9.0" if table == "wgmma" or i % 3 == 0 else "8.0" if i % 3 == 1 else "8.9"
            tile = f"{table}={variant.tokens}x{variant.channels}x{variant.depth}"
            yield f"{card} product {sizes} {_FORMATS[variant.format]} {tile} {'fp16' * (i % 2)}"


def _tiled_variants():
    for i, variant in enumerate(tiled_plan.VARIANTS):
        tile = f"tile={variant.tokens}x{variant.channels}x{variant.vector}"
        yield f"{('8.0', '8.9')[i % 2]} product {SMALL if variant.vector == 8 else ODD} large {tile} grad"


def _product_options():
    for card, family in (("9.0", ""), ("9.0", "large"), ("8.0", "large")):
        yield f"{card} product {SMALL} {family} {ALL} unique grad"
        yield f"{card} product {SMALL} {family} {ALL} scatter transposed fp16"
        yield f"{card} product {ODD} {family} {ALL} atomic transposed fp16 grad"
        yield f"{card} product {SMALL} {family} bias32 c32 beta out32 offset1"
        yield f"{card} product {ODD} {family} c32 scatter"
        yield f"{card} product {SMALL} {family} c out32 scatter"
        yield f"{card} product {SMALL} {family} atomic"
        yield f"{card} product {SMALL} {family} equal bias"
    yield f"9.0 product {SMALL} large dynamic gather scatter out32 grad"
    yield "8.9 product m=3 k=40 n=24 g=1 equal alpha c beta"
    yield f"9.0 product {ODD} gather grad"
    yield "9.0 product m=40 k=19 n=13 g=1 grad"
    for card in ("9.0", "8.0"):  # Tiny groups
        yield f"{card} product m=40 k=8 n=16 g=1025 gather atomic"
    yield "9.0 product m=40 k=8 n=16 g=1025 row_scale bias32 c beta offset atomic transposed fp16"
    yield "9.0 product m=40 k=3 n=5 g=1025 unique"


def _partitions():
    yield f"9.0 product m=21 k=264 n=24 g=2 mma=16x128x64 split=3 {ALL} unique"
    yield "9.0 product m=5 k=264 n=24 g=1 equal transposed mma=16x128x64 split=8"
    yield f"8.0 product m=21 k=264 n=24 g=2 mma=16x128x64 stream=3 {ALL} atomic"
    yield "9.0 product m=5 k=131 n=13 g=1 equal transposed mma=32x64x64 stream=4 fp16 c32 out32"
    yield "9.0 product m=5 k=384 n=24 g=1 equal fp8 mma=16x64x128 split=2"
    yield "8.9 product m=5 k=384 n=24 g=2 fp8 x1 mma=16x64x128 stream=3"
    yield "8.0 product m=5 k=640 n=24 g=2 int4 zeros mma=16x64x256 stream=3"
    yield "9.0 product m=5 k=384 n=24 g=2 fp8 x128 wgmma=16x64x128 split=7 gather bias"
    yield "9.0 product m=5 k=384 n=24 g=2 int4 zeros wgmma=16x64x128 split=3"
    yield "9.0 product m=5 k=384 n=24 g=1 equal int4 wgmma=16x64x128 stream=2 bias c beta"
    yield "9.0 product m=5 k=640 n=24 g=1 int4 wgmma=16x128x256 stream=2 atomic"
    yield "9.0 product m=21 k=256 n=24 g=1 int4 large halved bias c beta"
    yield "9.0 product m=21 k=256 n=24 g=1 fp8 large halved gather row_scale"
    yield "9.0 moe t=9 e=2 top=2 h=264 i=16 swiglu pair bias mma=16x128x64 split=2"
    yield "8.0 moe t=9 e=2 top=2 h=264 i=16 geglu mma=16x128x64 stream=3 grad"


def _formats():
    for card, family in (("9.0", ""), ("9.0", "large"), ("8.0", ""), ("8.9", "large")):
        yield f"{card} product {DEEP} {family} int4 group=32 zeros scales32 {ALL} unique"
        yield f"{card} product m=21 k=75 n=13 g=2 {family} int4 group=0 fp16 scales16 atomic"
        yield f"{card} product {DEEP} {family} int4 group=64 g_idx fp16 out32 transposed"
        yield f"{card} product m=21 k=139 n=13 g=2 {family} fp8 fp16 {ALL} scatter"
        yield f"{card} product {DEEP} {family} fp8 x128 gather bias32 out32"
        yield f"{card} product {DEEP} {family} fp8 x1 fp16 bias"
    yield f"8.0 product {DEEP} large fp8 x1 c beta"
    yield f"9.0 product {DEEP} large fp8 dynamic gather row_scale alpha offset"
    yield f"9.0 product {DEEP} large int4 dynamic g_idx gather"
    yield f"9.0 product {SMALL} fp8 fp32"
    yield f"9.0 product {SMALL} int4 grad"
    yield f"9.0 product {SMALL} large fp8 grad"
    for card in ("9.0", "8.9"):
        yield f"{card} product {SMALL} large train row_scale grad"
    yield f"8.0 product {SMALL} train transposed"
    yield f"9.0 product {SMALL} plain alpha"
    yield f"9.0 product {ODD} plain x5 fp16 gather unique"
    yield f"9.0 product {SMALL} plain w5 transposed c32 out32"
    yield f"9.0 product {SMALL} plain x5 w5 atomic"
    yield f"8.0 product {SMALL} plain w5 c beta"


def _layers():
    for card, family in (("9.0", ""), ("9.0", "large"), ("8.0", "large")):
        yield f"{card} moe {LAYER} {family} swiglu pair bias grad"
        yield f"{card} moe {ODD_LAYER} {family} geglu bias32 fp16 grad"
        yield f"{card} moe {LAYER} {family} gelu bias"
        yield f"{card} moe {LAYER} {family} relu fp16 grad"
        yield f"{card} moe {LAYER} {family} silu"
    yield f"9.0 moe {LAYER} large dynamic gelu grad"
    yield f"9.0 moe {ODD_LAYER} swiglu pair bias32"
    yield f"8.9 moe {LAYER} large tile=128x256x8 silu grad"
    for card, family in (("9.0", ""), ("9.0", "large"), ("8.0", ""), ("8.9", "large")):
        yield f"{card} moe {LAYER} {family} swiglu pair bias int4 group=32 zeros"
        yield f"{card} moe {LAYER} {family} geglu int4 fp16 scales32"
        yield f"{card} moe {LAYER} {family} geglu pair bias32 fp8 fp16"
        yield f"{card} moe {WHOLE_LAYER} {family} swiglu fp8 grad"
    yield f"9.0 moe {LAYER} large relu int4 grad"
    yield f"9.0 moe {LAYER} swiglu int4 group=32 g_idx"
    yield f"8.0 moe {LAYER} large silu fp8 grad"
    yield f"9.0 moe {ODD_LAYER} large gelu bias train grad"
    for card in ("9.0", "8.9"):  # The backward pass has an FP8 pair along k.
        yield f"{card} moe t=9 e=1 top=1 h=40 i=128 large swiglu pair train grad"


def _other_dtypes_and_pairings():
    """Each format has its own kernels in each family, so each meets the buffers and dtypes that it has not yet."""
    for card, family in (("9.0", ""), ("9.0", "large"), ("8.9", ""), ("8.0", "large")):
        yield f"{card} product {SMALL} {family} fp8 x1 {ALL} unique"
        yield f"{card} product {SMALL} {family} fp8 x1 fp16 c atomic"
        yield f"{card} product {SMALL} {family} fp8 x1 c32 beta"
        yield f"{card} product {SMALL} {family} int4 fp16 bias c"
        yield f"{card} product {SMALL} {family} int4 bias32 c32"
        yield f"{card} moe {EXPERTS} h=136 i=16 {family} swiglu pair bias32 int4 scales16"
        yield f"{card} moe {LAYER} {family} relu bias int4 fp16 grad"
        yield f"{card} moe {LAYER} {family} relu bias fp8"
    for card, family in (("9.0", "large dynamic"), ("8.9", "large"), ("9.0", "")):
        yield f"{card} moe {LAYER} {family} geglu pair bias fp16 grad"
        yield f"{card} moe {LAYER} {family} gelu bias fp8 fp16 grad"
    yield f"9.0 moe {LAYER} large swiglu pair bias32"
    yield f"9.0 moe {LAYER} large dynamic geglu pair bias int4 fp16"
    yield f"9.0 moe {LAYER} large swiglu pair bias fp8"
    yield f"8.0 moe {LAYER} large tile=32x64x8 relu grad"
    yield f"8.0 moe {LAYER} large tile=128x128x8 swiglu grad"
    yield "9.0 moe t=70 e=2 top=1 h=19 i=13 swiglu"
    yield "9.0 moe t=70 e=2 top=1 h=40 i=16 swiglu pair bias fp8"  # Too many rows to leave x in 16 bits
    yield "9.0 moe t=70 e=2 top=1 h=40 i=16 gelu fp8 fp16 grad"
    yield f"9.0 product {SMALL} large dynamic plain {ALL} fp16"
    yield f"9.0 product {SMALL} plain bias32 c"
    yield f"9.0 product {SMALL} c beta fp16"


def _empty():
    for card in ("9.0", "8.0"):
        yield f"{card} product m=0 k=16 n=8 g=2 {ALL} unique grad"
        yield f"{card} product m=5 k=0 n=8 g=2 bias c beta grad"
        yield f"{card} product m=5 k=16 n=0 g=2 bias gather grad"
        yield f"{card} product m=5 k=16 n=8 g=0 bias c scatter grad"
        yield f"{card} product m=5 k=0 n=8 g=2 bias int4"
        yield f"{card} product m=5 k=0 n=8 g=2 bias fp8"
        yield f"{card} product m=5 k=32 n=8 g=0 int4 zeros c atomic"
        yield f"{card} moe t=0 e=2 top=2 h=16 i=8 swiglu pair grad"
        yield f"{card} moe t=3 e=2 top=2 h=16 i=0 swiglu bias grad"
    yield "9.0 product m=0 k=32 n=8 g=2 fp8 x1 c unique"
    yield "9.0 product m=0 k=16 n=8 g=2 c beta"
    yield "9.0 moe t=0 e=2 top=2 h=16 i=8 silu train grad"
    yield "9.0 moe t=3 e=2 top=2 h=16 i=0 silu train grad"
    yield "9.0 moe t=3 e=0 top=2 h=16 i=8 relu grad"
    yield "9.0 moe t=3 e=2 top=0 h=16 i=8 gelu grad"
    yield "8.9 moe t=3 e=2 top=2 h=0 i=8 swiglu bias grad"


def _others():
    yield from ("9.0 multi grad", "8.0 multi out32", "8.9 multi fp16")
    yield "9.0 quantize g=2 m=136 k=144 block=128 axis=-2"
    yield "8.0 quantize g=1 m=131 k=19 block=128 axis=-1 fp32"
    yield "8.9 quantize g=2 m=5 k=139 block=1 axis=-1 fp16"
    yield "9.0 quantize g=1 m=136 k=24 block=1 axis=-2 fp32"
    yield "9.0 quantize g=2 m=0 k=16 block=1 axis=-1"
    yield from ("9.0 route t=9 top=2 e=5", "8.0 route t=400 top=3 e=70", "9.0 route t=0 top=2 e=3")


_KINDS = [_streamer_variants, _tiled_variants, _product_options, _partitions, _formats, _layers]
_KINDS += [_other_dtypes_and_pairings, _empty, _others]
NAMES = [" ".join(name.split()) for kind in _KINDS for name in kind()]
