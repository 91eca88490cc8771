"""Keeps intermediate values from overflowing or vanishing in float16. Bfloat16 has float32's range, and needs none."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import DTypeLike

from jax_cutlass._core import Composite, bind
from jax_cutlass._core.derivative import value_and_jvp, with_derivative_of
from jax_cutlass._core.sharding import mesh_of
from jax_cutlass._formats import Quantized
from jax_cutlass._formats.base import exponent_above

_LARGEST_EXPONENT = 15


def needs_widening(x: Any, *others: Any) -> bool:
    """Whether `x` is float16 in a program for several devices, where one's part of a sum may not fit that dtype.

    Such a call takes `widened` operands, so that JAX sums their gradients between devices in float32. The kernel casts
    them back before it multiplies, and XLA drops the pair of casts.
    """
    mesh = mesh_of(*map(jax.typeof, jax.tree.leaves((x, others))))
    return not isinstance(x, Quantized) and x.dtype == jnp.float16 and mesh.size > 1


def widened(tree: Any) -> Any:
    """Returns `tree` with its float16 arrays in float32."""
    return _cast(tree, jnp.float16, jnp.float32)


def unwidened(tree: Any) -> Any:
    """Returns `tree` with its float32 arrays in float16, which they must hold exactly."""
    return _cast(tree, jnp.float32, jnp.float16)


def rounded(weights: Any, dtype: DTypeLike) -> Any:
    """Returns float32 master weights as an `x` of `dtype` multiplies them."""
    return _cast(weights, jnp.float32, dtype) if dtype in (jnp.bfloat16, jnp.float16) else weights


def read_from(narrow: Any, wide: Any) -> Any:
    """Returns `wide`, with its values read from its `unwidened` copy. Only derivatives use `wide` itself."""

    def read(a: Array, b: Array) -> Array:
        return b if a.dtype == b.dtype else with_derivative_of(a.astype(b.dtype), b)

    return jax.tree.map(read, narrow, wide)


def _cast(tree: Any, source: DTypeLike, target: DTypeLike) -> Any:
    def cast(leaf: Any) -> Any:
        if isinstance(leaf, Quantized) or leaf.dtype != source:
            return leaf
        return ShapeDtypeStruct(leaf.shape, target) if isinstance(leaf, ShapeDtypeStruct) else leaf.astype(target)

    return jax.tree.map(cast, tree, is_leaf=lambda leaf: isinstance(leaf, Quantized))


def is_rescaled(source: DTypeLike, dtype: DTypeLike) -> bool:
    """Whether `narrowed` takes more than a cast from `source` to `dtype`."""
    return dtype == jnp.float16 and jnp.dtype(source).itemsize > 1 and source != dtype


def narrowed(values: Array, dtype: DTypeLike) -> tuple[Array, Array | None]:
    """Returns `values / unit` in `dtype`, and the power of two `unit` that makes them fit.

    It is None if a cast will do.
    """
    if not is_rescaled(values.dtype, dtype):
        return values.astype(dtype), None
    values = values.astype(jnp.float32)
    exponent = _exponent(values)
    unit = jnp.ldexp(jnp.float32(1), exponent - jnp.clip(exponent, 0, _LARGEST_EXPONENT))
    return (values / unit).astype(dtype), unit


def _exponent(values: Array) -> Array:
    """Returns `exponent_above(values)`, within the range in which a unit is a normal float32."""
    return jnp.clip(exponent_above(lax.stop_gradient(values)), -100, 127)


def linear_pullback(op: Any, operands: Any, cotangents: Any) -> Any:
    """Returns `op.pull_back(operands, cotangents)` as one operation, which JAX can transpose in turn.

    The unit cancels, so the whole is linear. But JAX transposes step by step, and the unit comes from a maximum.
    """
    leaves, tree = jax.tree.flatten(operands)
    linear = tuple(leaf if isinstance(leaf, ShapeDtypeStruct) else None for leaf in leaves)
    known = tuple(leaf if shape is None else None for leaf, shape in zip(leaves, linear, strict=True))
    pullback = _Pullback(implementation=op.implementation, op=op, tree=tree, linear=linear)
    gradients = bind(pullback, _PullbackOperands(known, cotangents))
    return operands._make(field if jax.tree.leaves(field) else None for field in gradients)


class _PullbackOperands(NamedTuple):
    known: Any
    """The leaves of the kernel's operands, with None for the linear ones."""
    cotangents: Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Pullback(Composite[_PullbackOperands]):
    name = "float16_pullback"

    op: Any
    tree: Any
    linear: tuple[ShapeDtypeStruct | None, ...]
    """For each leaf of the kernel's operands, the shape of its gradient, if it gets one."""
    batches: tuple[tuple[int, _PullbackOperands], ...] = ()
    """The size and the `in_axes` of each vmap around it, outermost first."""

    def results(self, operands: _PullbackOperands) -> Any:
        sizes = tuple(size for size, _ in self.batches)
        return jax.tree.map(lambda a: ShapeDtypeStruct(sizes + a.shape, a.dtype), self.tree.unflatten(self.linear))

    def steps(self, operands: _PullbackOperands) -> Any:
        if self.batches:
            element = dataclasses.replace(self, batches=self.batches[1:])
            return jax.vmap(element.steps, [self.batches[0][1]])(operands)
        leaves = (leaf if shape is None else shape for leaf, shape in zip(operands.known, self.linear, strict=True))
        gradients = jax.tree.leaves(self.op.pull_back(self.tree.unflatten(leaves), operands.cotangents))
        tree: Any
        shapes, tree = jax.tree.flatten(self.results(operands))
        return tree.unflatten(gradient.astype(shape.dtype) for gradient, shape in zip(gradients, shapes, strict=True))

    def value_and_jvp(self, operands: _PullbackOperands, tangents: _PullbackOperands) -> tuple[Any, Any]:
        return value_and_jvp(self.steps, operands, tangents)

    def batch(self, operands: _PullbackOperands, mapped: _PullbackOperands, size: int) -> Any:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)
        return bind(dataclasses.replace(self, batches=((size, axes), *self.batches)), operands)

    def transpose(self, operands: _PullbackOperands, cotangents: Any) -> _PullbackOperands:
        """A linear function is its own derivative anywhere, and at zero the unit is 1."""
        tree: Any
        leaves, tree = jax.tree.flatten(operands)
        like = jax.tree.leaves(cotangents)[0]
        zeros = {
            i: jnp.zeros_like(like, a.dtype, a.shape) for i, a in enumerate(leaves) if isinstance(a, ShapeDtypeStruct)
        }

        def of_linear(values: dict[int, Array]) -> Any:
            return self.steps(tree.unflatten(values.get(i, leaf) for i, leaf in enumerate(leaves)))

        (gradients,) = jax.vjp(of_linear, zeros)[1](cotangents)
        flat, split = tuple(gradients.get(i) for i in range(len(leaves))), len(jax.tree.leaves(operands.known))
        return _PullbackOperands(flat[:split], flat[split:])
