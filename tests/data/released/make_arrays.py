"""Writes the archive that its argument names, with a checkpoint of `released_arrays.arrays` and their numbers.

Release 03d92fc wrote arrays_1.tar.xz. arrays_2.tar.xz has stand-ins, and also what `flax.serialization` writes. Both
were made with Flax 0.12.12 and Orbax 0.12.13, and with tests/released on the path. Never write either again.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from flax import serialization
from released_arrays import arrays

import jax_cutlass as jc


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


saved = arrays(seed=0)
with tempfile.TemporaryDirectory() as name, tarfile.open(sys.argv[1], "x:xz") as archive:
    folder = Path(name)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", saved)
    (folder / "orbax/commit_success.txt").write_text("")  # It names the folder, and only has to exist.
    np.savez(folder / "numbers.npz", **{name: array.dequantize() for name, array in saved.items()})
    if serialization.is_serializable(jc.Int4Array):
        (folder / "flax.msgpack").write_bytes(serialization.to_bytes(saved))
    archive.add(folder, "arrays", filter=anonymous)
