"""A layer's products leave the rows of masked slots unwritten, so nothing may depend on what those hold."""

import jax
import jax.numpy as jnp
import pytest
from moe_oracle import assert_all_close, assert_same_bits, make_problem, routings
from product_lowering import custom_calls

from jax_cutlass._cuda.plans.gpu import forced_family
from jax_cutlass._rules.products.activated import ActivatedProduct, ActivationGradient
from jax_cutlass._rules.products.grouped import GroupedProduct


def gradient(layer):
    return jax.grad(lambda inputs: jnp.sin(layer(inputs).astype(jnp.float32)).sum())


def penalty_gradient(layer):
    return jax.grad(lambda inputs: sum(jnp.float32(d).sum() for d in gradient(layer)(inputs).values()))


def mapped_gradient(layer):
    def of_x(inputs):
        return jax.vmap(lambda x: gradient(layer)(inputs | {"x": x}))(jnp.stack([inputs["x"], -inputs["x"]]))

    return of_x


TRANSFORMS = {
    "gradient": gradient,
    "tangent": lambda layer: lambda inputs: jax.jvp(layer, (inputs,), (inputs,)),
    "second order": penalty_gradient,
    "mapped gradient": mapped_gradient,
}
PROBLEM = routings(make_problem(bias=True))["sentinel ids"]


def transformed(name, **options):
    return jax.jit(TRANSFORMS[name](lambda inputs: PROBLEM.layer(**options)(inputs, PROBLEM.expert_ids)))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_nan_in_those_rows_changes_nothing(name, monkeypatch):
    expected, poisoned = transformed(name)(PROBLEM.inputs), []

    def with_nan(portable):
        def run(self, operands):
            results = portable(self, operands)
            if not self.skips_tail or operands.scatter is not None:
                return results
            poisoned.append(self.name)
            is_live = jnp.arange(operands.m) < operands.group_sizes.sum()
            return jax.tree.map(lambda a: jnp.where(is_live.reshape(-1, *[1] * (a.ndim - 1)), a, jnp.nan), results)

        return run

    for kind in (GroupedProduct, ActivatedProduct, ActivationGradient):
        monkeypatch.setattr(kind, "portable", with_nan(kind.portable))
    actual = transformed(name)(PROBLEM.inputs)
    assert "activated_product" in poisoned
    assert_same_bits(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_large_kernels_agree_on_poisoned_memory(name, poison_memory):
    expected = jax.device_get(transformed(name, implementation="xla")(PROBLEM.inputs))
    poison_memory()
    with forced_family("large"):
        actual = transformed(name, implementation="cutlass")(PROBLEM.inputs)
    # Whole arrays, since a second derivative's rows are differences of rounded terms.
    assert_all_close(*(jax.tree.map(jnp.ravel, tree) for tree in (actual, expected)), jnp.bfloat16, epsilons=4)


@pytest.mark.parametrize(("debug_nans", "skipping"), [(False, 4), (True, 0)])
def test_the_rows_are_written_for_jaxs_own_checks(debug_nans, skipping):
    with jax.debug_nans(debug_nans):
        calls = custom_calls(transformed("gradient"), PROBLEM.inputs)
    assert sum("skips_tail" in call for call in calls) == skipping
