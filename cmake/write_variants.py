"""Writes the planners' tables of variants as C++ initializers, so that the two sides of the FFI cannot disagree."""

import argparse
import runpy
from pathlib import Path
from typing import Any

TABLES = ("STREAMER", "WGMMA", "TILED")


def literal(value: str | int) -> str:
    """Spells a recipe as its constant in cpp/kernels/formats/recipes.h, such as `kPlainW8A8` for "plain w8a8"."""
    return "k" + value.title().replace(" ", "") if isinstance(value, str) else str(value).lower()


def initializer(row: Any) -> str:
    return "{" + ", ".join(f".{field} = {literal(value)}" for field, value in row._asdict().items()) + "},\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="variants.py")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()

    tables = runpy.run_path(args.source)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in TABLES:
        file, text = args.folder / f"{name.lower()}.inc", "".join(map(initializer, tables[name]))
        if not file.exists() or file.read_text() != text:  # A new date would recompile the family.
            file.write_text(text)


if __name__ == "__main__":
    main()
