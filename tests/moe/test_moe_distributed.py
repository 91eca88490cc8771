"""Expert parallelism across two `jax.distributed` processes on this machine. The file is also the workers' script."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from moe_oracle import assert_matches_oracle, make_problem, routings, specs_for, with_gradients

import jax_cutlass as jc

PROCESSES = 2


def test_two_processes_exchange_tokens_and_gradients():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # The workers import the same copy of the package as this process, and no proxy stands between them.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    path = [os.path.dirname(os.path.dirname(jc.__file__)), *sys.path]
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(path)}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(rank)], env=environment, **output)
        for rank in range(PROCESSES)
    ]
    try:
        logs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * PROCESSES, "\n".join(logs)


def work(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    assert (jax.process_count(), jax.device_count()) == (PROCESSES, 2 * PROCESSES)
    mesh = jax.make_mesh((PROCESSES, 2), ("process", "local"))
    problem = make_problem(e=8, pair=True, bias=True)

    both = ("process", "local")
    manual = specs_for(problem, tokens=both, experts=both)
    layers = [
        (jax.shard_map(problem.layer(axis_name=both), mesh=mesh, in_specs=manual[:2], out_specs=manual[2]), manual),
        (problem.layer(), specs_for(problem, tokens="process", features="process", inner="local")),
    ]

    def distribute(array, spec):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)

    for layer, specs in layers:
        step = jax.jit(with_gradients(layer), out_shardings=NamedSharding(mesh, jax.P()))
        for name, case in routings(problem).items():
            result = step(*jax.tree.map(distribute, case.arguments, specs))
            assert_matches_oracle(case, jax.tree.map(np.asarray, result), name)
    jax.distributed.shutdown()


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]))
