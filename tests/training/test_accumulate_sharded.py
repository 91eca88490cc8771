"""`accumulate_gradients` on meshes of CPU devices."""

import functools

import jax
import jax.numpy as jnp
import pytest
from accumulation import BF16, F32, Loop, assert_close, by_hand, check, energy, normal, quantizes_weights
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc

LAYERS, E, H, INNER, TOKENS = 2, 4, 256, 256, 32
WHERE = {"gate": True, "up": True, "down": True, "router": False, "norm": False}
BOTH = ("a", "b")


def mesh(kind=AxisType.Explicit):
    return jax.make_mesh((2, 2), BOTH, (kind,) * 2, devices=jax.devices("cpu")[:4])


def specs(experts=None, hidden=None, inner=None):
    wide = P(None, experts, hidden, inner)
    return {"gate": wide, "up": wide, "down": P(None, experts, inner, hidden), "router": P(), "norm": P()}


def problem(weights, tokens):
    shapes = {"gate": (E, H, INNER), "up": (E, H, INNER), "down": (E, INNER, H), "router": (H, E), "norm": (H,)}
    params = {name: normal(seed, LAYERS, *shape) for seed, (name, shape) in enumerate(shapes.items())}
    return jax.device_put(params, weights), jax.device_put(normal(9, 2, TOKENS, H, dtype=BF16), P(None, tokens))


def model(p, x, *, remat=True, gathered=lambda p: p, **options):
    def block(x, p):
        p, h = gathered(p), (x.astype(F32) * p["norm"][None]).astype(BF16)
        gates, ids = jc.Router(p["router"], 2)(h)
        return x + jc.moe(h, (p["gate"], p["up"]), p["down"], ids, gates, **options), None

    return energy(lax.scan(jax.checkpoint(block) if remat else block, x, p)[0])


