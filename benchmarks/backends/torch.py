"""Runs a PyTorch contender, replayed from a CUDA graph so that Python's overhead does not count against it."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.case import Array, Case, Compilation, Experts, Holding, Layout, Normal, Operands
from benchmarks.timing import COOLING_SECONDS, Launches

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def _profile(run: Callable[[], object]) -> Launches:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in kernels]


def device() -> dict[str, str]:
    if not ON_GPU:
        return {"platform": "cpu", "name": "cpu"}
    torch.backends.cuda.matmul.allow_tf32 = True  # for the references, as in JAX
    torch.set_default_device(DEVICE)  # Some peers make their weights and scratch there.
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    # cuBLAS and the profiler take seconds to start, which is better spent before the timing lock is held.
    square = torch.ones(64, 64, device=DEVICE)
    with contextlib.suppress(RuntimeError):  # A profiler that does not work is reported when it is needed.
        _profile(lambda: square @ square)
    return {"platform": "gpu", "name": torch.cuda.get_device_name()}


def healthy() -> bool:
    """False once a bad memory access has ruined the CUDA context."""
    try:
        return bool(torch.ones((), device=DEVICE) + 1 == 2)
    except RuntimeError:
        return False


class TorchArrays:
    xp = torch

    def constant(self, values: np.ndarray) -> Array:
        return torch.tensor(values, device=DEVICE)

    def float32(self, array: Array) -> Array:
        return array.float()

    def map(self, step: Callable[[Any], tuple[Array, ...]], count: int) -> tuple[Array, ...]:
        return tuple(torch.stack(results) for results in zip(*map(step, range(count)), strict=True))


def _make(operand: Normal | np.ndarray) -> Array:
    if isinstance(operand, Normal):
        return torch.empty(operand.shape, dtype=getattr(torch, operand.dtype), device=DEVICE).normal_(0, operand.scale)
    return torch.tensor(operand, device=DEVICE)


@functools.cache
def _hold(holding: Holding, experts: Experts) -> tuple[Operands, Operands]:
    held, values = holding.convert(experts, **{name: _make(spec) for name, spec in experts.samples.items()})
    return {"experts": held}, values


class Trial:
    def __init__(self, case: Case, function: Callable[..., Any]):
        self._case, self._layout = case, Layout.of(function)
        self._function = functools.partial(function, **case.options)
        self.facts: dict[str, int] = {}
        self._held, self._values = _hold(Holding.of(function), case.experts) if case.experts else ({}, {})
        with Compilation.of(function).context():  # These libraries compile at the first call.
            self._call(self._layout.before(**self._operands(0), **self._held))
        if ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def finish_compiling(self) -> None:
        """Nothing is compiled in the background."""

    def load(self) -> tuple[float, "Stream"]:
        case = self._case
        operands = [self._operands(copy) for copy in range(case.copies)]
        arguments = [self._layout.before(**each, **self._held) for each in operands]
        original = {case.updates: operands[0][case.updates].clone()} if case.updates else {}
        start = time.monotonic()
        self._call(arguments[0])  # A library that tunes itself does so now, with the card to itself.
        if time.monotonic() - start > COOLING_SECONDS:
            time.sleep(COOLING_SECONDS)
        stream = Stream(lambda: [self._call(each) for each in arguments])
        stream.enqueue()
        output = self._layout.after(stream.outputs[0], arguments[0])
        return float(case.check(TorchArrays(), output, operands[0] | original | self._values)), stream

    def _operands(self, copy: int) -> Operands:
        return {name: _make(operand) for name, operand in self._case.inputs(copy).items()}

    def _call(self, arguments: Operands) -> Any:
        if not self._case.cotangent:
            return self._function(**arguments)
        variables = {name: arguments[name].detach().requires_grad_() for name in self._case.differentiated}
        y = self._function(**{name: array for name, array in (arguments | variables).items() if name != "dy"})
        gradients = torch.autograd.grad(y, list(variables.values()), arguments["dy"])
        return y.detach(), dict(zip(variables, gradients, strict=True))


class Stream:
    def __init__(self, calls: Callable[[], list[Any]]):
        self._calls = calls  # It also keeps alive the operands that the graph points to.
        self._graph = torch.cuda.CUDAGraph() if ON_GPU else None
        if self._graph:
            with torch.cuda.graph(self._graph, stream=torch.cuda.current_stream()):
                self.outputs = calls()

    def enqueue(self) -> None:
        if self._graph:
            self._graph.replay()
        else:
            self.outputs = self._calls()

    def wait(self) -> None:
        if ON_GPU:
            torch.cuda.synchronize()

    profile = staticmethod(_profile)
