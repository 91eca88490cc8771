"""The products under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from product_oracle import DIFFERENTIABLE, assert_close, assert_matches_oracle, differentiated, oracle
from product_problems import Problem

import jax_cutlass as jc

EVERYTHING = Problem(48, 16, 24, 3, "gather scatter row_scale bias alpha c beta offset")
PLAIN = Problem(48, 16, 24, 3)


def launches(function, *args):
    return [call.op for call in jc.explain(function, *args)]


def small_integers(*shapes, dtype=jnp.bfloat16):
    """Arrays whose products are exact in any dtype."""
    rng = np.random.default_rng(0)
    return [rng.integers(-1, 2, shape).astype(dtype) for shape in shapes]


def batch_of(problem, mapped):
    """Three problems that differ only in the `mapped` arrays, and the arguments and axes that give them to vmap."""
    draws = [problem.draw(style, seed) for seed, style in enumerate(("ragged", "wild", "full"))]
    draws = jax.tree.map(lambda array: np.where(array == array, array, np.ones_like(array)), draws)
    problems = [(draws[0][0] | {name: arrays[name] for name in mapped}, dy) for arrays, dy in draws]
    stacked = draws[0][0] | {name: np.stack([arrays[name] for arrays, _ in draws], -1) for name in mapped}
    axes = {name: -1 if name in mapped else None for name in stacked}
    return problems, (stacked, np.stack([dy for _, dy in draws])), (axes, 0)


def check_vmap(problem, mapped, implementation):
    problems, arguments, axes = batch_of(problem, mapped)
    function = differentiated(**problem.options, implementation=implementation)
    got = jax.device_get(jax.jit(jax.vmap(function, axes))(*arguments))
    for i, (arrays, dy) in enumerate(problems):
        assert_matches_oracle({name: value[i] for name, value in got.items()}, arrays, dy, **problem.options)


@pytest.mark.parametrize("mapped", ["x", "w", "group_sizes"])
def test_vmap_over_one_operand(mapped, implementation):
    check_vmap(PLAIN, [mapped], implementation)


@pytest.mark.parametrize(
    "mapped",
    [
        "gather alpha beta",
        "scatter row_scale c group_offset",
        "bias",
        "x w group_sizes gather scatter row_scale bias alpha c beta group_offset",
    ],
)
def test_vmap_over_options(mapped):
    check_vmap(EVERYTHING, mapped.split(), "xla")


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_vmap_is_one_launch(axes):
    arguments = [*small_integers((8, 4), (2, 4, 6)), np.array([3, 4])]
    arguments = [array if axis is None else np.stack([array] * 5) for array, axis in zip(arguments, axes, strict=True)]
    mapped = jax.vmap(jc.grouped_matmul, axes)
    (call,) = jc.explain(mapped, *arguments)
    assert "gather=int32[40]" in call.shapes


def test_vmap_of_nothing_and_of_vmap():
    x, w = small_integers((2, 3, 8, 4), (3, 2, 4, 6))
    product = functools.partial(jc.grouped_matmul, group_sizes=np.array([3, 5]))
    nested = jax.jit(jax.vmap(jax.vmap(product), (0, None)))
    assert_close(nested(x, w), np.einsum("abmk,bmkn->abmn", np.float64(x), np.float64(w[:, [0] * 3 + [1] * 5])))
    assert nested(x[:0], w).shape == (0, 3, 8, 6)


def test_jacrev(implementation):
    x, w = small_integers((5, 8), (2, 8, 8))
    product = functools.partial(jc.grouped_matmul, group_sizes=np.array([1, 3]), implementation=implementation)
    by_x, by_w = jax.jit(jax.jacrev(product, (0, 1)))(x, w)
    member = np.array([[1, 0], [0, 1], [0, 1], [0, 1], [0, 0]])
    assert_close(by_x, np.einsum("ij,ig,gkn->injk", np.eye(5), member, np.float64(w)))
    assert_close(by_w, np.einsum("ig,ik,np->ingkp", member, np.float64(x), np.eye(8)))


def test_gradient_of_gradient(implementation):
    x, w, dy, u, v = small_integers((40, 16), (3, 16, 24), (40, 24), (40, 16), (3, 16, 24))
    arrays = {"group_sizes": np.array([7, 0, 30]), "gather": np.arange(40)[::-1] // 2}

    def product(x, w):
        return jc.grouped_matmul(x, w, **arrays, implementation=implementation)

    def gradients_along(x, w, dy):
        dx, dw = jax.vjp(product, x, w)[1](dy)
        return (dx * u).sum() + (dw * v).sum()

    got = jax.jit(jax.grad(gradients_along, (0, 1, 2)))(x, w, dy)
    with_u, with_v = oracle(arrays | {"x": u, "w": w}, dy), oracle(arrays | {"x": x, "w": v}, dy)
    for value, want in zip(got, (with_v["x"], with_u["w"], with_u["y"] + with_v["y"]), strict=True):
        assert_close(value, want)


def test_second_derivatives_match_differences():
    problem = Problem(12, 3, 4, 2, f"{EVERYTHING.features} fp32 transposed")
    arrays, _ = problem.draw("full")
    floats = {name: np.nan_to_num(arrays.pop(name), nan=1).astype(np.float64) for name in DIFFERENTIABLE}
    options = problem.options | {"out_dtype": None}
    with jax.enable_x64():
        product = jax.jit(lambda floats: jc.grouped_matmul(**floats, **arrays, **options))
        check_grads(product, (jax.tree.map(jnp.asarray, floats),), order=2, modes=["rev"])


def test_the_backward_pass_is_two_launches():
    arrays, dy = Problem(48, 16, 24, 3, "gather unique").draw("full")
    assert sorted(launches(differentiated(num_rows=len(dy)), arrays, dy)) == [
        *["grouped_product"] * 2,
        "weight_gradient",
    ]


def test_scan_over_layers(implementation):
    x, layers = small_integers((24, 8), (2, 2, 8, 8))
    sizes = np.array([[10, 14], [20, 1]])

    def loss(x, layers):
        def layer(x, parameters):
            return jc.grouped_matmul(x, *parameters, implementation=implementation), None

        return jax.lax.scan(layer, x, (layers, sizes))[0].sum(dtype=jnp.float32)

    first = {"x": x, "w": layers[0], "group_sizes": sizes[0]}
    second = oracle({"x": oracle(first, x)["y"], "w": layers[1], "group_sizes": sizes[1]}, np.ones(x.shape))
    first = oracle(first, second["x"])
    dx, dw = jax.jit(jax.grad(loss, (0, 1)))(x, layers)
    assert_close(dx, first["x"])
    assert_close(dw, np.stack([first["w"], second["w"]]))


@pytest.mark.parametrize(("policy", "forward_calls"), [(None, 2), (jc.products_saveable, 1)])
def test_the_policy_keeps_the_product(policy, forward_calls):
    x, w = small_integers((8, 4), (2, 4, 6))

    def loss(w):
        return jnp.sin(jc.grouped_matmul(x, w, np.array([3, 4]))).sum()

    saving = jax.value_and_grad(jax.checkpoint(loss, policy=policy))
    assert launches(saving, w).count("grouped_product") == forward_calls
    assert_close(jax.jit(saving)(w)[1], jax.jit(jax.grad(loss))(w))


def test_the_policy_keeps_xla_dots():
    function = jax.value_and_grad(jax.checkpoint(lambda a: jnp.sin(a @ np.eye(4)).sum(), policy=jc.products_saveable))
    assert str(jax.make_jaxpr(function)(np.eye(4))).count("dot_general") == 2


def test_eager_calls(implementation):
    x, w, dy = small_integers((8, 8), (2, 8, 8), (8, 8))
    y, pull = jax.vjp(lambda x, w: jc.grouped_matmul(x, w, [3, 4], implementation=implementation), x, w)
    assert_matches_oracle(
        dict(zip("yxw", (y, *pull(dy)), strict=True)), {"x": x, "w": w, "group_sizes": np.array([3, 4])}, dy
    )


def test_without_jit():
    arrays, dy = PLAIN.draw("ragged")
    with jax.disable_jit():
        assert_matches_oracle(differentiated()(arrays, dy), arrays, dy)


def test_eval_shape_needs_no_device():
    x, w = jax.ShapeDtypeStruct((2**20, 64), jnp.float16), jax.ShapeDtypeStruct((8, 48, 64), jnp.float16)
    sizes, index = jax.ShapeDtypeStruct((8,), jnp.int32), jax.ShapeDtypeStruct((2**20,), jnp.int16)
    product = functools.partial(jc.grouped_matmul, num_rows=7, out_dtype=jnp.float32, implementation="cutlass")
    y = jax.eval_shape(functools.partial(product, transpose_w=True), x, w, sizes, scatter=index)
    assert (y.shape, y.dtype) == ((7, 48), jnp.float32)
    with pytest.raises(ValueError, match="Did you mean transpose_w=True"):
        jax.eval_shape(product, x, w, sizes, scatter=index)


def test_new_values_do_not_recompile():
    traces = []

    @jax.jit
    def product(arrays):
        traces.append(None)
        return jc.grouped_matmul(**arrays, **EVERYTHING.options)

    for style in ("full", "wild"):
        arrays, dy = EVERYTHING.draw(style)
        assert_matches_oracle({"y": product(arrays)}, arrays, dy)
    assert len(traces) == 1
