"""What only a training step with many rows to an expert does: quantize beside a product, and copy gathered rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import assert_all_close, assert_same_bits, make_problem, oracle, specs_for, with_gradients
from product_lowering import custom_calls, operations_of

import jax_cutlass as jc
from jax_cutlass._cuda import this_gpu
from jax_cutlass._cuda.plans import persistent
from jax_cutlass._cuda.plans.gpu import forced_family

IMPLEMENTATIONS = ["xla", pytest.param("cutlass", marks=[pytest.mark.gpu, pytest.mark.simulated])]


@pytest.fixture(autouse=True)
def on_hopper():
    if not this_gpu().has_wgmma:
        pytest.skip("needs Hopper")
    with forced_family("large"):
        yield


def busy_problem():
    return make_problem(tokens=(400,), h=136, i=144, e=2, top_k=2, pair=True)


def calls_of(function, *args):
    return [operations_of(call) for call in custom_calls(function, *args)]


def fp8_step(problem, transform=lambda layer: layer, **options):
    return with_gradients(transform(problem.layer(quantize="fp8", **options)))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("masters_transposed", [False, True])
def test_quantizing_beside_the_product_changes_no_bit(implementation, masters_transposed, monkeypatch, poison_memory):
    problem = busy_problem()
    if masters_transposed:
        for name in ("w_in", "w_out"):
            problem.inputs[name] = jax.tree.map(lambda w: np.float32(w).mT.copy(), problem.inputs[name])

    def run(is_beside):
        assert (["product", "quantize"] in calls_of(fp8_step(problem, **options), *problem.arguments)) == is_beside
        poison_memory()
        return jax.jit(fp8_step(problem, implementation=implementation, **options))(*problem.arguments)

    options = {"transpose_w": masters_transposed}
    beside = run(True)
    monkeypatch.setattr(persistent, "_BUSY_ROWS", 10**6)
    jax.clear_caches()
    assert_same_bits(beside, run(False))
    jax.clear_caches()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layers", "sizes"),
    [
        (2, {"tokens": (384,), "h": 128, "i": 128, "e": 1, "top_k": 1}),
        pytest.param(3, {"tokens": (1024,), "h": 512, "i": 1024, "e": 4, "top_k": 2}, marks=pytest.mark.not_simulated),
    ],
    ids=["small", "large"],
)
def test_a_donated_scan_over_layers_gives_the_unrolled_steps_bits(layers, sizes, poison_memory):
    """In the scan, the kernel beside the product reads a slice of the stack, and XLA keeps its results in another."""
    problems = [make_problem(**sizes, seed=seed) for seed in range(layers)]
    own = [{name: problem.inputs[name] for name in ("w_in", "w_out")} for problem in problems]
    (inputs, ids, dy), moe = problems[0].arguments, problems[0].layer(quantize="fp8", implementation="cutlass")

    def layer(x, weights):
        return moe(inputs | weights | {"x": x}, ids)

    def scanned(x, stack):
        return jax.lax.scan(lambda x, weights: (layer(x, weights), None), x, stack)[0]

    def step(model, x, weights):
        y, pull = jax.vjp(model, x, weights)
        dx, gradients = pull(dy)
        return y, dx, jax.tree.map(jnp.subtract, weights, gradients)

    def run(model, weights, **options):
        function, arguments = functools.partial(step, model), jax.device_put((inputs["x"], weights))
        assert ["product", "quantize"] in calls_of(function, *arguments)
        poison_memory()
        return jax.device_get(jax.jit(function, **options)(*arguments))

    def stacked(by_layer):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *by_layer)

    y, dx, updated = run(lambda x, weights: functools.reduce(layer, weights, x), own)
    for new, old in zip(jax.tree.leaves(updated), jax.tree.leaves(own), strict=True):
        assert np.isfinite(np.float32(new)).all()
        assert (new != old).mean() > 0.5
    assert_same_bits(run(scanned, stacked(own), donate_argnums=(0, 1)), (y, dx, stacked(updated)))


@pytest.mark.parametrize(
    ("policy", "pairs", "alone"),
    [
        (None, 2, 0),
        (jc.products_saveable, 1, 1),
        (jax.checkpoint_policies.save_only_these_names("moe_preactivation"), 1, 1),
    ],
    ids=["recompute", "save", "preactivation"],
)
def test_a_saved_preactivation_leaves_only_the_quantizing_to_repeat(policy, pairs, alone):
    problem = busy_problem()
    step = fp8_step(problem, lambda layer: jax.checkpoint(layer, policy=policy))
    calls = jc.explain(step, *problem.arguments)
    assert [call.op for call in calls].count("activated_product") == pairs
    assert sum(call.op == "quantize" and "[2,144,136]" in call.shapes for call in calls) == alone
    assert_same_bits(jax.jit(step)(*problem.arguments), jax.jit(fp8_step(problem))(*problem.arguments))


def test_a_mapped_step_quantizes_shared_weights_once():
    problem = busy_problem()
    inputs, ids, dy = problem.arguments

    def step(x):
        return fp8_step(problem)(inputs | {"x": x}, ids, dy)

    xs = np.stack([inputs["x"], -inputs["x"]])
    assert sum(call.shapes == "a=bfloat16[2,144,136]" for call in jc.explain(jax.vmap(step), xs)) == 1
    second = jax.tree.map(lambda a: a[1], jax.jit(jax.vmap(step))(xs))
    assert_all_close(second, jax.tree.map(np.float64, jax.jit(step)(xs[1])), jnp.bfloat16, epsilons=4)


def test_a_second_derivative_passes_by_the_weights():
    problem = busy_problem()

    def curvature(quantize):
        def loss(x):
            y = problem.layer(quantize=quantize)(problem.inputs | {"x": x}, problem.expert_ids)
            return jnp.square(y.astype(jnp.float32)).sum()

        return np.float32(jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (problem.dy,))[1])(problem.inputs["x"]))

    got, want = curvature("fp8"), curvature(None)
    assert np.linalg.norm(got - want) < 0.12 * np.linalg.norm(want)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_wide_weight_gradients_read_copied_rows(implementation, poison_memory):
    problem = make_problem(tokens=(200,), h=8, i=5000, e=1, top_k=2, pair=True)
    problem.expert_ids[::7, 1] = problem.expert_ids[3] = -1
    step, want = with_gradients(problem.layer(implementation=implementation)), oracle(problem)
    calls = custom_calls(with_gradients(problem.layer()), *problem.arguments)
    assert ["_index:" in call for call in calls if operations_of(call) == ["weight_gradient"]] == [False] * 3
    problem.inputs["x"][3] = problem.dy[3] = np.nan  # This token has no slot.
    poison_memory()
    gradients = jax.jit(step)(*problem.arguments)[1]
    for name in ("w_in", "w_out"):
        assert_all_close(gradients[name], want[1][name], jnp.bfloat16, epsilons=4)


def test_a_scanned_step_with_sharded_tokens_matches_the_plain_one():
    problem = make_problem(tokens=(800,), h=136, i=144, e=2, top_k=2, pair=True)
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
    specs = specs_for(problem, tokens="a")
    sharded = jax.tree.map(lambda a, spec: jax.device_put(a, jax.NamedSharding(mesh, spec)), problem.arguments, specs)

    def scanned(layer):
        def run(inputs, ids):
            body = jax.checkpoint(lambda x, _: (layer(inputs | {"x": x}, ids), None), policy=jc.products_saveable)
            return jax.lax.scan(body, inputs["x"], length=1)[0]

        return run

    step = fp8_step(problem, scanned, implementation="xla")
    assert ["product", "quantize"] in calls_of(fp8_step(problem, scanned), *sharded)
    want = jax.tree.map(np.float64, jax.jit(fp8_step(problem, implementation="xla"))(*problem.arguments))
    assert_all_close(jax.jit(step)(*sharded), want, jnp.bfloat16, epsilons=4)
