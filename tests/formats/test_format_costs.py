"""What the formats' own functions cost, in memory and in compilations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc

QUANTIZERS = {
    "int4": jc.quantize_int4,
    "int4 zeros": functools.partial(jc.quantize_int4, group_size=32, symmetric=False),
    "mxfp4": jc.quantize_fp4,
    "nvfp4": functools.partial(jc.quantize_fp4, format="nvfp4"),
    "fp8": jc.quantize_fp8,
}


@pytest.mark.parametrize("format", QUANTIZERS)
def test_dequantizing_needs_little_more_than_its_result(format):
    array = jax.eval_shape(QUANTIZERS[format], jax.ShapeDtypeStruct((8, 4096, 2048), jnp.bfloat16))
    memory = jax.jit(lambda array: array.dequantize(jnp.bfloat16)).lower(array).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= memory.output_size_in_bytes // 8


@pytest.mark.parametrize(("format", "is_current"), [("int4", True), ("int4", False), ("nvfp4", True), ("fp8", False)])
def test_a_second_eager_call_on_a_mesh_compiles_nothing(format, is_current, caplog):
    mesh = jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])
    w = jax.device_put(np.ones((2, 128, 256), jnp.bfloat16), NamedSharding(mesh, P(None, None, "d")))

    def compilations(index):
        caplog.clear()
        with jax.log_compiles(), jax.set_mesh(mesh if is_current else None):
            array = QUANTIZERS[format](w)
            jc.stack([array, array]), jc.concatenate([array, array], 1), array.mT.dequantize()
            array[index], array[:1], array[[index, 0]], array[np.array([True, False])]
        return caplog.text.count("Compiling")

    assert compilations(0) and not compilations(1)
