"""Separates SonicMoE's compiling, which can share the machine, from its autotuning, which needs the card to itself.

QuACK tries over a hundred kernels. They do not depend on the shapes, and it caches them on disk, so each of several
processes compiles a share of them: `python -m benchmarks.contenders.sonic_tuning SHARE SHARES`.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import subprocess
import sys
from unittest import mock

import torch
import triton
from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as combine

os.environ["QUACK_COMPILE_WORKERS"] = "1"  # or it would start processes of its own, to find the cache full

# The combine's tuner, by default, takes a minute for each model.
combine.configs = [config for config in combine.configs if config.kwargs["BLOCK_H"] >= 512]
combine.do_bench = functools.partial(triton.testing.do_bench, warmup=1, rep=4)


@contextlib.contextmanager
def _products_compile(chosen):
    """Within this, QuACK's products launch nothing, and compile those candidates for which `chosen` yields true."""
    from quack import autotuner, cache_utils

    def call(tuner, *operands, **options):
        tuner.nargs = dict(zip(tuner.arg_names, operands, strict=False))
        for config in itertools.compress(tuner.prune_configs(options), chosen):
            with contextlib.suppress(Exception):  # The tuner, too, passes over a candidate that does not compile.
                tuner.fn(*operands, **options, **config.all_kwargs())
        if "dgated" in tuner.fn.__name__:  # The gates' gradient; every other result is written to an operand.
            return (tuner.nargs | options)["PreAct"][:, 0].float()

    with mock.patch.object(autotuner.Autotuner, "__call__", call), mock.patch.object(cache_utils, "COMPILE_ONLY", True):
        yield


def compile_share(share, shares, device="cuda"):
    from benchmarks.contenders.sonic import routed

    tokens, side, experts = 256, 512, 2
    shapes = (tokens, side), (experts, 2 * side, side), (experts, side, side)
    operands = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    operands.append(torch.zeros(tokens, 1, device=device))
    order = torch.arange(tokens, dtype=torch.int32, device=device)
    routing = order[: experts + 1] * (tokens // experts), order, order, order
    with _products_compile(index % shares == share for index in itertools.count()), mock.patch.object(combine, "run"):
        routed(*operands, *routing)
        y = routed(*(operand.requires_grad_() for operand in operands), *routing)
        y.backward(torch.zeros_like(y))


@functools.cache
def _start_shares():
    """The processes, or none if another worker has started them."""
    from quack import cache_utils

    lock = os.open(cache_utils.get_cache_path() / "shares.lock", os.O_RDWR | os.O_CREAT, 0o600)  # never released
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return []
    shares = int(os.getenv("SONIC_COMPILERS", min(12, os.cpu_count() or 1)))
    return [subprocess.Popen([sys.executable, "-m", __name__, str(share), str(shares)]) for share in range(shares)]


@contextlib.contextmanager
def compiling_only(on_quack):
    """A call within this compiles what the tuners will try. Its result is meaningless, and nothing is tuned."""

    def untimed(launch, quantiles):
        launch()
        return [1.0] * len(quantiles)

    shares = _start_shares() if on_quack else []
    products = _products_compile(itertools.repeat(False)) if on_quack else contextlib.nullcontext()
    try:
        with products, mock.patch.object(combine, "do_bench", untimed):
            yield
    finally:
        combine.cache.clear()
        for process in shares:
            process.wait()


if __name__ == "__main__":
    compile_share(*map(int, sys.argv[1:]))
