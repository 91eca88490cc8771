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


def layer(x=None, **options):
    x, ids = ones(8, 16, spec="d") if x is None else x, ones(8, 2, spec="d", dtype=np.int32)
    return jc.moe(x, ones(2, 16, 16, spec="d"), ones(2, 8, 16, spec="d"), ids, ones(8, 2, spec="d"), **options)


@jax.jit
def first_half(pre):
    return pre[:, :8]


CALLS = {
    "moe": layer,
    "all_to_all": lambda: layer(exchange="all_to_all"),
    "jitted activation": lambda: layer(activation=first_half),
    "new lambda": lambda: layer(activation=lambda pre: jax.nn.relu(pre[:, :8]) * np.ones((1, 8), pre.dtype)),
    "its gradient": lambda: jax.grad(lambda x: layer(x, activation=lambda pre: jax.nn.silu(pre[:, :8])).sum())(
        ones(8, 16, spec="d")
    ),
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


@pytest.mark.parametrize("kind", ["number", "numpy", "array", "nested", "tracer"])
def test_an_activation_is_read_at_each_call(kind):
    state, arrays = {}, {slope: jnp.full((1, 8), slope, jnp.bfloat16) for slope in (1, 2)}

    def scaled(pre):
        return state["slope"] * pre[:, :8]

    def call(slope):
        state["slope"] = slope
        return layer(activation=(lambda pre: jax.jit(lambda pre: scaled(pre))(pre)) if kind == "nested" else scaled)

    def with_slope(slope):
        array = np.full((1, 8), slope, jnp.bfloat16)
        if kind == "tracer":
            return jax.jit(lambda slope: call(slope))(array)
        return call({"number": slope, "numpy": array}.get(kind, arrays[slope]))

    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))):
        np.testing.assert_array_equal(with_slope(2), 2 * with_slope(1))


def test_and_so_is_its_custom_derivative():
    state = {"slope": 1}
    half = jax.custom_jvp(lambda pre: pre[:, :8])
    half.defjvp(lambda pre, tangent: (pre[0][:, :8], state["slope"] * tangent[0][:, :8]))

    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu"))):
        gradient = jax.grad(lambda x: layer(x, activation=half).sum())
        first = gradient(ones(8, 16, spec="d"))
        state["slope"] = 2
        np.testing.assert_array_equal(gradient(ones(8, 16, spec="d")), 2 * first)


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
