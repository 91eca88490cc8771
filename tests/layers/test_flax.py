"""The Flax layers: their parameters, their values, and Flax's transformations."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, traverse_util
from moe_oracle import Problem, assert_all_close, assert_same_bits, interleaved_swiglu, oracle

import jax_cutlass as jc

X = np.random.default_rng(0).normal(size=(2, 6, 16)).astype(np.float32)
ROWS, SIZES = X.reshape(12, 16), np.array([5, 0, 7], np.int32)
NOISE = jax.nn.initializers.normal(0.5)

EXPERTS = {"router/kernel": (16, 4), "up/kernel": (4, 16, 8), "down/kernel": (4, 8, 16)}
# Checkpoints hold these names and shapes, so none may ever change.
LAYERS = {
    "linear": ("Linear", (16, 8), {}, {"kernel": (16, 8), "bias": (8,)}),
    "linear, no bias": ("Linear", (16, 8), {"use_bias": False}, {"kernel": (16, 8)}),
    "grouped": ("GroupedLinear", (3, 16, 8), {}, {"kernel": (3, 16, 8), "bias": (3, 8)}),
    "moe": ("MoE", (16, 8, 4, 2), {}, EXPERTS | {"gate/kernel": (4, 16, 8)}),
    "moe, ungated": ("MoE", (16, 8, 4, 2), {"activation": "gelu"}, EXPERTS),
    "moe, gated shared expert": (
        "MoE",
        (16, 8, 4, 2),
        {"shared_features": 24, "use_shared_gate": True, "activation": "relu2"},
        EXPERTS | {"shared/up/kernel": (16, 24), "shared/down/kernel": (24, 16), "shared_gate/kernel": (16, 1)},
    ),
    "moe, shared expert and biases": (
        "MoE",
        (16, 8, 4, 2),
        {"shared_features": 24, "use_bias": True},
        EXPERTS
        | {"gate/kernel": (4, 16, 8), "router/bias": (4,), "gate/bias": (4, 8), "up/bias": (4, 8), "down/bias": (4, 16)}
        | {"shared/gate/kernel": (16, 24), "shared/up/kernel": (16, 24), "shared/down/kernel": (24, 16)}
        | {"shared/gate/bias": (24,), "shared/up/bias": (24,), "shared/down/bias": (16,)},
    ),
}


def parameters(layer):
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


def shapes(tree):
    return {path: leaf.shape for path, leaf in traverse_util.flatten_dict(tree, sep="/").items()}


def make_moe(**options):
    return jc.flax.MoE(16, 8, 4, 2, **{"rngs": nnx.Rngs(0)} | options)


@nnx.jit
def call(layer, *inputs):
    return layer(*inputs)


@pytest.mark.parametrize(("name", "sizes", "options", "expected"), LAYERS.values(), ids=LAYERS)
def test_twins_have_the_pinned_parameters_and_give_the_same_result(name, sizes, options, expected):
    inputs = (ROWS, SIZES) if name == "GroupedLinear" else (X,)
    layer = getattr(jc.flax, name)(*sizes, **options, bias_init=NOISE, rngs=nnx.Rngs(0))
    twin = getattr(jc.flax.linen, name)(*sizes, **options)
    variables = jax.eval_shape(twin.init, jax.random.key(0), *inputs)
    assert list(variables) == ["params"]
    assert shapes(nnx.to_pure_dict(nnx.state(layer))) == shapes(variables["params"]) == expected
    assert_same_bits(jax.jit(twin.apply)({"params": parameters(layer)}, *inputs), call(layer, *inputs))


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_linear_replaces_flaxs_own(dtype):
    ours, theirs = (
        kind(16, 8, dtype=dtype, bias_init=NOISE, rngs=nnx.Rngs(0)) for kind in (jc.flax.Linear, nnx.Linear)
    )
    assert_same_bits(parameters(ours), parameters(theirs))
    assert ours(X).dtype == theirs(X).dtype
    assert_all_close(ours(X), theirs(X), dtype or np.float32)

    key = jax.random.key(0)
    assert_same_bits(jc.flax.linen.Linear(16, 8).init(key, X), linen.Dense(8).init(key, X))


def test_grouped_linear_passes_options_to_the_product():
    layer = jc.flax.GroupedLinear(3, 16, 8, bias_init=NOISE, rngs=nnx.Rngs(0))
    gather, groups = np.arange(12)[::-1], np.repeat(np.arange(3), SIZES)
    kernel, bias = (np.asarray(parameter[...], np.float64) for parameter in (layer.kernel, layer.bias))
    expected = 2 * (np.einsum("mk,mkn->mn", ROWS[gather], kernel[groups]) + bias[groups])
    assert_all_close(layer(ROWS, SIZES, gather=gather, alpha=2.0), expected, np.float32)


@pytest.mark.parametrize("init", [None, jax.nn.initializers.lecun_normal(batch_axis=0)], ids=["default", "batched"])
def test_the_expert_axis_is_no_fan_in(init):
    options = {"kernel_init": init} if init else {}
    layer = jc.flax.MoE(64, 256, 16, 2, shared_features=256, **options, rngs=nnx.Rngs(0))
    for path, kernel in traverse_util.flatten_dict(parameters(layer)).items():
        assert np.std(kernel) == pytest.approx(kernel.shape[-2] ** -0.5, rel=0.1), path
    assert not np.array_equal(layer.up.kernel[0], layer.up.kernel[1])
    assert not np.array_equal(layer.up.kernel[...], layer.gate.kernel[...])


def expected_moe(layer, x):
    """The output, the balance loss and the group sizes, in float64."""
    p = jax.tree.map(lambda a: np.asarray(a, np.float64), parameters(layer))
    logits = x.astype(np.float64) @ p["router"]["kernel"] + p["router"].get("bias", 0)
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    ids = np.argsort(-probabilities)[..., : layer.top_k]
    gates = np.take_along_axis(probabilities, ids, -1)
    if layer.normalize_gates:
        gates /= gates.sum(-1, keepdims=True)

    def experts(p, ids, gates):
        inward = [p[name] for name in ("gate", "up") if name in p]
        inputs = {"x": x, "gates": gates, "w_in": tuple(q["kernel"] for q in inward), "w_out": p["down"]["kernel"]}
        if layer.use_bias:
            inputs |= {"bias_in": tuple(q["bias"] for q in inward), "bias_out": p["down"]["bias"]}
        inputs |= {name: inputs[name][0] for name in ("w_in", "bias_in") if len(inputs.get(name, ())) == 1}
        return oracle(Problem(inputs, ids, x, layer.activation))[0]

    y = experts(p, ids, gates)
    if "shared" in p:
        y += experts(jax.tree.map(lambda a: a[None], p["shared"]), 0 * ids[..., :1], np.ones_like(gates[..., :1]))
    sizes = np.bincount(ids.ravel(), minlength=layer.num_experts)
    return y, layer.num_experts * (sizes / ids.size) @ probabilities.reshape(-1, layer.num_experts).mean(0), sizes


def check_moe(layer, dtype):
    y, aux = nnx.jit(lambda layer: layer(X, return_aux=True))(layer)
    expected, balance_loss, sizes = expected_moe(layer, X)
    assert (y.dtype, aux.balance_loss.dtype, aux.group_sizes.dtype) == (dtype, jnp.float32, jnp.int32)
    np.testing.assert_array_equal(aux.group_sizes, sizes)
    np.testing.assert_allclose(aux.balance_loss, balance_loss, rtol=1e-3)
    assert_all_close(y, expected, dtype, epsilons=4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize_gates": False, "activation": "relu"},
        {"activation": interleaved_swiglu, "shared_features": 8},
        {"activation": jc.SwiGLU(None, 1.702, 1), "shared_features": 8},
        {"activation": "relu2"},
    ],
    ids=["default", "unnormalised", "callable", "SwiGLU", "relu2"],
)
def test_moe_matches_the_oracle(options):
    check_moe(make_moe(**options), jnp.float32)


def test_moe_with_float32_parameters_computes_in_bfloat16(implementation):
    options = {"shared_features": 24, "use_bias": True, "bias_init": NOISE, "implementation": implementation}
    check_moe(make_moe(dtype=jnp.bfloat16, **options), jnp.bfloat16)


@pytest.mark.parametrize("name", ["grouped", "moe, shared expert and biases"])
def test_float32_parameters_reach_the_kernels_and_get_float32_gradients(name):
    name, sizes, options, _ = LAYERS[name]
    inputs = (ROWS, SIZES) if name == "GroupedLinear" else (X,)
    layer = nnx.eval_shape(lambda: getattr(jc.flax, name)(*sizes, **options, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    step = jax.jit(jax.grad(lambda layer: layer(*inputs).astype(jnp.float32).sum())).trace(layer)
    assert {leaf.dtype for leaf in jax.tree.leaves(step.out_info)} == {jnp.dtype(jnp.float32)}
    # A call that fell back would warn, which is an error here.
    assert "weight_gradient" in step.lower(lowering_platforms=("cuda",)).as_text()


def test_the_balance_loss_is_one_for_a_uniform_router_and_trains_only_the_router():
    layer = make_moe()
    gradients = nnx.jit(nnx.grad(lambda layer: layer(X, return_aux=True)[1].balance_loss))(layer)
    assert [name for name, gradient in gradients.items() if gradient["kernel"][...].any()] == ["router"]
    layer.router.kernel[...] = jnp.zeros((16, 4))
    assert layer(X, return_aux=True)[1].balance_loss == pytest.approx(1)


def test_no_tokens():
    y, aux = nnx.jit(lambda layer: layer(X[:0], return_aux=True))(make_moe())
    assert y.shape == (0, 6, 16) and aux.balance_loss == 0 and not aux.group_sizes.any()


def test_scan_over_rematerialised_layers_matches_a_loop():
    stack = nnx.vmap(lambda key: make_moe(activation="silu", rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))

    def scanned(stack):
        block = nnx.remat(lambda x, layer: x + layer(x), policy=jc.products_saveable)
        return nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(jnp.asarray(X), stack).sum()

    def looped(stack):
        x = X
        for index in range(2):
            x = x + jax.tree.map(lambda a, index=index: a[index], stack)(x)
        return x.sum()

    assert_all_close(nnx.jit(nnx.grad(scanned))(stack), jax.tree.leaves(nnx.jit(nnx.grad(looped))(stack)), np.float32)


def test_linen_scan_and_remat():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + jc.flax.linen.MoE(16, 8, 4, 2, activation="silu", name="moe")(x), None

    stack = linen.scan(linen.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()
    variables = jax.jit(stack.init)(jax.random.key(0), X, None)
    expected = X
    for index in range(2):
        expected, _ = jax.jit(Block().apply)(jax.tree.map(lambda a, index=index: a[index], variables), expected, None)
    assert_all_close(jax.jit(stack.apply)(variables, X, None)[0], expected, np.float32)


def test_trains_with_optax_and_resumes_from_orbax(tmp_path):
    transform = optax.adam(1e-2)

    def create():
        layer = make_moe(dtype=jnp.bfloat16)
        return layer, nnx.Optimizer(layer, transform, wrt=nnx.Param)

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: jnp.square(layer(X).astype(X.dtype) - X).mean())(layer)
        with jax.numpy_dtype_promotion("standard"):  # Optax relies on it.
            optimizer.update(layer, gradients)
        return loss

    trained, restored = create(), create()
    losses = [step(*trained) for _ in range(40)]
    assert losses[-1] < losses[0] / 4

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "checkpoint", nnx.state(trained))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "checkpoint", nnx.state(restored)))
    assert step(*restored) == step(*trained)
    assert_same_bits(nnx.state(restored), nnx.state(trained))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jc.flax.MoE(16, 8, 4, 5, rngs=nnx.Rngs(0)), "top_k is 5"),
        (lambda: make_moe(shared_features=-1), "shared_features is -1"),
        (lambda: make_moe(activation="tanh"), "activation must be one of"),
        (lambda: make_moe()(X[..., :8]), r"last axis must be features \(16\)"),
        (lambda: make_moe(axis_name="experts")(X), "axis_name 'experts' is not bound"),
        (lambda: make_moe(quantize="int2")(X), "quantize"),
        (lambda: make_moe(kernel_init=nnx.with_partitioning(NOISE, ("a", "b"))), "three axis names"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        nnx.eval_shape(build)


def test_flax_is_imported_on_first_use_and_its_absence_is_explained():
    script = "import sys; sys.modules['flax'] = None; import jax_cutlass; print('imported'); jax_cutlass.flax"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "imported\n" and "jax-cutlass[flax]" in result.stderr


def test_a_flax_that_does_not_fit_this_jax_is_explained(tmp_path):
    (tmp_path / "flax").mkdir()
    (tmp_path / "flax/__init__.py").touch()
    (tmp_path / "flax/nnx.py").write_text("from jax.tree_util import _gone")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import jax_cutlass; jax_cutlass.flax"
    message = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert message.startswith(f"ImportError: Flax cannot be imported beside JAX {jax.__version__}")
    assert "'_gone'" in message and "jax-cutlass[flax]" in message
