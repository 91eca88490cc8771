"""Each call inside `moe` on its own, given exact inputs, so that a wrong layer can be traced to one kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import activate, assert_all_close, make_problem, routings

from jax_cutlass._activations import as_activation
from jax_cutlass._core import bind
from jax_cutlass._product import ProductOperands
from jax_cutlass._rules.moe.route import Combine, CombineOperands, Route, RouteOperands, Routes
from jax_cutlass._rules.products.activated import (
    ActivatedProduct,
    ActivationGradient,
)

LAYERS = {
    "one tile": {"tokens": (16,), "h": 64, "i": 64, "e": 1},
    "partial tiles": {"tokens": (333,), "h": 328, "i": 200, "bias": True},
    "pair": {"tokens": (333,), "h": 136, "i": 264, "pair": True, "bias": True, "activation": "geglu"},
    "ungated, float16": {"tokens": (333,), "h": 136, "i": 328, "activation": "silu", "dtype": np.float16},
}
each_layer = pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)


def routed(options):
    """A problem with invalid ids, its routes, and for each expert the slice of its work rows."""
    problem = routings(make_problem(**options))["sentinel ids"]
    ids, e = problem.expert_ids, len(problem.inputs["w_out"])
    keys = np.where((ids >= 0) & (ids < e), ids, e).ravel()
    order, sizes = np.argsort(keys, kind="stable"), np.bincount(keys, minlength=e + 1)[:e]
    position = np.where(keys < e, np.argsort(order), -1).reshape(ids.shape)
    routes = Routes._make(array.astype(np.int32) for array in (order, order // ids.shape[1], position, sizes))
    return problem, routes, [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def exact(halves):
    return np.concatenate(jax.tree.leaves(halves), -1).astype(np.float64)


def run(kernel, operands):
    return jax.jit(functools.partial(bind, kernel))(operands)


@pytest.mark.parametrize("tokens", [16, 3000])
def test_route(implementation, tokens):
    problem, routes, _ = routed({"tokens": (tokens,), "e": 40, "top_k": 3})
    actual = run(Route(implementation=implementation, num_experts=40), RouteOperands(problem.expert_ids))
    for name, expected in reversed(routes._asdict().items()):
        np.testing.assert_array_equal(getattr(actual, name), expected, err_msg=name)


@each_layer
def test_activated_product(implementation, options):
    problem, routes, groups = routed(options)
    x, w_in, bias = (problem.inputs.get(name) for name in ("x", "w_in", "bias_in"))
    pre = np.zeros((len(routes.order), exact(w_in).shape[2]))
    for expert, rows in enumerate(groups):
        pre[rows] = exact(x)[routes.tokens[rows]] @ exact(w_in)[expert] + (0 if bias is None else exact(bias)[expert])
    act = activate(problem.activation, pre)[0]

    operands = ProductOperands(x, w_in, routes.group_sizes, routes.tokens, bias=bias)
    kernel = functools.partial(
        ActivatedProduct,
        implementation=implementation,
        activation=as_activation(problem.activation),
        out_dtype=problem.dy.dtype,
    )
    actual = {"act, pre": run(kernel(keep_preactivation=True), operands)}
    actual["act alone"] = run(kernel(keep_preactivation=False), operands)[0]
    actual["pre alone"] = run(kernel(keep_preactivation=True, keep_activation=False), operands)[1]
    assert_all_close(
        actual, {"act, pre": (act, pre), "act alone": act, "pre alone": pre}, x.dtype, f"groups {groups}", epsilons=1.5
    )


@each_layer
def test_activation_gradient(implementation, options):
    problem, routes, groups = routed(options)
    dy, w_out, live = problem.dy, problem.inputs["w_out"], routes.group_sizes.sum()
    scale = problem.inputs["gates"].ravel()[routes.order]
    pre = np.random.default_rng(2).normal(size=(len(scale), exact(problem.inputs["w_in"]).shape[2])).astype(dy.dtype)
    pre[live:] = 0
    act, pull = activate(problem.activation, exact(pre))
    d_act = np.zeros_like(act)
    for expert, rows in enumerate(groups):
        d_act[rows] = exact(dy)[routes.tokens[rows]] @ exact(w_out)[expert].T
    expected = pull(scale[:, None] * d_act), scale[:, None] * act, (d_act * act).sum(1, keepdims=True)

    scale[live:] = np.nan
    kernel = ActivationGradient(
        implementation=implementation, activation=as_activation(problem.activation), out_dtype=problem.dy.dtype
    )
    operands = ProductOperands(dy, w_out, routes.group_sizes, routes.tokens, row_scale=scale, pre=pre)
    d_pre, scaled_act, d_scale, _ = run(kernel, operands)
    actual = d_pre, scaled_act, np.asarray(d_scale)[:, None]
    assert_all_close(actual, expected, dy.dtype, f"d_pre, scaled_act, d_scale; groups {groups}", epsilons=2)


@pytest.mark.parametrize(("h", "top_k", "gated"), [(8, 1, True), (2888, 1, False), (2888, 8, True), (43, 11, False)])
def test_combine(implementation, h, top_k, gated):
    problem, routes, _ = routed({"tokens": (37,), "top_k": top_k})
    rows = np.random.default_rng(2).normal(size=(len(routes.order), h)).astype(jnp.bfloat16)
    rows[routes.group_sizes.sum() :] = np.nan
    gates = problem.inputs["gates"] if gated else None
    terms = exact(rows)[routes.position] * (gates[..., None] if gated else 1)
    actual = run(
        Combine(implementation=implementation, out_dtype=rows.dtype), CombineOperands(rows, routes.position, gates)
    )
    assert_all_close(actual, np.where(routes.position[..., None] >= 0, terms, 0).sum(1), jnp.bfloat16, epsilons=0.5)
