"""Runs a mixture-of-experts problem on several CPU devices."""

import collections
import dataclasses
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from moe_oracle import assert_matches_oracle, routings, with_gradients
from paths import ROOT


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu")[:4])


def recorded_counts():
    """`[layers, texts, experts]`: how many of 256 tokens Granite's trained router sent to each expert, with top 8."""
    return np.loadtxt(ROOT / "benchmarks/results/granite-routing.csv", np.int32, delimiter=",").reshape(-1, 8, 32)


def real_routings(problem):
    """A problem of 32 experts and top 8, with the routing of Granite's first layer and of its most uneven one."""
    counts = recorded_counts()

    def routed(layer):
        ids = np.concatenate([np.repeat(np.arange(32, dtype=np.int32), text).reshape(8, -1).T for text in layer])
        return dataclasses.replace(problem, expert_ids=ids[:: len(ids) // len(problem.expert_ids)].copy())

    return {"first layer": routed(counts[0]), "most uneven": routed(counts[counts.var((1, 2)).argmax()])}


def place(problem, mesh, specs):
    return jax.device_put(problem.arguments, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def collectives(compiled):
    """For each kind of collective in a compiled program, the sorted sizes of its results on one device."""
    found = collections.defaultdict(list)
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    for results, kind in re.findall(rf"= (.*) ({kinds})(?:-start)?\(", compiled.as_text()):
        found[kind] += [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", results)]
    return {kind: sorted(sizes) for kind, sizes in found.items()}


def check(problem, layer, mesh, specs, expected_collectives=None, more_routings=()):
    step = jax.jit(with_gradients(layer)).lower(*place(problem, mesh, specs)).compile()
    for name, case in (routings(problem) | dict(more_routings)).items():
        arguments = place(case, mesh, specs)
        result = step(*arguments)
        assert_matches_oracle(case, result, name)
    if expected_collectives is not None:
        assert collectives(step) == {kind: sorted(sizes) for kind, sizes in expected_collectives.items()}
    if mesh.explicit_axes:
        for actual, like in zip(jax.tree.leaves(result), jax.tree.leaves((arguments[2], arguments[0])), strict=True):
            assert actual.sharding.is_equivalent_to(like.sharding, like.ndim)


def mapped_layer(problem, mesh, specs, check_vma=True, **options):
    return jax.shard_map(
        problem.layer(**options), mesh=mesh, in_specs=specs[:2], out_specs=specs[2], check_vma=check_vma
    )
