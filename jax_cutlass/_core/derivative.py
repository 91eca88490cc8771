"""A derivative for kernels that have an equivalent in differentiable operations."""

from collections.abc import Callable
from typing import Any

import jax

from jax_cutlass._core.op import Operands


def value_and_jvp(equivalent: Callable[[Operands], Any], operands: Operands, tangents: Operands) -> tuple[Any, Any]:
    """Returns `jax.jvp`, with respect to the operands whose tangents are not None."""
    tree: Any
    leaves, tree = jax.tree.flatten(operands)
    perturbed = {index: tangent for index, tangent in enumerate(tree.flatten_up_to(tangents)) if tangent is not None}

    def of_perturbed(values: dict[int, jax.Array]) -> Any:
        return equivalent(tree.unflatten(values.get(index, leaf) for index, leaf in enumerate(leaves)))

    return jax.jvp(of_perturbed, ({index: leaves[index] for index in perturbed},), (perturbed,))


def jvp_through(equivalent: Callable[[Operands], Any], operands: Operands, tangents: Operands) -> Any:
    """Serves as `Op.jvp`, by differentiating `equivalent`."""
    return value_and_jvp(equivalent, operands, tangents)[1]


@jax.custom_jvp
def with_derivative_of(value: jax.Array, equivalent: jax.Array) -> jax.Array:
    """Returns `value`, with the derivatives of `equivalent`, which has its type. XLA drops the code for the latter."""
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))
