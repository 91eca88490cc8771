"""Lets the CUDA paths say what they launch, for `explain`."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax

_notes: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)


def note(text: object, *, when: object = True) -> None:
    if when and (notes := _notes.get()) is not None and str(text) not in notes:
        notes.append(str(text))


def describe(function: Callable[..., Any], *operands: Any) -> str:
    """The notes that `function` takes while it is traced on operands of these shapes."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        jax.eval_shape(functools.partial(function), *operands)  # A new function, so that no cached trace serves.
    finally:
        _notes.reset(token)
    return ", ".join(notes)
