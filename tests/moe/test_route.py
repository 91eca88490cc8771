"""`route` against a stable NumPy sort."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cutlass as jc

SENTINELS = [-1, 2**30, np.iinfo(np.int32).min, np.iinfo(np.int32).max]


def expected_routing(ids, num_experts):
    keys = np.where((ids >= 0) & (ids < num_experts), ids, num_experts).astype(np.int64).ravel()
    order = np.argsort(keys, kind="stable")
    return jc.Routing(order, order // max(ids.shape[-1], 1), np.bincount(keys, minlength=num_experts + 1)[:-1])


def assert_routes(actual, ids, num_experts, case=""):
    for name, want in reversed(expected_routing(ids, num_experts)._asdict().items()):
        assert getattr(actual, name).dtype == jnp.int32
        np.testing.assert_array_equal(getattr(actual, name), want, err_msg=f"{name}, {case} ids {ids.shape}")


@pytest.mark.parametrize(
    ("shape", "num_experts"),
    [
        ((1, 1), 1),
        ((3, 11, 3), 5),
        ((32, 8), 128),
        ((225, 1), 1408),
        ((2048, 8), 33),  # The most that one launch takes
        ((8193, 8), 128),
        ((1500, 3), 5000),
        ((0, 2), 4),
        ((5, 0), 4),
        ((5, 2), 0),
    ],
    ids=str,
)
def test_sorts_stably_with_invalid_ids_last(implementation, shape, num_experts):
    rng = np.random.default_rng(0)
    uniform = rng.integers(0, max(num_experts, 1), shape, np.int32)
    invalid = rng.choice(np.array([num_experts, *SENTINELS], np.int32), shape)
    cases = {
        "uniform": uniform,
        "half invalid": np.where(rng.random(shape) < 0.5, uniform, invalid),
        "all invalid": invalid,
        "all on the last expert": np.full_like(uniform, num_experts - 1),
        "descending": np.sort(uniform, axis=None)[::-1].reshape(shape),
    }
    route = jax.jit(functools.partial(jc.route, num_experts=num_experts, implementation=implementation))
    for case, ids in cases.items():
        assert_routes(route(ids), ids, num_experts, case)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
def test_any_integer_dtype_serves_and_large_ids_do_not_wrap_around(dtype):
    limits = np.iinfo(dtype)
    ids = np.array([[2, limits.max], [limits.max // 2 + 2, 0], [limits.min, 2]], dtype)
    assert_routes(jc.route(ids, 3), ids, 3)


def test_vmap_routes_each_element_apart():
    ids = np.random.default_rng(0).integers(-1, 4, (3, 7, 2), np.int32)
    routings = jax.vmap(lambda ids: jc.route(ids, 4))(ids)
    for index, element in enumerate(ids):
        assert_routes(jc.Routing(*(field[index] for field in routings)), element, 4)


@pytest.mark.parametrize(
    ("ids", "num_experts", "error", "message"),
    [
        (np.zeros((2, 2), np.float32), 4, TypeError, "expert_ids"),
        (np.int32(0), 4, ValueError, r"expert_ids.*top_k"),
        (np.zeros((2, 2), np.int32), -1, ValueError, "num_experts"),
        (np.zeros((2, 2), np.int32), 4.0, TypeError, "num_experts"),
    ],
)
def test_bad_arguments_are_named(ids, num_experts, error, message):
    with pytest.raises(error, match=message):
        jc.route(ids, num_experts)
