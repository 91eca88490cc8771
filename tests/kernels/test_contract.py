"""Handlers refuse, before they launch, whatever breaks cpp/kernels/common/contract.h."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from product_oracle import assert_close

import jax_cutlass as jc
from jax_cutlass._core import bind
from jax_cutlass._cuda import call as calls
from jax_cutlass._cuda.call import Launch, call
from jax_cutlass._product import WeightGradientOperands
from jax_cutlass._rules.products.grouped import WeightGradient

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

REFUSED = (jax.errors.JaxRuntimeError, ValueError)
CUTLASS = {"implementation": "cutlass"}


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


def product(m, quantize=lambda w: w, *, odd=0, **options):
    rows = np.arange(m, dtype=np.int32)
    arrays = {"gather": rows, "scatter": rows, "row_scale": ones(m), "bias": ones(2, 32), "c": ones(m, 32)}
    arrays |= {"alpha": np.float32(2), "beta": np.float32(2), "group_offset": np.int32(0)}
    sizes = np.array([1, m - 1], np.int32)
    return jc.grouped_matmul(
        ones(m, 160 + odd), quantize(ones(2, 160 + odd, 32)), sizes, **arrays, **options, **CUTLASS
    )


def layer_gradient(tokens):
    def layer(x, w_in, w_out, bias):
        ids = np.zeros((tokens, 2), np.int32)
        return jc.moe(x, w_in, w_out, ids, ones(tokens, 2), bias_in=bias, **CUTLASS).sum()

    return jax.grad(layer, (0, 1, 2, 3))(ones(tokens, 32), (ones(2, 32, 16),) * 2, ones(2, 16, 32), (ones(2, 16),) * 2)


def added_gradient():
    op = WeightGradient(num_groups=1, out_dtype=jnp.dtype(jnp.float32), **CUTLASS)
    sum_so_far = {"c": ones(1, 16, 16, dtype=np.float32), "beta": np.float32(2)}
    return bind(op, WeightGradientOperands(ones(8, 16), ones(8, 16), np.int32([8]), **sum_so_far))


PROGRAMS = {
    "small": lambda: product(4, unique_indices=True),
    "large": lambda: product(2100, unique_indices=True),
    "odd": lambda: product(200, odd=1),
    "fp8": lambda: product(200, jc.quantize_fp8),
    "int4": lambda: product(4, lambda w: jc.quantize_int4(w, group_size=32, symmetric=False)),
    "shallow": lambda: product(4, odd=-128),
    "converted": lambda: jc.quantize_int4(ones(256, 16), group_size=None, symmetric=False).dequantize(),
    "layer": lambda: layer_gradient(80),
    "added": added_gradient,
    "multi": lambda: jc.multi_matmul([ones(3, 8)] * 2, [ones(8, 16)] * 2, **CUTLASS),
}


def launches_of(program):
    """Each launch of the program, with shapes for its operands."""
    found, describe = [], calls._description

    def record(launch, places):
        shapes = {name: jax.eval_shape(lambda a: a, array) for name, array in launch.operands.items()}
        found.append(dataclasses.replace(launch, operands=shapes))
        return describe(launch, places)

    jax.clear_caches()
    with mock.patch.object(calls, "_description", record):
        jax.jit(program).lower()
    return found


def run(launch):
    operands = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), dict(launch.operands))
    return jax.block_until_ready(jax.jit(lambda arrays: call(dataclasses.replace(launch, operands=arrays)))(operands))


def spoiled(launch, spoil):
    """The launch with each buffer spoiled in turn."""
    for side in ("operands", "results"):
        buffers = getattr(launch, side)
        for name, shape in buffers.items():
            if shape is not None and (other := spoil(name, shape)) is not None:
                yield name, dataclasses.replace(launch, **{side: {**buffers, name: other}})


def recast(name, shape):
    return ShapeDtypeStruct(shape.shape, jnp.int32 if shape.dtype == jnp.uint8 else jnp.uint8)


def shortened(name, shape):
    if name in ("group_sizes", "b"):  # A kernel reads as much of these as there is.
        return None
    if name == "position":  # Any number of slots will do, but not of rows.
        return ShapeDtypeStruct((len(shape) // 2, *shape.shape[1:]), shape.dtype)
    return ShapeDtypeStruct((*shape.shape[:-1], shape.shape[-1] // 2 if shape.ndim else 0), shape.dtype)


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_every_buffers_dtype_and_size_is_checked(program):
    launches = launches_of(program)
    assert launches
    for launch in launches:
        for name, broken in [*spoiled(launch, recast), *spoiled(launch, shortened)]:
            if launch.operation == "weight_gradient" and name == "out" and broken.results[name].dtype != jnp.uint8:
                continue  # It may take any of b's columns.
            if (
                "targets" in launch.operands
                and name in ("segments", "histograms")
                and broken.results[name].dtype != jnp.uint8
            ):
                continue  # They say how many keys a sort has, and how long its digits are.
            with pytest.raises(REFUSED, match="jax_cutlass: "):
                run(broken)
                pytest.fail(f"{launch.operation} ran with a wrong {name}")
        run(launch)


@pytest.mark.parametrize(
    ("side", "extra", "message"),
    [
        ("attributes", {"warp_speed": 9}, 'attribute "warp_speed", which its kernel does not know'),
        ("attributes", {"family": "quantum"}, 'family "quantum"'),
        ("attributes", {"w_format": "int3"}, 'w_format "int3"'),
        ("attributes", {"tokens": "many"}, "tokens has the wrong type"),
        ("operands", {"d": ShapeDtypeStruct((1,), jnp.float32)}, 'buffer "d"'),
    ],
)
def test_what_a_handler_does_not_know_is_refused(side, extra, message):
    (launch,) = launches_of(PROGRAMS["small"])
    with pytest.raises(REFUSED, match=message):
        run(dataclasses.replace(launch, **{side: {**getattr(launch, side), **extra}}))


def test_a_result_over_an_operand_is_refused():
    def combine(rows, position, aliases):
        target = jax.ffi.ffi_call(calls.TARGET, rows, input_output_aliases=aliases)
        return target(rows, position, launch0={"operation": "combine", "reads": "rows:0 position:1", "writes": "out:2"})

    arguments = ones(4, 8), np.zeros((4, 2), np.int32)
    with pytest.raises(REFUSED, match=r"result out over rows.*optimization_barrier"):
        jax.block_until_ready(jax.jit(lambda *arguments: combine(*arguments, {0: 0}))(*arguments))
    assert_close(jax.jit(lambda *arguments: combine(*arguments, {}))(*arguments), 2)


def test_one_call_enqueues_several_launches():
    rows = np.random.default_rng(0).integers(-8, 8, (6, 16)).astype(jnp.bfloat16)
    pairs, triples = np.int32([[0, 1], [2, 3], [4, 5], [5, 5]]), np.int32([[0, 1, 2], [3, 3, -1]])

    def twice(rows, pairs, triples):
        first = Launch("combine", {"rows": rows, "position": pairs}, {"out": ShapeDtypeStruct((4, 16), rows.dtype)})
        out = ShapeDtypeStruct((2, 16), jnp.float32)
        return call(first, Launch("combine", {"rows": first["out"], "position": triples}, {"out": out}))["out"]

    assert jax.jit(twice).lower(rows, pairs, triples).as_text().count("custom_call") == 1
    numbers = rows.astype(np.float64)
    assert_close(jax.jit(twice)(rows, pairs, triples), np.stack([numbers.sum(0), 4 * numbers[5]]))
