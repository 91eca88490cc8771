"""What `accumulate_gradients` should give, and what its traced loop does."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxprs_in_params

import jax_cutlass as jc
from jax_cutlass._formats import halves

BF16, F32 = jnp.bfloat16, jnp.float32


def normal(seed, *shape, dtype=F32):
    """Matrices are scaled so that a product keeps the size of its rows."""
    values = np.random.default_rng(seed).standard_normal(shape)
    return jnp.asarray(values * (shape[-2] ** -0.5 if dtype == F32 and len(shape) > 1 else 1), dtype)


def energy(y):
    return jnp.square(y.astype(F32)).mean()


def by_hand(loss, params, microbatches, *args, has_aux=False):
    """Runs each microbatch on its own, and sums the gradients in float64."""
    run, count = jax.jit(jax.value_and_grad(loss, has_aux=has_aux)), len(jax.tree.leaves(microbatches)[0])
    values, gradients = zip(
        *(run(params, jax.tree.map(lambda a, i=i: a[i], microbatches), *args) for i in range(count)), strict=True
    )
    return jax.tree.map(lambda *a: np.stack(a), *values), jax.tree.map(lambda *a: np.float64(a).sum(0), *gradients)


def assert_close(found, expected, tolerance):
    """Each row is compared on its own, so that a lost part of a gradient cannot hide among the others."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape, path
        a, b = (np.atleast_1d(np.float64(each)) for each in (a, b))
        errors, sizes = np.linalg.norm(a - b, axis=-1), np.linalg.norm(b, axis=-1)
        assert np.all(errors <= tolerance * (sizes + sizes.mean() / 10)), (path, np.max(errors / sizes.mean()))


def check(loss, where, params, microbatches, *args, tolerance=1e-2, has_aux=False):
    """Compares a step with `by_hand`, and returns its `Loop`."""
    traced = jax.jit(jc.accumulate_gradients(loss, where, has_aux=has_aux)).trace(params, microbatches, *args)
    values, gradients = traced.lower().compile()(params, microbatches, *args)
    assert_close((values, gradients), by_hand(loss, params, microbatches, *args, has_aux=has_aux), tolerance)
    for gradient, leaf in zip(jax.tree.leaves(gradients), jax.tree.leaves(params), strict=True):
        assert (gradient.dtype, jax.typeof(gradient).sharding.spec) == (F32, jax.typeof(leaf).sharding.spec)
    return Loop(traced.jaxpr)


def equations(jaxpr, *, rare=True):
    """The loops that `rare` admits are an exchange's further rounds."""
    for equation in jaxpr.eqns:
        yield equation
        if rare or equation.primitive.name != "while":
            for inner in jaxprs_in_params(equation.params):
                yield from equations(inner, rare=rare)


def quantizes_weights(op):
    return getattr(getattr(op, "second", op), "block", None) == (128, 128)


class Loop:
    """The live equations of the loop over the microbatches."""

    def __init__(self, step):
        live = jax.interpreters.partial_eval.dce_jaxpr(step.jaxpr, [True] * len(step.jaxpr.outvars))[0]
        self.scan = next(each for each in equations(live) if each.primitive is lax.scan_p)
        (body,) = jaxprs_in_params(self.scan.params)
        self.equations = list(equations(body, rare=False))
        self.ops = [
            (each.params["op"], each.params["tree"].unflatten(atom.aval for atom in each.invars))
            for each in self.equations
            if each.primitive.name == "jax_cutlass"
        ]

    def named(self, *primitives):
        return [each for each in self.equations if each.primitive.name in primitives]

    def assert_in_place(self):
        """Every weight gradient has a `c`, and no product is left to round or quantize a master weight."""
        gradients = [operands for op, operands in self.ops if op.name == "weight_gradient" and operands.a.dtype != F32]
        assert gradients and all(operands.c is not None for operands in gradients)
        for op, operands in self.ops:
            assert op.name != "moe" and not quantizes_weights(op)
            if hasattr(operands, "w") and (op.quantize or getattr(operands.x, "dtype", None) != F32):
                assert not any(getattr(w, "dtype", None) == F32 for w in halves(operands.w))
        return self

    def assert_casts_nothing_like(self, *weights):
        shapes = {shape for w in jax.tree.leaves(weights) for shape in (w.shape[-2:], w.shape[:-3:-1])}
        casts = [each for each in self.named("convert_element_type") if each.outvars[0].aval.dtype.itemsize == 2]
        assert [each for each in casts if each.outvars[0].aval.shape[-2:] in shapes] == []
        return self
