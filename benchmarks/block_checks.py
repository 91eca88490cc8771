"""Float32 references for whole blocks, in JAX. Every expert takes every token, and the gates pick the results.

A contender reports which experts it chose, and the reference follows it, since rounding decides a near tie. It also
reports the values that its quantized weights stand for.
"""

import jax
import jax.numpy as jnp

from benchmarks.case import Array, Operands
from benchmarks.checks import Arrays, row_error

PARTS = "gate", "up", "down"


def _block(x: Array, layer: Operands, ids: Array) -> tuple[Array, Array]:
    """The block's output, and by how much a logit that was passed over exceeds a chosen one."""
    normed = x / jnp.sqrt(jnp.square(x).mean(1, keepdims=True) + 1e-6)
    logits = normed @ layer["router"].astype(jnp.float32)
    chosen = jax.nn.one_hot(ids, logits.shape[1], dtype=bool).any(1)
    gates = jax.nn.softmax(logits, where=chosen)

    @jax.checkpoint
    def add_expert(y: Array, each: tuple[Operands, Array]) -> tuple[Array, None]:
        w, scale = jax.tree.map(lambda array: array.astype(jnp.float32), each)
        gate, up = (normed @ w[part] + w.get(f"{part}_bias", 0) for part in ("gate", "up"))
        return y + scale[:, None] * ((jax.nn.silu(gate) * up) @ w["down"] + w.get("down_bias", 0)), None

    experts = {name: array for name, array in layer.items() if name != "router"}
    regret = logits.max(1, where=~chosen, initial=-jnp.inf) - logits.min(1, where=chosen, initial=jnp.inf)
    return jax.lax.scan(add_expert, x, (experts, gates.T))[0], regret.max()


def _unless_misrouted(error: Array, regret: Array) -> Array:
    return jnp.where(regret < 0.25, error, jnp.inf)  # The logits' standard deviation is 1.


def decode(arrays: Arrays, output: tuple[Array, Array, Operands], operands: Operands) -> Array:
    y, ids, values = output
    layers = len(values) // len(PARTS)
    routers = jnp.stack([operands[f"router{block}"] for block in range(len(ids))])

    def one_round(x: Array, each: tuple[Array, Array]) -> tuple[Array, Array]:
        regrets = []
        for layer, (router, chosen) in enumerate(zip(*each, strict=True)):
            x, regret = _block(x, {"router": router, **{part: values[f"{part}{layer}"] for part in PARTS}}, chosen)
            regrets.append(regret)
        return x, jnp.stack(regrets)

    rounds = tuple(array.reshape(-1, layers, *array.shape[1:]) for array in (routers, ids))
    expected, regrets = jax.lax.scan(one_round, arrays.float32(operands["x"]), rounds)
    return _unless_misrouted(row_error(arrays, y, expected), regrets.max())


def step(arrays: Arrays, output: tuple[Array, Array, Operands, Operands], operands: Operands) -> Array:
    y, ids, gradients, values = output
    layer = {name: array for name, array in (operands | values).items() if name not in ("x", "dy")}

    def block(variables: Operands) -> tuple[Array, Array]:
        trained = {name: array for name, array in variables.items() if name != "x"}
        return _block(arrays.float32(variables["x"]), layer | trained, ids)

    expected, pull_back, regret = jax.vjp(block, {name: (operands | values)[name] for name in gradients}, has_aux=True)
    (expected_gradients,) = pull_back(arrays.float32(operands["dy"]))
    errors = [row_error(arrays, gradients[name], arrays.float32(each)) for name, each in expected_gradients.items()]
    return _unless_misrouted(jnp.stack([row_error(arrays, y, expected), *errors]).max(), regret)
