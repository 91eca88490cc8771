"""The sparse convolution example, against a dense convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import sparse_conv as example
from moe_oracle import assert_all_close


def test_output_and_gradients_match_the_dense_grid(implementation):
    rng = np.random.default_rng(0)
    voxels = rng.permutation(np.argwhere(rng.random((6, 7, 8)) < 0.3))
    shapes = (len(voxels), 8), (3, 3, 3, 8, 24), (len(voxels), 24)
    arrays = [rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes]
    pairs = example.find_pairs(voxels - 3)

    def sparse(features, kernel):
        return example.sparse_conv(features, kernel, pairs, implementation=implementation)

    def dense(features, kernel):
        grid = jnp.zeros((6, 7, 8, 8)).at[*voxels.T].set(features)[None]
        numbers = "NDHWC", "DHWIO", "NDHWC"
        return jax.lax.conv_general_dilated(grid, kernel, (1, 1, 1), "SAME", dimension_numbers=numbers)[0][*voxels.T]

    def results(function, features, kernel, dy):
        y, pull = jax.vjp(function, features, kernel)
        return y, *pull(dy)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(results(dense, *map(np.float32, arrays)))
    assert_all_close(jax.jit(results, static_argnums=0)(sparse, *arrays), expected, jnp.bfloat16)


def test_it_runs(capsys):
    example.main()
    assert "gradient of shape (3, 3, 3, 32, 32)" in capsys.readouterr().out
