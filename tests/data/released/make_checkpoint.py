"""Wrote orbax.tar.xz, the saved state of `released_model.Model`, and orbax_outputs.npz, what that model computes.

It ran like `make.py`, on release 00350c9, with Flax 0.12.8 and Orbax 0.12.13.
"""

import tarfile
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from released_model import Model, X
from released_program import DATA


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


model = Model(seed=0)
np.savez_compressed(DATA / "orbax_outputs.npz", **{name: np.float32(y) for name, y in model(X).items()})
with tempfile.TemporaryDirectory() as folder, tarfile.open(DATA / "orbax.tar.xz", "w:xz") as archive:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "model", nnx.state(model))
    (Path(folder) / "model/commit_success.txt").write_text("")  # It names the folder, and only has to exist.
    archive.add(Path(folder) / "model", "model", filter=anonymous)
