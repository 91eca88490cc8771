"""Pins a release: stores the public interface, and a `jax.export` program for CUDA under each name in `programs.py`.

Beside each program goes what the portable path gives for its seeded arguments. It needs no GPU and no build. Run it on
the release itself, with flatbuffers, Flax and the oldest supported JAX:

    PYTHONPATH=.:tests/released python tests/data/released/make.py

For the next release, raise `RELEASE` and list its new programs. Later code's would prove nothing about an earlier one.
"""

import contextlib
import dataclasses
import functools
import io
import json
import math
import re
import tarfile
from types import SimpleNamespace
from unittest import mock

import functions
import jax
import numpy as np
import programs
from released_inputs import draw
from released_program import DATA, OUTPUTS, Program, members
from released_signatures import breaks, interface

import jax_cutlass as jc
from jax_cutlass._cuda.plans import choose, gpu, last_columns, persistent, variants
from jax_cutlass._cuda.plans.streamer import StreamerPlan
from jax_cutlass._formats.recipes import RECIPES

RELEASE = 3
ROOT = DATA.parents[2]


def only_streamer(p):
    """A family that has the one tile which the name gives."""
    word, table = ("mma", variants.STREAMER) if p.has("mma") else ("wgmma", variants.WGMMA)
    rows = [v for v in table if f"{v.tokens}x{v.channels}x{v.depth}" == p.words[word]]

    def variant(sizes, _):
        kind = sizes.recipe.name, sizes.transpose_w
        return next((v for v in rows if (v.recipe, getattr(v, "transpose_w", True)) == kind), None)

    def plan(sizes, card):
        return StreamerPlan(variant(sizes, card), int(p.words.get("split", 1)), 5 * p.has("stream"), sizes.w)

    return SimpleNamespace(takes=variant, plan=plan)


def forced(p):
    """The contexts that give small sizes the plans of large ones."""
    yield gpu.forced_capability(p.capability)
    yield gpu.forced_family("large" if p.has("large") else None)
    if p.has("invariant"):
        yield jc.batch_invariant()
    if p.operation == "accumulate":  # For CUDA, `empty` is a custom call that the simulator's CPU lacks.
        yield mock.patch.object(jax.lax, "empty", jax.numpy.zeros)
    if p.has("left"):
        plan = persistent.plan
        yield mock.patch.object(persistent, "plan", lambda *a: dataclasses.replace(plan(*a), unswapped=True, splits=1))
        yield mock.patch.object(last_columns, "_LAUNCH", -math.inf)
    if p.has("tile"):
        tiles = [v for v in variants.TILED if f"{v.tokens}x{v.channels}x{v.vector}" == p.words["tile"]]
        yield mock.patch.object(variants, "TILED", tiles)
    if p.has("mma", "wgmma"):
        yield mock.patch.object(choose, "_in_order", lambda *_: [only_streamer(p)])


def export(p):
    """Returns the program, and its outputs on the portable path."""
    function, arrays = getattr(functions, p.operation)(p)

    def program(implementation, dy=None, **given):
        call = functools.partial(function, implementation=implementation)
        if dy is None:
            return {"y": call(**given)}
        floats = {name: a for name, a in given.items() if jax.tree.leaves(a)[0].dtype != np.int32}
        y, pull = jax.vjp(lambda floats: call(**given | floats), floats)
        return {"y": y} | pull(dy)[0]

    kernels, portable = (jax.jit(functools.partial(program, each)) for each in ("cutlass", "xla"))
    arrays |= {"dy": jax.eval_shape(portable, **arrays)["y"]} if p.has("grad") else {}
    jax.clear_caches()  # They do not know of the patches.
    with contextlib.ExitStack() as stack:
        for context in forced(p):
            stack.enter_context(context)
        exported = jax.export.export(kernels, platforms=["cuda"], disabled_checks=jc.export_checks())(**arrays)
    return exported, jax.tree.leaves(portable(**draw(p, exported)[0]))


def launches_of(serialized):
    """Returns the attributes of each of a program's launches, as text."""
    module = jax.export.deserialize(bytearray(serialized)).mlir_module()
    launches = re.findall(r"launch\d+ = \{(.*?)\}", module)
    return [dict(re.findall(r'(\w+) = "?((?<=")[^"]*|\S+)', launch)) for launch in launches]


def names_left_out(launches):
    """The operations, families, buffers and attributes that the handler reads, and that no launch has."""
    sources = "".join(path.read_text() for path in (ROOT / "cpp/ffi").glob("*.cc"))
    read = re.findall(r'(?:\ba\.[\w<>]+\(|\(a, |\{|family == )"(\w+)"[,)]', sources)
    stored = re.findall(r"\w+", str(launches))
    return sorted(set(read) - {*stored, *(word.removesuffix("0") for word in stored)})  # A list numbers its buffers.


def runs(launch, variant):
    """Whether a launch names this row of a table of variants."""
    if isinstance(variant, variants.TiledVariant):
        wanted = {"family": "tiled", "vector": variant.vector}
        recipe = "w12a16" if variant.is_compressed else "w4a16" if variant.is_quantized else "w16a16"
        recipe = RECIPES["tf32" if variant.is_tf32 else recipe]
    else:
        wanted = {"family": "streamer", "depth": variant.depth, "wgmma": int(variant in variants.WGMMA)}
        wanted["transpose_w"], recipe = int(getattr(variant, "transpose_w", True)), RECIPES[variant.recipe]
    wanted |= {"tokens": variant.tokens, "channels": variant.channels}
    return (
        all(launch.get(name) == str(value) for name, value in wanted.items())
        and launch.get("x_format") in (format.call_name for format in recipe.x)
        and launch["w_format"] in (format.call_name for format in recipe.weights)
        and (launch["w_format"] != "float" or (launch["element"] == "float32") == (recipe.name == "tf32"))
    )


def variants_left_out(launches):
    rows = *variants.STREAMER, *variants.WGMMA, *variants.TILED
    return [variant for variant in rows if not any(runs(launch, variant) for launch in launches)]


def store_programs():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or a program would hold the paths of its sources.
    path, files = DATA / f"exports_{RELEASE}.tar.xz", {}
    earlier = members(other for other in DATA.glob("exports_*.tar.xz") if other != path)
    launches = [launch for name, data in earlier.items() if not name.endswith(OUTPUTS) for launch in launches_of(data)]
    for words in programs.names(variants_left_out(launches)):
        name, outputs = f"{words} release={RELEASE}", io.BytesIO()
        exported, arrays = export(Program(name))
        np.savez(outputs, *(np.asarray(a, a.dtype if a.dtype == np.int32 else np.float32) for a in arrays))
        files |= {name: exported.serialize(), name + OUTPUTS: outputs.getvalue()}
        assert b".py" not in files[name]
        launches += launches_of(files[name])
    missing = names_left_out(launches) + variants_left_out(launches)
    assert not missing, f"programs.py needs programs that have {missing}"
    with tarfile.open(path, "w:xz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def store_interface():
    """It only grows, so the latest stands for every release."""
    path, now = DATA / "signatures.json", interface()
    assert not (faults := list(breaks(json.loads(path.read_text()), now))), faults
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in now.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    oldest = f'"jax>={jax.__version__}"' in (ROOT / "pyproject.toml").read_text()
    assert oldest, "Use the oldest supported JAX, which might not read a newer one's programs."
    store_interface()
    store_programs()
