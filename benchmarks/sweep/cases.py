"""Draws an operation, a dtype, a weight format, a transformation and a shape."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cutlass as jc
from benchmarks.models import Model, expert_ids
from benchmarks.sweep.operands import QUANTIZERS, Operand

Function = Callable[[Any, Any, Any], Any]
"""It takes `x`, the weights, and whatever else has no gradient."""

_DTYPES = "bfloat16", "bfloat16", "bfloat16", "float16", "float32"
_TRANSFORMATIONS = "forward", "forward", "scan", "vmap", "jvp", "gradient in x", "gradient", "gradient"
_LAYERS, _RANK = 4, 16
_MIN_BYTES, _MAX_BYTES = 16 << 20, 400 << 20
_MIN_FLOPS, _MAX_FLOPS = 8e9, 6e11


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ours: Function
    plain: Function | None
    """The same in plain JAX, where that has an operation for it."""
    x: Any
    w: Any
    rest: Any
    result: Operand
    flops: float
    """FP8 counts half, and TF32 twice."""
    layers: int = 1
    """Times are given for one of them."""

    def operands(self) -> list[Operand]:
        return [each for each in jax.tree.leaves((self.x, self.w, self.rest, self.result)) if type(each) is Operand]


class _Draw:
    """The random choices of one case."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.dtype = jnp.dtype(self.one_of(*_DTYPES))
        self.format = self.one_of(*[None] * 7, "quantize=fp8", *QUANTIZERS)
        if self.format in QUANTIZERS and (self.dtype == jnp.float32 or self.format == "compressed"):
            self.dtype = jnp.dtype(jnp.bfloat16)  # The kernels take no other.
        self.multiple = self.one_of(256, 128, 128, 64, 32, 8, *[1] * (self.format is None))
        self.words = [self.dtype.name, *[self.format] * bool(self.format)]

    def one_of(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def sometimes(self, word: str, chance: float = 0.25) -> bool:
        chosen = bool(self.rng.random() < chance)
        self.words += [word] * chosen
        return chosen

    def count(self, least: int, most: int) -> int:
        return round(math.exp(self.rng.uniform(math.log(least), math.log(most))))

    def width(self, least: int, most: int) -> int:
        return -(-self.count(least, most) // self.multiple) * self.multiple

    def floats(self, *shape: int) -> Operand:
        return Operand(shape, self.dtype)

    def weight(self, *shape: int, share_read: float = 1) -> Operand:
        return Operand(shape, self.dtype, self.format if self.format in QUANTIZERS else None, share_read)

    def adapted(self, weights: Any) -> Any:
        """Sometimes gives each weight the two factors of an adapter, which `_with_adapters` then attaches."""

        def with_factors(w: Operand) -> dict[str, Operand]:
            (*leading, k, n), plain = w.shape, dataclasses.replace(w, format=None)
            a, b = (dataclasses.replace(plain, shape=(*leading, *sides)) for sides in ((k, _RANK), (_RANK, n)))
            return {"w": w, "a": a, "b": b}

        return jax.tree.map(with_factors, weights) if self.sometimes("adapters", 0.1) else weights

    @property
    def options(self) -> dict[str, Any]:
        return {"quantize": "fp8"} if self.format == "quantize=fp8" else {}

    def case(self, name: str, *fields: Any, products: float) -> Case:
        flops = products * (1 if "fp8" in (self.format or "") else self.dtype.itemsize)
        return Case(", ".join([name, *self.words]), *fields, flops)


def _floats(w: Any, dtype: Any) -> jax.Array:
    return w if isinstance(w, jax.Array) else w.dequantize(dtype)


def _with_adapters(weights: Any) -> Any:
    def is_adapted(node: Any) -> bool:
        return isinstance(node, dict)

    return jax.tree.map(lambda w: jc.LowRank(**w) if is_adapted(w) else w, weights, is_leaf=is_adapted)


def _matmul(draw: _Draw) -> Case:
    m, k, n = draw.count(1, 32768), draw.width(64, 16384), draw.width(64, 16384)
    transposed = draw.format is None and draw.sometimes("transpose_w")
    bias = draw.floats(n) if draw.sometimes("bias") else None

    def ours(x: Any, w: Any, bias: Any) -> Any:
        return jc.matmul(x, w, bias=bias, transpose_w=transposed, **draw.options)

    def plain(x: Any, w: Any, bias: Any) -> Any:
        y = x @ (w.T if transposed else _floats(w, x.dtype))
        return y if bias is None else y + bias[None]

    arrays = draw.floats(m, k), draw.weight(*(k, n)[:: -1 if transposed else 1]), bias, draw.floats(m, n)
    return draw.case(f"matmul {m}x{n}x{k}", ours, None if draw.options else plain, *arrays, products=m * n * k)


def _dot_general(draw: _Draw) -> Case:
    batch = draw.one_of((), (draw.count(2, 4096),), (draw.count(2, 64),))
    m, k, n = draw.count(1, 8192), draw.width(16, 16384), draw.width(16, 16384)
    if draw.options or (draw.format is None and draw.rng.random() < 0.15):
        draw.format, draw.words = "plain fp8", ["plain fp8", f"to {draw.dtype}"]
    k_last = draw.format not in QUANTIZERS and draw.sometimes("k last", 0.5)
    axes = tuple(range(len(batch)))
    numbers = ((len(batch) + 1,), (len(batch) + k_last,)), (axes, axes)
    x, w = draw.floats(*batch, m, k), draw.weight(*batch, *(k, n)[:: -1 if k_last else 1])
    if draw.format == "plain fp8":
        x, w = (dataclasses.replace(each, dtype=jnp.float8_e4m3fn) for each in (x, w))

    def ours(x: Any, w: Any, _: Any) -> Any:
        return jc.dot_general(x, w, numbers, preferred_element_type=draw.dtype)

    def plain(x: Any, w: Any, _: Any) -> Any:
        return lax.dot_general(x, _floats(w, x.dtype), numbers, preferred_element_type=draw.dtype)

    name, arrays = f"dot_general {math.prod(batch)} x {m}x{n}x{k}", (x, w, None, draw.floats(*batch, m, n))
    return draw.case(name, ours, plain, *arrays, products=math.prod(batch) * m * n * k)


def _grouped_matmul(draw: _Draw) -> Case:
    groups, m, k, n = draw.count(2, 4096), draw.count(8, 262144), draw.width(32, 8192), draw.width(32, 8192)
    odds = draw.rng.lognormal(sigma=draw.one_of(0.1, 0.5, 1.5), size=groups)
    sizes = draw.rng.multinomial(m, odds / odds.sum()).astype(np.int32)
    rest, sources, targets, options = {"group_sizes": sizes}, m, m, draw.options
    if draw.sometimes("gather", 0.4):
        rest["gather"] = draw.rng.integers(sources := max(m // draw.one_of(1, 2, 8), 1), size=m, dtype=np.int32)
    if draw.sometimes("scatter"):
        rest["scatter"] = draw.rng.integers(targets := max(m // draw.one_of(2, 8), 1), size=m, dtype=np.int32)
        options |= {"num_rows": targets}
    elif draw.sometimes("unique scatter", 0.15):
        rest["scatter"] = draw.rng.permutation(m).astype(np.int32)
        options |= {"num_rows": m, "unique_indices": True}
    if draw.sometimes("row_scale"):
        rest["row_scale"] = Operand((m,), jnp.float32)
    if draw.sometimes("bias"):
        rest["bias"] = draw.floats(groups, n)

    def ours(x: Any, w: Any, rest: Any) -> Any:
        return jc.grouped_matmul(x, _with_adapters(w), **rest, **options)

    w = draw.adapted(draw.weight(groups, k, n, share_read=np.mean(sizes > 0)))
    arrays = draw.floats(sources, k), w, rest, draw.floats(targets, n)
    return draw.case(f"grouped_matmul {m}x{n}x{k} in {groups}", ours, None, *arrays, products=m * n * k)


def _layer(draw: _Draw, is_block: bool = False) -> Case:
    t, h, i, e = draw.count(1, 16384), draw.width(256, 8192), draw.width(128, 8192), draw.count(2, 512)
    top_k, activation = min(draw.one_of(1, 2, 4, 6, 8), e), draw.one_of("swiglu", "swiglu", "geglu", "relu2")
    draw.words.append(activation)
    ids, halves = expert_ids(Model(t, h, i, e, top_k)), 1 + (activation != "relu2")
    weight = functools.partial(draw.weight, e, share_read=len(np.unique(ids)) / e)
    w_in = (weight(h, i),) * 2 if halves == 2 and draw.sometimes("a pair", 0.5) else weight(h, halves * i)
    biases = {"bias_out": draw.floats(e, h)} if draw.sometimes("bias_out") else {}
    options = {"activation": activation, **draw.options}

    def moe(x: Any, w: Any, rest: Any) -> Any:
        return jc.moe(x, *_with_adapters(w), **rest, **options)

    def block(x: Any, w: Any, rest: Any) -> Any:
        router, norm, biases = rest
        return jc.moe_block(x, jc.Router(router, top_k), *_with_adapters(w), norm=norm, residual=x, **biases, **options)

    rest = {"expert_ids": ids, "gates": Operand(ids.shape, jnp.float32), **biases}
    name = f"{'moe_block' if is_block else 'moe'} of {t} tokens, {h}x{i}, {top_k} of {e}"
    ours, others = (block, (draw.floats(h, e), draw.floats(h), biases)) if is_block else (moe, rest)
    arrays = draw.floats(t, h), draw.adapted((w_in, weight(i, h))), others, draw.floats(t, h)
    return draw.case(name, ours, None, *arrays, products=t * top_k * h * i * (halves + 1))


def _conversion(draw: _Draw) -> Case:
    format = draw.one_of(*(name for name in QUANTIZERS if name != "compressed"))  # That one cannot be traced.
    floats = draw.floats(draw.count(1, 256), draw.width(128, 16384), draw.width(128, 16384))
    quantized, name = dataclasses.replace(floats, format=format), f"{'x'.join(map(str, floats.shape))}, {draw.dtype}"
    if draw.one_of(True, False):
        return Case(
            f"quantize {name}, {format}", lambda _, w, __: QUANTIZERS[format](w), None, (), floats, (), quantized, 0
        )
    return Case(
        f"dequantize {name}, {format}", lambda _, w, __: w.dequantize(draw.dtype), None, (), quantized, (), floats, 0
    )


OPERATIONS: dict[str, Callable[[_Draw], Case]] = {
    "matmul": _matmul,
    "dot_general": _dot_general,
    "grouped_matmul": _grouped_matmul,
    "moe": _layer,
    "moe_block": functools.partial(_layer, is_block=True),
    "conversion": _conversion,
}


def _stacked(operands: Any, count: int) -> Any:
    return jax.tree.map(lambda operand: operand.stacked(count), operands)


def _transformed(case: Case, name: str, count: int) -> Case:
    """`count` is the length of a `vmap`."""

    def scan(f: Function, x: Any, w: Any, rest: Any) -> Any:
        start = jnp.zeros(case.result.shape, case.result.dtype)
        # The barrier makes each layer wait for the last, and keeps XLA from skipping any.
        return lax.scan(lambda y, w: (f(lax.optimization_barrier((x, y))[0], w, rest), None), start, w)[0]

    def vmap(f: Function, *arguments: Any) -> Any:
        return jax.vmap(f, (0, None, None))(*arguments)

    def jvp(f: Function, x: Any, w: Any, rest: Any) -> Any:
        return jax.jvp(lambda x: f(x, w, rest[0]), (x,), (rest[1],))

    def gradient(f: Function, x: Any, w: Any, rest: Any) -> Any:
        varied = (x, w) if name == "gradient" else (x,)
        y, pull = jax.vjp(lambda x, w=w: f(x, w, rest[0]), *varied)
        return y, pull(rest[1])

    if name == "forward":
        return case
    x, w, rest, y = case.x, case.w, case.rest, case.result
    written = jax.tree.map(lambda operand: dataclasses.replace(operand, share_read=1), w)
    twice = _counted(w, 2)  # A derivative is a second pass over the weights.
    wrapper, products, *arrays = {
        "scan": (scan, _LAYERS, _counted(x, _LAYERS), _stacked(w, _LAYERS), rest, _counted(y, _LAYERS)),
        "vmap": (vmap, count, x.stacked(count), w, rest, y.stacked(count)),
        "jvp": (jvp, 2, x, twice, (rest, x), (y, y)),
        "gradient in x": (gradient, 2, x, twice, (rest, y), (y, x)),
        "gradient": (gradient, 3, x, twice, (rest, y), (y, x, written)),
    }[name]
    ours, plain = (f and functools.partial(wrapper, f) for f in (case.ours, case.plain))
    label = f"vmap over {count}" if name == "vmap" else name
    return Case(f"{case.name}: {label}", ours, plain, *arrays, case.flops * products, _LAYERS if name == "scan" else 1)


def _counted(operands: Any, times: int) -> Any:
    return jax.tree.map(lambda each: dataclasses.replace(each, share_read=times * each.share_read), operands)


def draw_case(seed: int, number: int, operations: list[str]) -> Case:
    """Draws again until the case is neither too small to time nor too large to time quickly."""
    rng = np.random.default_rng([seed, number])
    operation, name = OPERATIONS[rng.choice(operations)], str(rng.choice(_TRANSFORMATIONS))
    name = "forward" if operation is _conversion else name
    while True:
        draw = _Draw(rng)
        if name == "gradient" and draw.format in QUANTIZERS:
            continue
        case = _transformed(operation(draw), name, draw.count(2, 16))
        size = sum(operand.nbytes for operand in case.operands())
        if size <= _MAX_BYTES and case.flops <= _MAX_FLOPS and (size >= _MIN_BYTES or case.flops >= _MIN_FLOPS):
            return case
