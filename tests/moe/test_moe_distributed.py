"""Expert parallelism across two `jax.distributed` processes on this machine. The file is also the workers' script."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from moe_oracle import assert_matches_oracle, make_problem, routings, specs_for, with_gradients
from moe_shards import real_routings
from processes import PROCESSES, run_processes

from jax_cutlass._rules.sharding.links import peers_on_host


def test_two_processes_exchange_tokens_and_gradients():
    run_processes(lambda address, rank: [__file__, address, str(rank)])


def work(address, rank):
    jax.distributed.initialize(
        address, PROCESSES, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    assert (jax.process_count(), jax.device_count()) == (PROCESSES, 2 * PROCESSES)
    mesh = jax.make_mesh((PROCESSES, 2), ("process", "local"))
    problem = make_problem((32,), 16, 8, 32, 8, pair=True, bias=True)

    both = ("process", "local")
    manual = specs_for(problem, tokens=both, experts=both)
    all_to_all = problem.layer(axis_name=both, exchange="all_to_all")
    assert jax.shard_map(lambda: peers_on_host(both), mesh=mesh, in_specs=(), out_specs=jax.P())() == 4  # One host
    layers = [
        (jax.shard_map(all_to_all, mesh=mesh, in_specs=manual[:2], out_specs=manual[2]), manual),
        (problem.layer(exchange="all_gather", capacity_factor=0.008), manual),
        (problem.layer(), specs_for(problem, tokens="process", features="process", inner="local")),
    ]

    def distribute(array, spec):
        return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)

    for layer, specs in layers:
        step = jax.jit(with_gradients(layer), out_shardings=NamedSharding(mesh, jax.P()))
        for name, case in (routings(problem) | real_routings(problem)).items():
            result = step(*jax.tree.map(distribute, case.arguments, specs))
            assert_matches_oracle(case, jax.tree.map(np.asarray, result), name)
    jax.distributed.shutdown()


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]))
