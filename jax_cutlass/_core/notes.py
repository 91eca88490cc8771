"""Lets the CUDA paths say what they launch, for `explain`."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

_notes: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


def note(text: object, *, when: object = True) -> None:
    if when and (notes := _notes.get()) is not None and str(text) not in notes:
        notes.append(str(text))


@contextlib.contextmanager
def taking_notes() -> Iterator[list[str]]:
    """Yields the list of the notes that are taken inside."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


def describe(function: Callable[..., Any], *operands: Any) -> str:
    """Returns the notes that `function` takes while it is traced on operands of these shapes."""
    with taking_notes() as notes:
        jax.eval_shape(functools.partial(function), *operands)  # A new function, so that no cached trace serves.
    return ", ".join(notes)
