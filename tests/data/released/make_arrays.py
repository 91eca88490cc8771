"""Writes the archive that its argument names, with a checkpoint of some of `released_arrays` and their numbers.

Release 03d92fc wrote arrays_1.tar.xz. arrays_2.tar.xz has stand-ins, and also what `flax.serialization` writes. Commit
783b732 wrote arrays_split_1.tar.xz, with JAX_NUM_CPU_DEVICES=4. All were made with Flax 0.12.12 and Orbax 0.12.13, and
with tests/released on the path. Never write any of them again.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from flax import serialization
from released_arrays import arrays, split_arrays


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


saved = (split_arrays if "split" in sys.argv[1] else arrays)(seed=0)
with tempfile.TemporaryDirectory() as name, tarfile.open(sys.argv[1], "x:xz") as archive:
    folder = Path(name)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", saved)
    (folder / "orbax/commit_success.txt").write_text("")  # It names the folder, and only has to exist.
    np.savez(folder / "numbers.npz", **{name: array.dequantize() for name, array in saved.items()})
    if all(serialization.is_serializable(array) for array in saved.values()):
        (folder / "flax.msgpack").write_bytes(serialization.to_bytes(saved))
    archive.add(folder, "arrays", filter=anonymous)
