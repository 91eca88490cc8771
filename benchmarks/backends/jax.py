"""Runs a JAX contender. Everything is compiled ahead of time from shapes alone, on several threads."""

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import Array, Case, Compilation, Experts, Holding, Layout, Normal, Operands
from benchmarks.timing import Launches

_compilers = ThreadPoolExecutor(4)
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}  # for what is not timed
MAX_OUTPUTS = 4  # Each output of a jitted function costs the host about 10 us.


def device() -> dict[str, str]:
    # cuBLAS is slow to start, and that time is better spent before the timing lock is held.
    square = np.ones((256, 256), np.float32)
    _compile_untimed(jnp.dot, square, square).result()(square, square).block_until_ready()
    first = jax.devices()[0]
    return {"platform": first.platform, "name": first.device_kind}


def healthy() -> bool:
    """False once a bad memory access has ruined the CUDA context."""
    try:
        return bool(jnp.ones(()) + 1 == 2)
    except jax.errors.JaxRuntimeError:
        return False


class JaxArrays:
    xp = jnp

    def constant(self, values: np.ndarray) -> Array:
        return jnp.asarray(values)

    def float32(self, array: Array) -> Array:
        return array.astype(jnp.float32)

    def map(self, step: Callable[[Any], tuple[Array, ...]], count: int) -> tuple[Array, ...]:
        return jax.lax.map(step, jnp.arange(count))


def _compile_untimed(function: Callable[..., Any], *arguments: Any) -> Future:
    return _compilers.submit(jax.jit(function).lower(*arguments).compile, _UNTUNED)


@functools.cache
def _generator(operand: Normal) -> Future:
    def generate(seed: Array) -> Array:
        return (jax.random.normal(jax.random.key(seed), operand.shape) * operand.scale).astype(operand.dtype)

    return _compile_untimed(generate, np.uint32(0))


def _shapes(specs: Mapping[str, Normal | np.ndarray]) -> Operands:
    return {name: jax.ShapeDtypeStruct(spec.shape, spec.dtype) for name, spec in specs.items()}


def _make(specs: Mapping[str, Normal | np.ndarray], first_seed: int) -> Operands:
    return {
        name: _generator(spec).result()(np.uint32(seed)) if isinstance(spec, Normal) else jax.device_put(spec)
        for seed, (name, spec) in enumerate(specs.items(), start=first_seed)
    }


@functools.cache
def _converter(holding: Holding, experts: Experts) -> tuple[Future, tuple[Operands, Operands]]:
    def convert(samples: Operands) -> tuple[Operands, Operands]:
        held, values = holding.convert(experts, **samples)
        return {"experts": held}, values

    samples = _shapes(experts.samples)
    return _compile_untimed(convert, samples), jax.eval_shape(convert, samples)


@functools.lru_cache(maxsize=1)
def _hold(holding: Holding, experts: Experts) -> tuple[Operands, Operands]:
    return _converter(holding, experts)[0].result()(_make(experts.samples, first_seed=2**20))


@functools.cache
def _checker(check: Callable[..., Array], layout: Layout, structure: Any, *shapes: Any) -> Future:
    def error(output: Any, operands: Operands, arguments: Operands) -> Array:
        return check(JaxArrays(), layout.after(output, arguments), operands)

    return _compile_untimed(error, *jax.tree.unflatten(structure, shapes))


def _first_of(outputs: list[Array]) -> list[Array]:
    """The first output, and a number of each of the others, which keeps their calls in the program."""
    first, *others = jax.lax.optimization_barrier(outputs)
    return [first, jnp.stack([output[0, 0] for output in others])]


def _linearize(case: Case, function: Callable[..., Any], arguments: Operands) -> tuple[Array, Any]:
    variables = {name: arguments[name] for name in case.differentiated}
    constants = {name: array for name, array in arguments.items() if name not in (*variables, "dy")}
    return jax.vjp(lambda variables: function(**variables, **constants), variables)


def _saved_bytes(case: Case, function: Callable[..., Any], arguments: Operands) -> int:
    """The size of what the forward pass keeps for the backward one, the experts' weights aside."""
    weight_shapes = {array.shape for array in arguments.values() if array.ndim == 3}
    trace = jax.make_jaxpr(lambda arguments: _linearize(case, function, arguments)[1])(arguments)
    kept = {id(variable): aval for variable, aval in zip(trace.jaxpr.outvars, trace.out_avals, strict=True)}
    return sum(aval.size * aval.dtype.itemsize for aval in kept.values() if aval.shape not in weight_shapes)


