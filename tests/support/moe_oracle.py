"""Mixture-of-experts problems, and the layer and its gradients in float64 NumPy."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import simulation
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc

ACTIVATIONS = ("swiglu", "geglu", "gelu", "relu", "relu2", "silu", jc.SwiGLU(alpha=1.702, up_offset=1))


def silu(z):
    """The value and the slope, as for the other elementwise functions."""
    sigmoid = 0.5 * (1 + np.tanh(z / 2))
    return z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))


def gelu(z):
    c = np.sqrt(2 / np.pi)
    tanh = np.tanh(c * (z + 0.044715 * z**3))
    return 0.5 * z * (1 + tanh), 0.5 * (1 + tanh) + 0.5 * z * (1 - tanh**2) * c * (1 + 3 * 0.044715 * z**2)


def relu(z):
    return np.maximum(z, 0), (z > 0).astype(z.dtype)


def relu2(z):
    return np.maximum(z, 0) ** 2, 2 * np.maximum(z, 0)


def clamped_swiglu(activation, pre):
    (gate, up), limit = np.split(pre, 2, -1), activation.limit or np.inf
    value, slope = silu(activation.alpha * np.minimum(gate, limit))
    value, factor = value / activation.alpha, np.clip(up, -limit, limit) + activation.up_offset
    passes_gate, passes_up = (np.heaviside(limit - z, 0.5) for z in (gate, np.abs(up)))
    return value * factor, lambda d: np.concatenate([d * factor * slope * passes_gate, d * value * passes_up], -1)


def interleaved_swiglu(pre):
    """A callable activation in gpt-oss's manner: its halves alternate, and the linear one is shifted."""
    return jax.nn.silu(pre[:, 0::2]) * (pre[:, 1::2] + 1)


def activate(activation, pre):
    """The activation, and the function that takes its cotangent to `pre`'s."""
    if activation is interleaved_swiglu:
        (value, slope), up = silu(pre[:, 0::2]), pre[:, 1::2] + 1
        return value * up, lambda d: np.stack([d * up * slope, d * value], -1).reshape(pre.shape)
    if isinstance(activation, jc.SwiGLU):
        return clamped_swiglu(activation, pre)
    if activation in ("swiglu", "geglu"):
        gate, up = np.split(pre, 2, -1)
        value, slope = (silu if activation == "swiglu" else gelu)(gate)
        return value * up, lambda d: np.concatenate([d * up * slope, d * value], -1)
    value, slope = {"gelu": gelu, "relu": relu, "relu2": relu2, "silu": silu}[activation](pre)
    return value, lambda d: d * slope


@dataclasses.dataclass
class Problem:
    """`inputs` holds `moe`'s differentiable arguments by name, and `dy` is the output's cotangent."""

    inputs: dict[str, Any]
    expert_ids: np.ndarray
    dy: np.ndarray
    activation: Any

    def layer(self, **options):
        return lambda inputs, expert_ids: jc.moe(**inputs, expert_ids=expert_ids, activation=self.activation, **options)

    @property
    def arguments(self):
        return self.inputs, self.expert_ids, self.dy


def with_gradients(layer):
    """Turns `layer(inputs, expert_ids)` into a function that also takes `dy`, and returns `y` and the gradients."""

    def step(inputs, expert_ids, dy):
        y, pull = jax.vjp(lambda inputs: layer(inputs, expert_ids), inputs)
        return y, pull(dy)[0]

    return step


def make_problem(
    tokens=(24,),
    h=16,
    i=8,
    e=4,
    top_k=2,
    *,
    activation="swiglu",
    pair=False,
    bias=False,
    dtype=jnp.bfloat16,
    gates_dtype=np.float32,
    bias_dtype=None,
    seed=0,
):
    """Ids are drawn with replacement, so some repeat within a token."""
    rng = np.random.default_rng(seed)
    width = i if activation in ("gelu", "relu", "relu2", "silu") else 2 * i

    def normal(*shape, fan_in=1, dtype=dtype):
        return (rng.standard_normal(shape, np.float32) / np.sqrt(max(fan_in, 1))).astype(dtype)

    def halves(array):
        return tuple(half.copy() for half in np.split(array, 2, -1)) if pair else array

    inputs = {
        "x": normal(*tokens, h),
        "w_in": halves(normal(e, h, width, fan_in=h)),
        "w_out": normal(e, i, h, fan_in=i),
        "gates": rng.uniform(0.25, 1, (*tokens, top_k)).astype(gates_dtype),
    }
    if bias:
        inputs["bias_in"] = halves(normal(e, width, fan_in=4, dtype=bias_dtype or dtype))
        inputs["bias_out"] = normal(e, h, fan_in=4, dtype=bias_dtype or dtype)
    expert_ids = rng.integers(0, max(e, 1), (*tokens, top_k), np.int32)
    return Problem(inputs, expert_ids, normal(*tokens, h), activation)


