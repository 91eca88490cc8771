"""Wrote signatures.json, the public interface. It ran like `make_exports.py`, with Flax 0.12.8."""

import json

from released_program import DATA
from released_signatures import interface

lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in interface().items()]
(DATA / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
