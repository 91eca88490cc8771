"""Shows `accumulate_gradients` which values the public functions take as weights."""

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

is_watching_weights = jax.make_user_context(default_value=False)

weight_p = Primitive("jax_cutlass_weight")
weight_p.def_impl(lambda w: w)
weight_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(weight_p, lambda _, w: [w])
batching.defvectorized(weight_p)
# It vanishes under a derivative. Otherwise a scan would stack a copy of each weight for its backward pass.
ad.primitive_jvps[weight_p] = lambda primals, tangents: (primals[0], tangents[0])


def as_weight(w: Array) -> Array:
    """Returns `w`. While a loss is being checked, that leaves an equation in its jaxpr."""
    return weight_p.bind(w) if is_watching_weights.value else w
