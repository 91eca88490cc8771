"""A quantized Flax model that release 00350c9 saved with Orbax still opens, and computes what it did."""

import tarfile

import jax
import numpy as np
import pytest
from flax import nnx
from product_oracle import assert_close
from released_model import Model, X
from released_program import DATA

pytestmark = pytest.mark.usefixtures("standard_promotion")


def test_a_saved_quantized_model_gives_the_same_outputs(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    with tarfile.open(DATA / "orbax.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    graph, abstract = nnx.split(nnx.eval_shape(lambda: Model(seed=1)))
    here = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    target = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here), abstract)
    with ocp.StandardCheckpointer() as checkpointer:
        model = nnx.merge(graph, checkpointer.restore(tmp_path / "model", target))

    got, stored = nnx.jit(lambda model: model(X))(model), np.load(DATA / "orbax_outputs.npz")
    assert sorted(got) == sorted(stored)
    for name, want in stored.items():
        error = 0.1 if name.startswith("fp8") else 0.02  # Whether x is rounded to FP8 too is left open.
        assert_close(got[name], want, error * (np.abs(want) + want.std(-1, keepdims=True)), name)
