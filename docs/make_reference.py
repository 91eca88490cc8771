"""Writes reference.md from the docstrings. Annotations are left out: JAX's print differently in each version."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, get_type_hints

import jax_cutlass
import jax_cutlass.flax

PAGE = Path(__file__).with_name("reference.md")
MODULES = {"jc": jax_cutlass, "jc.flax": jax_cutlass.flax, "jc.flax.linen": jax_cutlass.flax.linen}
# Users get these classes only as results, so they have no prefix and their constructors are left out.
UNEXPORTED = {"jc": {"Checkpoint": get_type_hints(jax_cutlass.load_checkpoint)["return"]}}
INTRODUCTION = """# Reference

Every public name, with `import jax_cutlass as jc`. `docs/make_reference.py` writes this page from the docstrings.
[Products](products.md) and [Training](training.md) explain the arguments at more length."""

_WIDTH = 100
_LINEN_FIELDS = {"parent", "name"}  # Linen adds these to every module's constructor.


def page() -> str:
    parts = [INTRODUCTION]
    for prefix, module in MODULES.items():
        members = {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
        members = {name: member for name, member in members.items() if not inspect.ismodule(member)}
        members |= UNEXPORTED.get(prefix, {})
        links = (f"[`{name.rpartition('.')[2]}`](#{name.replace('.', '').lower()})" for name in members)
        parts += [f"## `{prefix}`", _prose(module.__doc__), ", ".join(links)]
        for name, member in members.items():
            parts += [f"### `{name}`", *(_class if inspect.isclass(member) else _function)(name, member)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _function(name: str, function: Callable[..., Any]) -> list[str]:
    return [_signature(name, function), _prose(function.__doc__)]


def _class(name: str, cls: type) -> Iterator[str]:
    own = [base for base in cls.__mro__ if _is_ours(base)]
    members = {key: member for base in reversed(own) for key, member in vars(base).items()}
    # A quantized array's constructor takes its leaves, and users call `from_parts` instead.
    if "__init__" in members and "from_parts" not in members and name.startswith("jc."):
        yield _signature(name, members["__init__"])
    yield _prose(cls.__doc__)

    attributes = {key: text for base in reversed(own) for key, text in _documented_fields(base)}
    attributes |= {key: one.__doc__ for key, one in members.items() if isinstance(one, property | cached_property)}
    public = {key: " ".join(text.split()) for key, text in attributes.items() if text and not key.startswith("_")}
    yield "\n".join(f"- `{key}`: {text}" for key, text in public.items())

    for key, member in members.items():
        is_operator = key == "__call__" or (key == "__getitem__" and member.__doc__)
        is_public = is_operator or not (key.startswith(("_", "tree_")) or key == "setup")
        is_method = inspect.isfunction(member) or isinstance(member, classmethod)
        if is_public and is_method and _is_ours(member):  # A field's default may be a function of JAX's.
            yield f"#### `{name}.{key}`"
            yield from _function("layer" if key == "__call__" else key, getattr(cls, key))


def _is_ours(member: Any) -> bool:
    return member.__module__.startswith("jax_cutlass")


def _documented_fields(cls: type) -> Iterator[tuple[str, str]]:
    """Python discards the string that follows a field, so it is read from the source."""
    module = ast.parse(Path(inspect.getfile(cls)).read_text(encoding="utf-8"))
    (definition,) = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == cls.__name__)
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=field)), ast.Expr(value=ast.Constant(value=str(text))):
                yield field, text


def _signature(name: str, function: Callable[..., Any]) -> str:
    words: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self" or (function.__name__ == "__init__" and parameter.name in _LINEN_FIELDS):
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        bare = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        words.append(bare if parameter.default is parameter.empty else f"{bare}={_default(parameter.default)}")
    text = textwrap.fill(f"{name}({', '.join(words)})", _WIDTH, subsequent_indent="    ")
    return f"```text\n{text}\n```"


def _default(value: Any) -> str:
    if value is None or isinstance(value, int | float | str | tuple):
        return repr(value).replace("'", '"')
    return value.__name__ if inspect.isclass(value) else "..."  # A dtype, or else an initialiser.


def _prose(docstring: str | None) -> str:
    """As Markdown, in which the entries under `Args:` are a list."""

    def as_list(section: re.Match[str]) -> str:
        return re.sub(r"^([\w*]+):", r"- `\1`:", textwrap.dedent(section[1]), flags=re.MULTILINE)

    text = inspect.cleandoc(docstring or "").replace("::\n", ":\n")
    return re.sub(r"^Args:\n((?: .*\n?)+)", as_list, text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
