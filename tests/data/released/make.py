"""Pins a release: stores a `jax.export` program for CUDA under each name in `programs.py`, and the public interface.

It needs no GPU and no build. Run it on the release itself, with flatbuffers, Flax and the oldest supported JAX:

    PYTHONPATH=.:tests/released python tests/data/released/make.py

For the next release, raise `RELEASE`. Programs made by later code would prove nothing about an earlier release.
"""

import contextlib
import functools
import io
import json
import re
import tarfile
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape
from programs import NAMES
from released_inputs import is_quantized
from released_program import DATA, Program
from released_signatures import breaks, interface

import jax_cutlass as jc
from jax_cutlass._cuda.plans import choose, gpu, persistent, variants
from jax_cutlass._cuda.plans.streamer import StreamerPlan

RELEASE = 2
ROOT = DATA.parents[2]
E4M3, E5M2, F32, I32 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float32, jnp.int32


def dtype_of(p):
    return jnp.float16 if p.has("fp16") else F32 if p.has("fp32") else jnp.bfloat16


def weight(p, name, g):
    k, n = p.weight_sides(name)
    w = Shape((g, k, n), (E5M2 if p.has("w5") else E4M3) if p.has("plain") else dtype_of(p))

    def converted(w):
        if p.has("int4"):
            size = p.group_size
            shape = (g, -(-k // size) if size else 1, n)
            scales = jnp.ones(shape, F32 if p.has("scales32") else jnp.float16 if p.has("scales16") else jnp.bfloat16)
            zeros = jnp.ones(shape, I32) if p.has("zeros") else None
            g_idx = np.arange(k)[::-1] // size if p.has("g_idx") and k > size else None
            w = jc.Int4Array.from_parts(w.astype(I32), scales, zeros, group_size=size, g_idx=g_idx)
        elif p.has("mxfp4", "nvfp4"):
            w = jc.quantize_fp4(w, format="mxfp4" if p.has("mxfp4") else "nvfp4")
            w = jc.Fp4Array.from_parts(*w.to_parts()[:2], jnp.ones((g, n))) if p.has("apart") else w
        elif p.has("fp8"):
            w = jc.quantize_fp8(w, block=p.block(name))
        return w.mT if p.has("transposed") else w

    return jax.eval_shape(converted, w)


def product(p):
    (m, k, n, g), dtype = p.numbers("m k n g"), dtype_of(p)
    scatters = p.has("scatter", "atomic", "unique")
    rows = m + 3 if p.has("unique") else m // 2 + 1 if scatters else m
    x = Shape((m // 2 + 2 if p.has("gather") else m, k), (E5M2 if p.has("x5") else E4M3) if p.has("plain") else dtype)
    if p.has("x1", "x128", "token"):
        x = jax.eval_shape(lambda x: jc.quantize_fp8(x, block=p.block("x"), contract_axis=-1), x)
    optional = {
        "gather": p.has("gather") and Shape((m,), I32),
        "scatter": scatters and Shape((m,), I32),
        "row_scale": p.has("row_scale") and Shape((m,), F32),
        "bias": p.has("bias", "bias32") and Shape((g, n), F32 if p.has("bias32") else dtype),
        "alpha": p.has("alpha") and Shape((), F32),
        "c": p.has("c", "c32") and Shape((rows, n), F32 if p.has("c32") else dtype),
        "beta": p.has("beta") and Shape((), F32),
        "group_offset": p.has("offset", "offset1") and Shape((1,) * p.has("offset1"), I32),
    }
    arrays = {name: shape for name, shape in optional.items() if shape is not False}
    arrays |= {"x": x, "w": weight(p, "w", g), "group_sizes": Shape((g + ("group_offset" in arrays),), I32)}
    options = {
        "transpose_w": p.has("transposed"),
        "out_dtype": F32 if p.has("out32") else dtype,
        "quantize": "fp8" if p.has("train") else None,
        "implementation": "cutlass",
    }

    def dense(x, w, group_sizes, bias=None, **more):
        def multiply(x, w, bias):
            return jc.matmul(x, w, bias=bias, **more, **options)

        if g == 1:
            return multiply(x, *jax.tree.map(lambda leaf: leaf[0], (w, bias)))
        return jax.vmap(multiply)(x.reshape(g, -1, k), w, bias).reshape(m, n)

    scatter = {"num_rows": rows, "unique_indices": p.has("unique"), "deterministic": not p.has("atomic")}
    return dense if p.has("equal") else functools.partial(jc.grouped_matmul, **options, **scatter), arrays


def moe(p):
    (t, e, top, h), dtype = p.numbers("t e top h"), dtype_of(p)

    def halves(one):
        return (one, one) if p.has("pair") else one

    arrays = {"x": Shape((t, h), dtype), "expert_ids": Shape((t, top), I32), "gates": Shape((t, top), F32)}
    arrays |= {"w_in": halves(weight(p, "w_in", e)), "w_out": weight(p, "w_out", e)}
    if p.has("bias", "bias32"):
        dtype = F32 if p.has("bias32") else dtype
        arrays |= {"bias_in": halves(Shape((e, p.weight_sides("w_in")[1]), dtype)), "bias_out": Shape((e, h), dtype)}
    options = {"quantize": "fp8" if p.has("train") else None, "transpose_w": p.has("transposed")}
    return functools.partial(jc.moe, activation=p.activation, **options, implementation="cutlass"), arrays


def multi(p):
    sizes = [(5, 16, 24), (70, 19, 3), (0, 8, 8), (3, 0, 5), (1, 40, 67), (2, 8, 0)]
    arrays = {
        "xs": [Shape((m, k), dtype_of(p)) for m, k, _ in sizes],
        "ws": [Shape((k, n), dtype_of(p)) for _, k, n in sizes],
    }
    out_dtype = F32 if p.has("out32") else None
    return functools.partial(jc.multi_matmul, out_dtype=out_dtype, implementation="cutlass"), arrays


def quantize(p):
    options = {"block": p.block("a"), "contract_axis": int(p.words["axis"]), "implementation": "cutlass"}
    return lambda a: jc.quantize_fp8(a, **options).to_parts(), {"a": Shape(p.numbers("g m k"), dtype_of(p))}


def route(p):
    t, top, e = p.numbers("t top e")
    function = functools.partial(jc.route, num_experts=e, implementation="cutlass")
    return lambda expert_ids: tuple(function(expert_ids)), {"expert_ids": Shape((t, top), I32)}


def choose_experts(p):
    shape = p.numbers("t e")
    arrays = {"logits": Shape(shape, dtype_of(p))} | ({"bias": Shape(shape[1:], F32)} if p.has("bias") else {})
    return functools.partial(jc.choose_experts, **p.router, implementation="cutlass"), arrays


def streamer_plan(p, sizes, _):
    word, table = ("mma", variants.STREAMER) if p.has("mma") else ("wgmma", variants.WGMMA)
    rows = (v for v in table if (v.recipe, getattr(v, "transpose_w", True)) == (sizes.recipe.name, sizes.transpose_w))
    variant = next(v for v in rows if f"{v.tokens}x{v.channels}x{v.depth}" == p.words[word])
    return StreamerPlan(variant, int(p.words.get("split", 1)), 5 * p.has("stream"), sizes.w)


def forced(p):
    """The contexts that give small sizes the plans of large ones."""
    yield gpu.forced_capability(p.capability)
    yield gpu.forced_family("large" if p.has("large") else None)
    if p.has("dynamic"):
        yield mock.patch.object(persistent, "_count_clusters", lambda gpu: 0)
    if p.has("halved"):
        yield mock.patch.object(persistent, "_count_splits", lambda *_: 2)
    if p.has("tile"):
        tiles = [v for v in variants.TILED if f"{v.tokens}x{v.channels}x{v.vector}" == p.words["tile"]]
        yield mock.patch.object(variants, "TILED", tiles)
    if p.has("mma", "wgmma"):
        family = SimpleNamespace(
            takes=lambda sizes, _: (
                (sizes.recipe.name == "w8a8") == (sizes.w.bits == 8 and p.has("wgmma", "x1", "x128", "token"))
                and (sizes.recipe.name != "w4a8" or p.has("wgmma"))
            ),
            plan=functools.partial(streamer_plan, p),
        )
        yield mock.patch.object(choose, "_in_order", lambda *_: [family])


def export(p):
    function, arrays = globals()[p.operation](p)
    frozen = [name for name, a in arrays.items() if any(map(is_quantized, jax.tree.leaves(a, is_leaf=is_quantized)))]

    def program(dy=None, **given):
        if dy is None:
            return {"y": function(**given)}
        floats = {name: a for name, a in given.items() if name not in frozen and jax.tree.leaves(a)[0].dtype != I32}
        y, pull = jax.vjp(lambda floats: function(**given | floats), floats)
        return {"y": y} | pull(dy)[0]

    jax.clear_caches()  # They do not know of the patches.
    with contextlib.ExitStack() as stack:
        for context in forced(p):
            stack.enter_context(context)
        arrays |= {"dy": jax.eval_shape(program, **arrays)["y"]} if p.has("grad") else {}
        return jax.export.export(jax.jit(program), platforms=["cuda"], disabled_checks=jc.export_checks())(**arrays)


def names_left_out(programs):
    """The operations, buffers and attributes that the handler reads, and that no program has."""
    sources = "".join(path.read_text() for path in (ROOT / "cpp/ffi").glob("*.cc"))
    read = re.findall(r'(?:\ba\.\w+\(|\{)"(\w+)"[,)]', sources)
    calls = (line for program in programs for line in program.mlir_module().splitlines() if "@jax_cutlass_" in line)
    return sorted(set(read) - set(re.findall(r"\w+", "".join(calls))))


def store_programs():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or a program would hold the paths of its sources.
    programs = {f"{name} release={RELEASE}": export(Program(name)) for name in NAMES}
    assert not (missing := names_left_out(programs.values())), f"programs.py needs programs that have {missing}"
    with tarfile.open(DATA / f"exports_{RELEASE}.tar.xz", "w:xz") as archive:
        for name, program in programs.items():
            data, member = program.serialize(), tarfile.TarInfo(name)
            assert b".py" not in data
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