class Trial:
    def __init__(self, case: Case, function: Callable[..., Any]):
        layout, compilation, self._holding = Layout.of(function), Compilation.of(function), Holding.of(function)
        function = functools.partial(function, **case.options)

        def call(arguments: Operands, updated: Array | None) -> Any:
            if case.cotangent:
                y, pull_back = _linearize(case, function, arguments)
                return y, pull_back(arguments["dy"])[0]
            return function(**arguments, **({case.updates: updated} if case.updates else {}))

        def arrange(operands: Operands) -> Operands:
            return layout.before(**operands)

        def calls(sets: list[Operands], updated: list[Array | None], held: Operands) -> list[Any]:
            traced_once = jax.jit(call) if held else call
            outputs = [traced_once(each | held, c) for each, c in zip(sets, updated, strict=True)]
            return outputs if case.updates or len(outputs) <= MAX_OUTPUTS else _first_of(outputs)

        converter, (held, values) = _converter(self._holding, case.experts) if case.experts else (None, ({}, {}))
        shapes = _shapes(case.inputs())
        arguments = jax.eval_shape(arrange, shapes)
        with compilation.context():
            traced = jax.jit(calls, donate_argnums=1).trace(*_split(case, [arguments] * case.copies), held)
            lowered = traced.lower()

        self._case = case
        self._calls = _compilers.submit(lowered.compile, compilation.options)
        leaves, structure = jax.tree.flatten((traced.out_info[0], shapes | values, arguments))
        self._check = _checker(case.check, layout, structure, *leaves)
        self._arrange = None if layout.before is dict else _compile_untimed(arrange, shapes)
        specs = case.inputs() | (case.experts.samples if case.experts else {})
        self._makers = [converter, *(_generator(spec) for spec in specs.values() if isinstance(spec, Normal))]
        self.facts = {"saved_bytes": _saved_bytes(case, function, arguments)} if case.cotangent else {}

    def finish_compiling(self) -> None:
        for future in filter(None, (self._calls, self._check, self._arrange, *self._makers)):
            future.result()
        if memory := self._calls.result().memory_analysis():
            self.facts["temporary_bytes"] = memory.temp_size_in_bytes

    def load(self) -> tuple[float, "Stream"]:
        case = self._case
        operands = [self._operands(copy) for copy in range(case.copies)]
        arguments = [self._arrange.result()(each) for each in operands] if self._arrange else operands
        held, values = _hold(self._holding, case.experts) if case.experts else ({}, {})
        stream = Stream(self._calls.result(), *_split(case, arguments), held)
        stream.enqueue()
        # The call has consumed the operand that it updates; the same seeds make it again.
        restored = {case.updates: self._operands(0)[case.updates]} if case.updates else {}
        error = self._check.result()(stream.outputs[0], operands[0] | restored | values, arguments[0] | restored)
        return float(error), stream

    def _operands(self, copy: int) -> Operands:
        inputs = self._case.inputs(copy)
        return _make(inputs, first_seed=copy * len(inputs))


def _split(case: Case, sets: list[Operands]) -> tuple[list[Operands], list[Array | None]]:
    """Separates the operands that are only read from those that are donated."""
    read = [{name: array for name, array in each.items() if name != case.updates} for each in sets]
    return read, [each[case.updates] if case.updates else None for each in sets]


class Stream:
    def __init__(self, calls: jax.stages.Compiled, read: list[Operands], updated: list[Array | None], *held: Operands):
        self._calls, self._read, self._updated, self._held = calls, read, updated, held
        self.outputs: list[Any] = []

    def enqueue(self) -> None:
        self.outputs = []  # Freed first, so that each call gets the same buffers, as in a CUDA graph's replay.
        self.outputs = self._calls(self._read, self._updated, *self._held)
        if self._updated[0] is not None:
            self._updated = self.outputs

    def wait(self) -> None:
        jax.block_until_ready(self.outputs)

    def profile(self, run: Callable[[], object]) -> Launches:
        from jax.experimental.mosaic.gpu import profiler

        _, launches = profiler.measure(_AfterWarmUp(run), aggregate=False)()
        return [(name, milliseconds * 1e3) for name, milliseconds in launches or []]


class _AfterWarmUp:
    """Lets the profiler watch a whole burst: it jits what is no `jax.stages.Wrapped`, and calls it once to warm up."""

    def __init__(self, run: Callable[[], object]):
        self._steps = iter([lambda: None, run])

    def __call__(self) -> None:
        next(self._steps)()

    def lower(self) -> None:
        raise TypeError("a burst of calls cannot be staged")

    trace = lower
