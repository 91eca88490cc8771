"""Runs a mixture-of-experts problem on several CPU devices."""

import collections
import math
import re

import jax
from jax.sharding import AxisType, NamedSharding
from moe_oracle import assert_matches_oracle, routings, with_gradients


def make_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("a", "b"), axis_types=(axis_type,) * 2, devices=jax.devices("cpu")[:4])


def place(problem, mesh, specs):
    return jax.device_put(problem.arguments, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def collectives(compiled):
    """For each kind of collective in a compiled program, the sorted sizes of its results on one device."""
    found = collections.defaultdict(list)
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    for results, kind in re.findall(rf"= (.*) ({kinds})(?:-start)?\(", compiled.as_text()):
        found[kind] += [math.prod(map(int, shape.split(","))) for shape in re.findall(r"\[([\d,]+)\]", results)]
    return {kind: sorted(sizes) for kind, sizes in found.items()}


def check(problem, layer, mesh, specs, expected_collectives=None):
    step = jax.jit(with_gradients(layer)).lower(*place(problem, mesh, specs)).compile()
    for name, case in routings(problem).items():  # With all tokens on one expert, the other shards get none.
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
