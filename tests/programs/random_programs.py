"""Seeded whole programs, in which XLA may hand a call slices of larger buffers, and results that reuse them."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from program_steps import FAMILIES, FORMATS, OPERATIONS, Step

import jax_cutlass as jc

LAYERS = 3

# Else XLA may skip a rounding between two steps. It has no bearing on which buffers are shared.
_jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


def _layer(layers, i):
    return jax.tree.map(lambda array: array[i], layers)


def _unrolled(body, state, layers):
    outputs = []
    for i in range(LAYERS):
        state, output = body(state, i, _layer(layers, i))
        outputs.append(output)
    return state, jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)


def _scan(body, state, layers):
    def counted(carry, layer):
        i, state = carry
        state, output = body(state, i, layer)
        return (i + 1, state), output

    (_, state), outputs = lax.scan(counted, (0, state), layers)
    return state, outputs


def _checkpoint(body, state, layers):
    return _scan(jax.checkpoint(body), state, layers)


def _map(body, state, layers):
    return state, lax.map(lambda each: body(each[0][None], 0, each[1])[1], (state, layers))


def _by_index(loop, body, state, layers):
    """For a `loop(advance, carry)` that neither slices nor stacks."""

    def advance(i, carry):
        state, output = body(carry[0], i, _layer(layers, i))
        return state, jax.tree.map(lambda stack, part: _replace(stack, i, part), carry[1], output)

    shapes = jax.eval_shape(lambda: body(state, 0, _layer(layers, 0))[1])
    return loop(advance, (state, jax.tree.map(lambda part: jnp.zeros((LAYERS, *part.shape), part.dtype), shapes)))


def _replace(stack, i, part):
    return lax.dynamic_update_index_in_dim(stack, part, i, 0)


def _while(advance, carry):
    return lax.while_loop(lambda each: each[0] < LAYERS, lambda each: (each[0] + 1, advance(*each)), (0, carry))[1]


def _cond(body, state, layers):
    def loop(advance, carry):
        is_finite = jnp.isfinite(layers["x"][0, 0, 0])  # True, but XLA cannot know.
        for i in range(LAYERS):
            carry = lax.cond(is_finite, functools.partial(advance, i), lambda carry: carry, carry)
        return carry

    return _by_index(loop, body, state, layers)


CONSTRUCTS = {
    "jit": _unrolled,
    "scan": _scan,
    "checkpoint": _checkpoint,
    "map": _map,
    "fori_loop": functools.partial(_by_index, functools.partial(lax.fori_loop, 0, LAYERS)),
    "while_loop": functools.partial(_by_index, _while),
    "cond": _cond,
}
"""Each runs `state, output = body(state, i, layers[i])` for every layer, and gives the state and stacked outputs."""


@dataclasses.dataclass(frozen=True)
class Program:
    """A step for each layer. It takes some operands from a state, and the others from stacks."""

    step: Step
    construct: str
    reads: str
    """The operands that are the state, or its slice: any of x, c and w."""
    writes: str
    """Where a result goes.

    "carry": it is the next state. "stack": it is an output. "same", "next": over that slice of the state, counted from
    the one that was read. "first": the first slice is read and rewritten by every step.
    """
    donates: bool = False
    trains: bool = False
    """Whether the whole loop is differentiated too."""

    def __str__(self):
        step = self.step
        words = [step.operation, step.derivative, step.format, step.family, *step.options, self.construct]
        words += [f"{self.reads}_to_{self.writes}", "donated" * self.donates, "trained" * self.trains]
        return "-".join(filter(None, words))

    @property
    def is_valid(self):
        step = self.step
        state_is_a_weight = "w" in self.reads or step.derivative == "dw"
        grows_fast = state_is_a_weight and self.writes in ("carry", "next", "first")
        return step.is_valid and not (
            ("c" in self.reads and not step.reads_c)
            or ("w" in self.reads and not (step.is_square and step.has_float_weights and step.derivative != "dw"))
            or ("swiglu" in step.options and state_is_a_weight)
            or (grows_fast and (step.format == "f16" or self.trains))
            or (self.construct == "map" and self.writes != "stack")
            or (self.construct == "checkpoint" and not self.trains)
            or (self.trains and (self.construct == "while_loop" or step.derivative or not step.is_differentiable))
        )

    def draw(self, seed, implementation, *, toy=False):
        """The arguments: a state, and the stacked layers."""
        family = FAMILIES[self.step.family]
        sizes = family.toy_sizes if toy else family.sizes
        layers = self.step.draw(np.random.default_rng(seed), LAYERS, sizes, implementation)
        state = layers["x"][0] if self.writes == "carry" else layers["x"]
        return jnp.flip(state, -1), layers

    def compiled(self, implementation):
        step = functools.partial(self.step, implementation=implementation)
        function = functools.partial(self._run, CONSTRUCTS[self.construct], step)
        return _jit(function, donate_argnums=(0,) if self.donates else ())

    def one_call_at_a_time(self, implementation):
        """Python loops and slices, so each step is a program of its own, on whole arrays."""
        step = functools.partial(self.step, implementation=implementation)
        return functools.partial(self._run, _unrolled, (jax.jit if self.trains else _jit)(step))

    def _run(self, construct, step, state, layers):
        def body(state, i, layer):
            source = 0 if self.writes == "first" else i
            read = state if self.writes == "carry" else state[source]
            result, other = step(layer | {name: read.reshape(layer[name].shape) for name in self.reads})
            if self.writes == "stack":
                return state, (result, other)
            if self.writes == "carry":
                return result, (None, other)
            return _replace(state, source + 1 if self.writes == "next" else source, result), (None, other)

        def forward(state, varied):
            if self.writes == "next":
                state = jnp.concatenate([state, state[:1]])
            state, (stack, others) = construct(body, state, layers | varied)
            return (stack if self.writes == "stack" else state[1:] if self.writes == "next" else state), others

        if not self.trains:
            return dict(zip(("result", "others"), forward(state, {}), strict=True))
        names = ["x", "c", "w", "w_in"] if self.step.has_float_weights else ["x", "c"]
        result, pull, others = jax.vjp(forward, state, {n: layers[n] for n in names if n in layers}, has_aux=True)
        cotangent = layers["c"][0] if self.writes == "carry" else layers["c"]
        return {"result": result, "others": others, "gradients": pull(cotangent)}

    def tolerance(self, arguments, implementation):
        """How far a row may be off, as a share of its length. It is 0 unless sums may come in another order."""
        calls = jc.explain(self.step, _layer(arguments[1], 0), implementation)
        xla_adds = self.trains or any(call.implementation == "xla" or "k split" in call.kernel for call in calls)
        if not xla_adds and self.step.operation != "atomic":
            return 0
        # A last bit that differs can move the next step's FP8 operand by a whole step of its own.
        is_w4a16 = self.step.has_4_bit_weights and not self.step.is_w4a8
        return 0.015 if self.step.is_plain or is_w4a16 or self.step.format == "compressed" else 0.08


# A value that is listed more than once is drawn more often: it leaves XLA more to share.
CHOICES = {
    "operation": (*OPERATIONS, "grouped_matmul", "moe", "moe", "moe"),
    "format": (*FORMATS, "bf16", "f16"),
    "family": (*FAMILIES, "large", "large", "streamer"),
    "derivative": ("", "", "", "dx", "dw", "dw"),
    "construct": (*CONSTRUCTS, "scan", "fori_loop"),
    "reads": ("x", "xc", "xc", "c", "w", "xw"),
    "writes": ("carry", "carry", "same", "same", "same", "stack", "next", "first"),
}
_TWO_TOKENS = {"operation": "two-token moe_block", "derivative": ""}
THEMES = [
    *({name: value} for name, values in CHOICES.items() for value in dict.fromkeys(values) if value),
    {"operation": "atomic", "family": "streamer", "derivative": "", "reads": "c", "construct": "map"},
    {"operation": "moe", "format": "bf16", "family": "large", "construct": "checkpoint", "writes": "carry"},
    {"operation": "moe", "family": "streamer", "derivative": "", "writes": "same"},
    {"operation": "moe", "format": "mxfp4", "family": "streamer", "derivative": "", "construct": "scan"},
    {"operation": "quantize_fp8", "format": "channel", "family": "large"},
    {**_TWO_TOKENS, "format": "Int4Array", "family": "streamer", "construct": "scan", "writes": "same"},
    {**_TWO_TOKENS, "format": "Fp8Array", "family": "ampere-streamer", "reads": "xc", "writes": "carry"},
    {"operation": "moe_block", "family": "streamer", "derivative": "", "reads": "xc", "construct": "fori_loop"},
    {"operation": "moe_block", "format": "bf16", "family": "large", "construct": "checkpoint"},
    {"format": "f32"},
    {"format": "f32", "operation": "moe", "family": "large", "construct": "checkpoint"},
    {"format": "f32", "operation": "moe_block", "family": "streamer", "derivative": ""},
    {"format": "f32", "family": "ampere", "derivative": "dw"},
    {"format": "compressed", "operation": "gather", "family": "large", "construct": "scan"},
    {"format": "compressed", "operation": "moe_block", "family": "streamer", "derivative": "", "construct": "scan"},
    {"format": "compressed", "operation": "moe", "family": "ampere-streamer", "derivative": "dx"},
    {"operation": "moe", "format": "mxfp4 w4a8", "family": "large"},
    {**_TWO_TOKENS, "format": "int4 w4a8", "family": "streamer"},
]
"""Seeds take these in turn, so that the first `len(THEMES)` programs have every value of every choice."""


def random_program(seed):
    rng = random.Random(seed)
    while True:
        chosen = {name: rng.choice(values) for name, values in CHOICES.items()} | THEMES[seed % len(THEMES)]
        step = Step(*map(chosen.pop, ("operation", "format", "family", "derivative")))
        step = dataclasses.replace(step, options=tuple(name for name in step.possible_options if rng.random() < 0.35))
        trains = chosen["construct"] == "checkpoint" or rng.random() < 0.1
        program = Program(step, **chosen, donates=rng.random() < 0.6, trains=trains)
        if program.is_valid:
            return program


def describe_differences(got, want, tolerance):
    """Which rows of which arrays differ by more than that share of their length, or "" if none does."""
    lines = []
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        a, b, name = np.asarray(a), np.asarray(b), jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        if np.array_equal(*(array.view(f"u{array.itemsize}") for array in (a, b))):
            continue
        is_float = jnp.issubdtype(a.dtype, jnp.floating)
        a, b = np.atleast_2d(a.astype(np.float32), b.astype(np.float32))
        errors, lengths = _lengths(a - b), _lengths(b)
        # A row whose terms cancel keeps their rounding errors.
        lengths = np.maximum(lengths, lengths.mean(-1, keepdims=True) / 2)
        wrong = ~(errors <= is_float * tolerance * lengths)
        if wrong.any():
            places, worst = np.argwhere(wrong).tolist(), (errors[wrong] / lengths[wrong]).max()
            lines.append(
                f"{name}{list(a.shape)}: {wrong.sum()} of {wrong.size} rows are wrong, from {places[0]} to "
                f"{places[-1]}. The worst is off by {worst:.3g} of its length; {tolerance} is allowed."
            )
    return "\n".join(lines)


def _lengths(rows):
    return np.sqrt(np.einsum("...i,...i", rows, rows, dtype=np.float64))
