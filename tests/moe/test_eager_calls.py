"""Calls outside jit, on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc


def ones(*shape, spec=(), dtype=jnp.bfloat16):
    return jax.device_put(np.ones(shape, dtype), P(*spec))


def layer(**options):
    x, ids = ones(8, 16, spec="d"), ones(8, 2, spec="d", dtype=np.int32)
    return jc.moe(x, ones(2, 16, 16, spec="d"), ones(2, 8, 16, spec="d"), ids, ones(8, 2, spec="d"), **options)


@jax.jit
def first_half(pre):
    return pre[:, :8]


CALLS = {
    "moe": layer,
    "all_to_all": lambda: layer(exchange="all_to_all"),
    "jitted activation": lambda: layer(activation=first_half),
    "choose_experts": lambda: jc.choose_experts(ones(8, 4, spec="d"), 2),
    "gradient": lambda: jax.grad(lambda a: jc.choose_experts(a, 2)[0].sum())(ones(8, 4, spec="d")),
    "route": lambda: jc.route(ones(8, 2, spec="d", dtype=np.int32), 4),
    "quantize_fp8": lambda: jc.quantize_fp8(ones(8, 16, spec="d"), block=(1, None)),
    "matmul": lambda: jc.matmul(ones(8, 16, spec=(None, "d")), ones(16, 8, spec="d")),
    "ragged_dot": lambda: jc.ragged_dot(ones(8, 16, spec="d"), ones(2, 16, 8), np.array([3, 5])),
    "vmap": lambda: jax.vmap(lambda x: jc.multi_matmul([x], [ones(16, 8)]))(ones(2, 8, 16, spec="d")),
}


@pytest.fixture
def compilations():
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.filterwarnings("ignore:.*Auto:UserWarning")
@pytest.mark.parametrize(("name", "kind"), [*((name, AxisType.Explicit) for name in CALLS), ("moe", AxisType.Auto)])
def test_a_second_call_compiles_nothing(name, kind, compilations):
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu"))):
        CALLS[name]()
        assert compilations
        compilations.clear()
        CALLS[name]()
    assert not compilations


def test_an_activation_is_read_at_each_call():
    state = {"slope": 1}

    def activation(pre):
        return state["slope"] * pre[:, :8]

    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))):
        first = layer(activation=activation)
        state["slope"] = 2
        np.testing.assert_array_equal(layer(activation=activation), 2 * first)


def test_a_mesh_axis_of_size_one_splits_nothing():
    with jax.set_mesh(jax.make_mesh((2, 1), ("d", "m"), devices=jax.devices("cpu"))):
        w_in, w_out = ones(2, 16, 16, spec=(None, None, "m")), ones(2, 8, 16, spec=(None, "m"))
        y = jc.moe(ones(8, 16, spec="d"), w_in, w_out, ones(8, 1, spec="d", dtype=np.int32), ones(8, 1, spec="d"))
    np.testing.assert_array_equal(y, np.full((8, 16), 16 * 16 * 8))


def test_nor_does_it_split_weights_that_have_a_row_order():
    w = jc.Int4Array.from_parts(
        np.full((64, 8), 9, np.uint8), np.ones((2, 8), np.float32), group_size=32, g_idx=np.arange(64) % 2
    )
    with jax.set_mesh(jax.make_mesh((2, 1), ("d", "m"), devices=jax.devices("cpu"))):
        y = jc.matmul(ones(8, 64, spec=("d", "m")), jax.device_put(w, w.partition_spec(P("m"))))
    np.testing.assert_array_equal(y, np.full((8, 8), 64))