def all_reduced_matrices(loop):
    avals = [variable.aval for each in loop.named("psum", "psum_invariant") for variable in each.outvars]
    return [aval for aval in avals if aval.size >= H * INNER // 4]


OVERFLOW = {"capacity_factor": 0.3}
LAYOUTS = {
    "data, no checkpoint, fp8": (specs(), BOTH, {"remat": False, "quantize": "fp8"}),
    "data and tensor, fp8": (specs(inner="b"), "a", {"quantize": "fp8"}),
    "data and all-gather": (specs("b"), BOTH, {"exchange": "all_gather", **OVERFLOW}),
    "data and all-to-all, fp8": (specs("b"), BOTH, {"exchange": "all_to_all", "quantize": "fp8", **OVERFLOW}),
    "all-to-all and tensor": (specs("a", inner="b"), "a", {"exchange": "all_to_all", **OVERFLOW}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_explicit_mesh(layout):
    weights, tokens, options = LAYOUTS[layout]
    with jax.set_mesh(mesh()):
        params, x = problem(weights, tokens)
        loop = check(functools.partial(model, **options), WHERE, params, x)
    assert all_reduced_matrices(loop.assert_in_place().assert_casts_nothing_like(params["gate"])) == []


def resharded(p):
    return jax.reshard(p, {name: P() for name in p})


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (specs(hidden="b"), {}),
        (specs(hidden="b"), {"quantize": "fp8"}),
        (specs(hidden=BOTH), {"quantize": "fp8"}),  # A shard ends inside a block.
        (specs(BOTH), {"gathered": resharded, "quantize": "fp8"}),
    ],
)
def test_fsdp(weights, options):
    with jax.set_mesh(mesh()):
        params, x = problem(weights, BOTH)
        loop = check(functools.partial(model, **options), WHERE, params, x)
    sums = [variable.aval for variable in loop.scan.outvars if variable.aval.ndim == 5]
    assert len(sums) == 3 and all(any(aval.sharding.spec.partitions[1:]) for aval in sums)
    if weights["gate"][2] == "b":
        assert all_reduced_matrices(loop) == [] and not any(quantizes_weights(op) for op, _ in loop.ops)
        gathers = [each.outvars[0].aval for each in loop.named("all_gather")]
        assert gathers and all(aval.dtype != F32 or aval.size < H * INNER for aval in gathers)


def test_unmarked_leaves_are_all_reduced_once_too():
    def loss(p, x):
        h = jnp.tanh(x.astype(F32) * p["norm"][0][None]) @ p["router"][1]
        return energy(h)

    with jax.set_mesh(mesh()):
        params, x = problem(specs(), BOTH)
        step = jax.jit(jc.accumulate_gradients(loss, False))
        check(loss, False, params, x)
        text = step.lower(params, x).compile().as_text()
    lines = [line.split(" all-reduce(") for line in text.splitlines() if " all-reduce(" in line]
    in_loop = [shapes for shapes, rest in lines if "/while/" in rest]
    assert len(in_loop) < len(lines) and not any(str(H) in shapes.split("=")[1] for shapes in in_loop)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_loss_that_opens_a_shard_map(kind):
    weights = specs("b") if kind == AxisType.Explicit else specs(BOTH)

    @functools.partial(jax.shard_map, in_specs=(weights, P(BOTH)), out_specs=P())
    def loss(p, x):
        return lax.pmean(model(p, x, axis_name=weights["gate"][1], quantize="fp8"), BOTH)

    with jax.set_mesh(mesh(kind)):
        loop = check(loss, WHERE, *problem(weights, BOTH))
    assert all_reduced_matrices(loop.assert_in_place()) == []


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_step_inside_shard_map(check_vma):
    def loss(p, x):
        return lax.pmean(model(p, x, axis_name="b"), BOTH)

    def mapped(function, tokens):
        return jax.shard_map(function, in_specs=(specs("b"), tokens), out_specs=(P(), specs("b")), check_vma=check_vma)

    with jax.set_mesh(mesh()):
        params, x = problem(specs("b"), BOTH)
        traced = jax.jit(mapped(jc.accumulate_gradients(loss, WHERE), P(None, BOTH))).trace(params, x)
        one = jax.jit(mapped(jax.value_and_grad(loss), P(BOTH)))
        expected = jax.tree.map(jnp.add, one(params, x[0])[1], one(params, x[1])[1])
        assert_close(traced.lower().compile()(params, x)[1], expected, 1e-2)
    assert all_reduced_matrices(Loop(traced.jaxpr).assert_in_place()) == []


def test_dense_products_with_no_current_mesh():
    def loss(p, x):
        h = jc.matmul(x, p["gate"][0, 1], quantize="fp8")
        return energy(jc.matmul(h, p["down"][1, 2].mT, transpose_w=True))

    with jax.set_mesh(mesh()):
        params, x = problem(specs(inner="b"), "a")
    values, gradients = jc.accumulate_gradients(loss, WHERE)(params, x)
    with jax.set_mesh(mesh()):
        assert_close((values, gradients), by_hand(loss, params, x), 1e-2)


@pytest.mark.filterwarnings("ignore:jax_cutlass splits a call's rows")
def test_an_automatic_mesh():
    with jax.set_mesh(mesh(AxisType.Auto)):
        check(functools.partial(model, quantize="fp8"), WHERE, *problem(specs(hidden="b"), BOTH))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_loss_that_changes_the_type_of_the_axes(kind):
    def product(x, w):
        return jc.matmul(x, w[1], quantize="fp8" if kind == AxisType.Auto else None)

    def loss(w, x):
        if kind == AxisType.Auto:
            return energy(jax.sharding.explicit_axes(product, in_sharding=(P("a"), P()))(x, w))
        return energy(jax.sharding.auto_axes(product, out_sharding=P("a"))(x, w))

    with jax.set_mesh(mesh(kind)):
        check(loss, True, jax.device_put(normal(0, 2, H, H), P()), problem(specs(), "a")[1])


def test_a_reduced_weight_keeps_its_unreduced_gradient():
    def loss(w, x):
        return energy(jc.matmul(x, w))

    with jax.set_mesh(mesh()):
        w, x = normal(0, H, E), problem(specs(), "a")[1]
        gradient = jax.jit(jc.accumulate_gradients(loss, True))(jax.reshard(w, P(reduced={"a"})), x)[1]
        assert jax.typeof(gradient).sharding.spec.unreduced == {"a"}
        assert_close(jax.reshard(gradient, P()), by_hand(loss, w, x)[1], 1e-2)


def test_the_microbatches_axis_cannot_be_sharded():
    with jax.set_mesh(mesh()), pytest.raises(ValueError, match="leading axis cannot be sharded"):
        jc.accumulate_gradients(model, WHERE)(problem(specs(), None)[0], jax.device_put(jnp.ones((2, 4, H)), P("a")))
