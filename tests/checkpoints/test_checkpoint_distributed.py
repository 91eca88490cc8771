"""Two `jax.distributed` processes read one folder onto one mesh. The file is also the workers' script."""

import sys
from pathlib import Path

import jax
import numpy as np
import random_layers as layers
from checkpoint_folders import write
from jax.sharding import NamedSharding
from processes import PROCESSES, run_processes
from product_oracle import assert_close

import jax_cutlass as jc
from jax_cutlass._checkpoint.transfer import staging


def test_each_process_reads_only_its_share(tmp_path):
    tensors, config, weight, _ = layers.gpt_oss(np.random.default_rng(0), 4, 64, 64)
    write(tmp_path, tensors | {"plain": weight.astype(np.float32)}, **config)
    run_processes(lambda address, rank: [__file__, address, str(rank), str(tmp_path)])


def work(address, rank, folder):
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((PROCESSES, 2), ("process", "local"))
    checkpoint, copied, copy = jc.load_checkpoint(folder), [], staging.copy
    want = layers.gpt_oss(np.random.default_rng(0), 4, 64, 64)[2].mT
    staging.copy = lambda pieces: copied.append(count := copy(pieces)) or count
    whole = jax.jit(
        lambda a: a if isinstance(a, jax.Array) else a.dequantize(), out_shardings=NamedSharding(mesh, jax.P())
    )
    for name in ("e.gate_up_proj", "plain"):
        for spec in (jax.P("process", None, "local"), jax.P(None, "process")):
            copied.clear()
            got = checkpoint.read(name, transpose=True, sharding=NamedSharding(mesh, spec))
            assert sum(copied) == got.nbytes // PROCESSES
            assert_close(whole(got), want)

        if rank == 0:  # It does not wait for the other.
            with jax.set_mesh(mesh):
                assert all(leaf.sharding.mesh == mesh for leaf in jax.tree.leaves(checkpoint[name]))

        # One stage of a pipeline: the other process holds nothing of it.
        copied.clear()
        stage = jax.sharding.Mesh(mesh.devices[0], ("local",))
        got = checkpoint.read(name, sharding=NamedSharding(stage, jax.P("local")))
        assert got.shape == checkpoint.shape(name) and sum(copied) == (0 if rank else got.nbytes)
    jax.distributed.shutdown()


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
