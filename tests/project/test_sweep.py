"""The sweep for slow paths draws calls that the library takes, and lists the slow ones."""

import jax
import numpy as np
import pytest

from benchmarks.sweep import cases, measure
from benchmarks.sweep.operands import Operand

pytestmark = pytest.mark.usefixtures("standard_promotion")


@pytest.mark.parametrize("operation", cases.OPERATIONS)
def test_a_drawn_case_is_seeded_and_has_the_results_that_its_roofline_counts(operation):
    for number in range(3):
        case = cases.draw_case(0, number, [operation])
        assert case.name == cases.draw_case(0, number, [operation]).name != cases.draw_case(1, number, [operation]).name
        results = jax.eval_shape(case.ours, *measure.arguments(case, Operand.abstract)[0])
        counted = jax.tree.map(Operand.abstract, case.result)
        assert [leaf.shape for leaf in jax.tree.leaves(results)] == [leaf.shape for leaf in jax.tree.leaves(counted)]


def test_plain_jax_computes_the_same(monkeypatch):
    for name, value in ("_MIN_BYTES", 0), ("_MAX_BYTES", 1 << 20), ("_MAX_FLOPS", 1e8):
        monkeypatch.setattr(cases, name, value)
    for number in range(2):
        case = cases.draw_case(0, number, ["dot_general"])
        arrays = measure.on_device(case)
        ours, plain = (jax.tree.leaves(each.compile()(arrays)) for each in measure.lowered(case))
        for a, b in zip(ours, plain, strict=True):
            assert 0 < np.linalg.norm(np.float32(b)) > 20 * np.linalg.norm(np.float32(a) - np.float32(b))


def test_only_long_slow_cases_and_those_behind_plain_jax_are_listed():
    times = {"short": (1, 40), "good": (30, 100, 95), "slow": (20, 100), "slowest": (5, 100), "behind": (9, 10, 8)}
    lines = list(measure.worst([measure.Result(name, *own) for name, own in times.items()]))
    assert [line.split()[-1] for line in lines] == ["roofline:", "slowest", "slow", "JAX:", "behind"]
