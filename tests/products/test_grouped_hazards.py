"""Inputs that have broken other grouped products, with answers that are known exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close, differentiated

import jax_cutlass as jc


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


def each(values, *shape):
    """`values[i]` throughout slice `i`."""
    return np.broadcast_to(np.reshape(values, (-1,) + (1,) * len(shape)), (len(values), *shape))


@pytest.fixture
def run(implementation, poison_memory):
    """The result and gradients, from a second call, which finds the first one's memory full of NaN."""

    def run(x, w, sizes, dy=None, **arrays):
        function = differentiated(implementation=implementation)
        arrays |= {"x": x, "w": w, "group_sizes": np.asarray(sizes, np.int32)}
        dy = ones(len(x), w.shape[2], dtype=x.dtype) if dy is None else dy
        jax.block_until_ready(function(arrays, dy))
        poison_memory()
        return jax.device_get(function(arrays, dy))

    return run


def forward(implementation, *arrays, **options):
    return jax.jit(functools.partial(jc.grouped_matmul, implementation=implementation, **options))(*arrays)


def test_empty_groups_get_no_gradient(run):
    sizes = [6, 6, 5, 5, 5, 5] + [0] * 12
    assert_close(run(ones(32, 64), ones(18, 64, 43), sizes)["w"], each(sizes, 64, 43))


def test_empty_groups_between_others(run):
    sizes = [0, 8, 8, 0, 16]
    assert_close(run(ones(32, 16), ones(5, 16, 16), sizes)["w"], each(sizes, 16, 16))


def test_tail_rows_are_written_and_not_read(run):
    x = ones(256, 128)
    x[133:] = np.nan
    got = run(x, np.full((3, 128, 128), 1 / 128, x.dtype), [3, 0, 130], dy=x)
    assert_close(got["y"], each(np.arange(256) < 133, 128), name="y")
    assert_close(got["x"], each(np.arange(256) < 133, 128), name="dx")
    assert_close(got["w"], each([3, 0, 130], 128, 128), name="dw")


@pytest.mark.parametrize("m", [64, 0])
def test_no_tokens(run, m):
    for name, value in run(ones(m, 64), ones(4, 64, 64), [0] * 4).items():
        assert_close(value, 0, name=name)


def test_groups_need_no_alignment(run):
    sizes = [1, 255, 257, 7]
    x = each(np.repeat([1, 2, 3, 4], sizes), 64).astype(np.float16)
    assert_close(run(x, ones(4, 64, 64, dtype=x.dtype), sizes)["w"], each([1, 510, 771, 28], 64, 64))


@pytest.mark.parametrize("size", [96, 2880])
def test_partial_k_tile(implementation, size):
    assert_close(forward(implementation, ones(32, size), ones(32, size, 96), np.ones(32, np.int32)), size)


@pytest.mark.parametrize(("k", "n"), [(360, 704), (1408, 10944), (10944, 8)])
def test_sizes_that_sharding_leaves(run, k, n):
    rng = np.random.default_rng(k)
    x, w, dy = (rng.integers(-1, 2, shape, np.int8).astype(np.float16) for shape in ((9, k), (1, k, n), (9, n)))
    got = run(x, w, [9], dy)
    x, w, dy = (array.astype(np.float32) for array in (x, w[0], dy))  # Sums of small integers are exact.
    for name, want in {"y": x @ w, "x": dy @ w.T, "w": (x.T @ dy)[None]}.items():
        assert_close(got[name], want, name=name)


def test_lora_ranks(implementation):
    rng = np.random.default_rng(0)
    x, sizes, groups = rng.integers(-1, 2, (40, 64)), np.array([15, 25]), np.repeat([0, 1], [15, 25])
    adapters = [(rng.integers(-1, 2, (2, 64, rank)), rng.integers(-1, 2, (2, rank, 64))) for rank in range(1, 9)]
    product = functools.partial(jc.grouped_matmul, group_sizes=sizes, implementation=implementation)
    adapt = jax.jit(lambda x, adapters: [product(product(x, down), up) for down, up in adapters])
    for got, (down, up) in zip(adapt(*jax.tree.map(np.float16, (x, adapters))), adapters, strict=True):
        assert_close(got, np.einsum("mk,mkr,mrn->mn", x, down[groups], up[groups]), name=f"rank {up.shape[1]}")