def oracle(problem, gate_terms=None):
    """`y`, and the gradients of `sum(y * dy)` in the structure of `problem.inputs`.

    A gate's gradient is one dot product with the rounded activation. `gate_terms` gets the norm of its terms.
    """
    given = jax.tree.map(lambda a: np.asarray(a, np.float64), problem.inputs)
    v = {name: np.concatenate(a, -1) if isinstance(a, tuple) else a for name, a in given.items()}
    v.setdefault("bias_in", np.zeros(v["w_in"].shape[::2]))
    v.setdefault("bias_out", np.zeros(v["w_out"].shape[::2]))
    dy = np.asarray(problem.dy, np.float64)
    y, d = np.zeros_like(dy), {name: np.zeros_like(a) for name, a in v.items()}

    for expert in range(len(v["w_out"])):
        slots = np.nonzero(problem.expert_ids == expert)
        tokens = slots[:-1]
        x, gates = v["x"][tokens], v["gates"][slots][:, None]
        act, pull = activate(problem.activation, x @ v["w_in"][expert] + v["bias_in"][expert])
        out = act @ v["w_out"][expert] + v["bias_out"][expert]
        np.add.at(y, tokens, gates * out)

        d_out = gates * dy[tokens]
        d_pre = pull(d_out @ v["w_out"][expert].T)
        d["gates"][slots] = (out * dy[tokens]).sum(-1)
        if gate_terms is not None:
            gate_terms[slots] = np.linalg.norm(act * (dy[tokens] @ v["w_out"][expert].T), axis=-1)
        d["w_out"][expert], d["bias_out"][expert] = act.T @ d_out, d_out.sum(0)
        d["w_in"][expert], d["bias_in"][expert] = x.T @ d_pre, d_pre.sum(0)
        np.add.at(d["x"], tokens, d_pre @ v["w_in"][expert].T)
    return y, {name: tuple(np.split(d[name], 2, -1)) if isinstance(a, tuple) else d[name] for name, a in given.items()}


def mismatch(actual, expected, dtype, epsilons=3, terms=None):
    """Compares row by row, and describes where the rows differ, or returns None.

    The layer rounds to `dtype` between its products, so a few epsilons are allowed. A row that is zero in the oracle
    must be exactly zero. Others are measured against their own size, or against the typical row's where that is
    larger, since a row can be small by cancellation. A row of a few sums also counts as large as their `terms`.
    """
    if actual.shape != expected.shape:
        return f"shape {actual.shape}, expected {expected.shape}"
    actual, expected = np.atleast_2d(np.asarray(actual, np.float64), expected)
    size, error = (np.linalg.norm(a, axis=-1) for a in (expected, actual - expected))
    typical = np.sqrt(np.mean(size[size > 0] ** 2)) if size.any() else 0
    floor = typical if terms is None else np.maximum(typical, np.linalg.norm(terms, axis=-1))
    # Float32 operands are multiplied as jnp.dot would, which on a GPU is with float16's mantissa.
    float32_epsilon = 2e-3 if simulation.runs_as_on_a_gpu() else 1e-5
    epsilon = float32_epsilon if dtype == np.float32 else float(jnp.finfo(dtype).eps)
    allowed = epsilons * epsilon * np.where(size > 0, np.maximum(size, floor), 0)
    bad_rows = ~(error <= allowed)
    if not bad_rows.any():
        return None

    # A row over its allowance has an entry over an even share of it.
    bad = bad_rows[..., None] & ~(np.abs(actual - expected) <= allowed[..., None] / np.sqrt(actual.shape[-1]))
    *row, column = (int(index) for index in np.argwhere(bad)[0])
    sample = (*row, slice(column, column + 6))
    where = "; ".join(f"axis {axis}: {_ranges(indices)}" for axis, indices in enumerate(np.nonzero(bad)))
    return (
        f"{bad_rows.sum()} of {bad_rows.size} rows of {actual.shape} are wrong ({where}); "
        f"{np.sum(~np.isfinite(actual))} entries are not finite and {np.sum(bad & (actual == 0))} are wrongly 0; "
        f"worst row error {np.nanmax(error, initial=0):.3g}, typical row {typical:.3g}; "
        f"from {(*row, column)}: {actual[sample].round(4)}, expected {expected[sample].round(4)}"
    )


