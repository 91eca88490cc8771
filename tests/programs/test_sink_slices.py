"""The compiler pass that moves a scan's slices into the rounds' loops changes no result."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cutlass as jc
from jax_cutlass._core import sink_slices
from jax_cutlass._core.protobuf import Message


def test_a_message_keeps_the_fields_that_it_does_not_know():
    varint, fixed = b"\x08" + b"\xff" * 9 + b"\x01", b"\x15abcd\x19abcdefgh"
    nested = b"\xa2\x02\x03\x01\xac\x02" + b"\x22\x00\x22\x01x"
    message = Message(varint + fixed + nested)
    assert (message.integer(1), message.integers(36), message.strings(4)) == (2**64 - 1, [1, 300], [b"", b"x"])
    assert (message.integer(7), message.string(8)) == (0, b"")
    message.set_integers(36, [2**32])
    assert bytes(message) == varint + fixed + b"\xa2\x02\x05\x80\x80\x80\x80\x10" + nested[6:]


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the pass needs JAX 0.11.2")
def test_scanned_layers_give_the_same_bits():
    rng, xla = np.random.default_rng(0), importlib.import_module("jax.extend.xla")
    x, *weights = (
        (rng.standard_normal(shape) / 16).astype(jnp.bfloat16)
        for shape in ((256, 256), (3, 8, 256, 256), (3, 8, 256, 256))
    )
    ids, gates = rng.integers(8, size=(256, 2), dtype=np.int32), np.ones((256, 2), np.float32)
    options = {"activation": "relu", "axis_name": "e", "exchange": "all_to_all", "capacity_factor": 0.25}

    def step(x, weights):
        def layer(x, own):
            return jc.moe(x, *own, ids, gates, implementation="cutlass", **options), None

        y, pull = jax.vjp(lambda *both: lax.scan(jax.checkpoint(layer, prevent_cse=False), *both)[0], x, weights)
        return y, pull(y)

    mesh = jax.make_mesh((1,), ("e",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    lowered = jax.jit(mapped).lower(x, weights)
    sunk = lowered.compile()
    assert xla.clear_hlo_module_transformation(sink_slices.SCOPE, platforms="cuda")
    try:  # An option keeps JAX from answering with the first program.
        plain = lowered.compile({"xla_embed_ir_in_executable": False})
    finally:
        sink_slices.register.cache_clear()
        sink_slices.register()
    assert "_sunk" in sunk.as_text() and "_sunk" not in plain.as_text()
    got, want = (jax.tree.leaves(program(x, weights)) for program in (sunk, plain))
    for a, b in zip(got, want, strict=True):
        assert np.any(np.float32(b))
        np.testing.assert_array_equal(np.float32(a), np.float32(b))
