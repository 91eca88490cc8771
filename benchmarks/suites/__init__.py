"""The problems. Every module here has `cases(tiny)`, and the `COMPARISONS` that the report draws from them."""

import importlib
import pkgutil
from types import ModuleType

from benchmarks.case import Case, Comparison, Contender


def _modules() -> list[ModuleType]:
    return [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


def trials(tiny: bool) -> list[tuple[Case, Contender]]:
    """Every measurement there is. Its place in this list names it to a worker."""
    return [(case, contender) for suite in _modules() for case in suite.cases(tiny) for contender in case.contenders]


def comparisons() -> list[Comparison]:
    return [comparison for suite in _modules() for comparison in suite.COMPARISONS]