def _ranges(indices, limit=10):
    indices = np.unique(indices)
    runs = np.split(indices, np.nonzero(np.diff(indices) > 1)[0] + 1)
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:limit])
    return text if len(runs) <= limit else f"{text},... to {indices[-1]}"


def assert_all_close(actual, expected, dtype, context="", epsilons=3, gate_terms=None):
    """Compares two pytrees, and reports every wrong leaf: which of them are right tells the faulty kernel."""
    reports = {}
    for (path, got), want in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        coarsest = max(jnp.dtype(dtype), got.dtype, key=lambda dtype: float(jnp.finfo(dtype).eps))
        name = jax.tree_util.keystr(path)
        terms = gate_terms if name == "['gates']" else None
        reports[name] = mismatch(got, np.asarray(want, np.float64), coarsest, epsilons, terms)
    if any(reports.values()):
        raise AssertionError("\n".join([context, *(f"{name}: {text or 'right'}" for name, text in reports.items())]))


def assert_matches_oracle(problem, result, context=""):
    """Checks the values, shapes and dtypes of what `with_gradients` returned."""
    dtypes = jax.tree.map(lambda a: a.dtype, (result, (problem.dy, problem.inputs)))
    assert dtypes[0] == dtypes[1]
    sizes = [int(np.sum(problem.expert_ids == expert)) for expert in range(len(problem.inputs["w_out"]))]
    terms = np.zeros(problem.expert_ids.shape)
    actual, expected = ({"y": y, **gradients} for y, gradients in (result, oracle(problem, terms)))
    assert_all_close(actual, expected, problem.inputs["x"].dtype, f"{context} group sizes {sizes}", gate_terms=terms)


def assert_same_bits(first, second):
    for (path, a), b in zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True):
        a, b = (np.asarray(array).view(f"u{array.dtype.itemsize}") for array in (a, b))
        np.testing.assert_array_equal(a, b, err_msg=f"{jax.tree_util.keystr(path)} does not repeat")


def routings(problem):
    """The problem under each of the routings that break layers. All share one executable."""
    ids, e = problem.expert_ids, len(problem.inputs["w_out"])
    rng = np.random.default_rng(1)
    sentinels = rng.choice(np.array([e, -1, 2**30, -(2**31)], np.int32), ids.shape)
    cases = {
        "uniform": ids,
        "repeated ids": np.repeat(ids[..., :1], ids.shape[-1], -1),
        "sentinel ids": np.where(rng.random(ids.shape) < 0.5, ids, sentinels),
        "no valid id": sentinels,
        "empty experts": np.where(ids % 2, 1, e - 2).astype(np.int32),
        "all on one expert": np.full_like(ids, e - 1),
    }
    return {name: dataclasses.replace(problem, expert_ids=ids) for name, ids in cases.items()}


def specs_for(problem, tokens=None, experts=None, features=None, inner=None, x_features=None):
    """The specs of `problem.arguments`, given the mesh axes of each kind of dimension."""
    specs = {
        "x": P(tokens, x_features),
        "gates": P(tokens, None),
        "w_in": P(experts, features, inner),
        "w_out": P(experts, inner, features),
        "bias_in": P(experts, inner),
        "bias_out": P(experts, features),
    }
    inputs = {name: jax.tree.map(lambda _, name=name: specs[name], value) for name, value in problem.inputs.items()}
    return inputs, specs["gates"], specs["x"]