@pytest.mark.gpu
@pytest.mark.not_simulated
@pytest.mark.parametrize("rows", [8, 256])
def test_offsets_beyond_32_bits(rows):
    g, size = 129, 4096

    @jax.jit
    def run(x, sizes):
        w = jnp.broadcast_to((jnp.arange(g) == g - 1).astype(x.dtype)[:, None, None], (g, size, size))
        y, pull = jax.vjp(lambda w: jc.grouped_matmul(x, w, sizes, implementation="cutlass"), w)
        (dw,) = pull(jnp.ones_like(y))
        return y, dw.min((1, 2)), dw.max((1, 2))

    sizes = np.array([0] * (g - 1) + [rows], np.int32)
    y, least, most = run(ones(rows, size), sizes)
    assert_close(y, size, name="y")
    assert_close(np.stack([least, most]), np.stack([sizes, sizes]), name="the range of dw")


def test_sums_do_not_stall_in_16_bits(implementation):
    x, w = ones(8, 4096, dtype=np.float16), ones(1, 4096, 8, dtype=np.float16)
    assert_close(forward(implementation, x, w, np.array([8])), 4096)
    assert_close(jax.jit(functools.partial(jc.matmul, implementation=implementation))(x, w[0]), 4096)


@pytest.mark.parametrize("deterministic", [True, False])
def test_scatter_does_not_stall_in_16_bits(implementation, deterministic):
    x, w = ones(4096, 8, dtype=np.float16), np.full((1, 8, 8), 1 / 8, np.float16)
    options = {"scatter": np.zeros(4096, np.int32), "num_rows": 1, "deterministic": deterministic}
    assert_close(forward(implementation, x, w, np.array([4096]), **options), 4096)


def test_traced_offset(run):
    w = each([1, 2], 8, 8).astype(jnp.bfloat16)
    for offset, rows in {
        1: [0, 0, 8, 8, 8, 16, 0, 0],
        3: [0] * 6 + [8, 8],
        2**31 - 1: [0] * 8,
        -(2**31): [0] * 8,
    }.items():
        got = run(ones(8, 8), w, [2, 3, 1, 2], group_offset=np.array([offset], np.int32))
        assert_close(got["y"], each(rows, 8), name=f"y at offset {offset}")


def test_beta_of_zero_hides_nan(run):
    c = np.full((160, 64), np.nan, jnp.bfloat16)
    got = run(ones(160, 64), ones(2, 64, 64), [100, 50], c=c, beta=np.float32(0))
    assert_close(got["y"], each(np.where(np.arange(160) < 150, 64, 0), 64))
    assert np.isnan(got["beta"])


def test_a_false_promise_of_uniqueness_stays_in_its_rows(implementation):
    options = {"scatter": np.arange(300, dtype=np.int32) % 2, "num_rows": 4, "unique_indices": True}
    assert_close(np.asarray(forward(implementation, ones(300, 64), ones(1, 64, 64), np.array([300]), **options))[2:], 0)


def test_float16_weight_gradient_survives_extreme_row_scales(run):
    for scale, value in ((2.0**17, 2.0**-9), (2.0**-28, 2.0**9)):
        x = np.full((8, 8), value, np.float16)
        got = run(x, np.zeros((1, 8, 8), np.float16), [8], dy=x, row_scale=np.full(8, scale, np.float32))
        assert_close(got["w"], 8 * scale * value**2)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_any_integer_dtype_serves_as_an_index(dtype):
    # Wrapped to 32 bits, the largest values would be row 1 and a negative size.
    huge = np.iinfo(dtype).max if np.dtype(dtype).itemsize < 8 else 2**32 + 1
    x, gather, sizes = (
        each([1, 2, 3], 1).astype(np.float32),
        np.array([2, huge, 0, 1], dtype),
        np.array([0, huge], dtype),
    )

    def product(gather, sizes):
        return jc.grouped_matmul(x, ones(2, 1, 1, dtype=x.dtype), sizes, gather=gather)

    assert_close(product(gather, sizes), each([3, 0, 1, 2], 1))
    with jax.enable_x64():
        assert_close(jax.jit(product)(gather, sizes), each([3, 0, 1, 2], 1))
