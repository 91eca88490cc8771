"""Wrote exports.tar.xz: a serialized `jax.export` program for CUDA under each name in `programs.py`.

It needs no GPU. It ran on the oldest supported JAX, 0.10.2, with flatbuffers, and with `PYTHONPATH` set to a checkout
of release 00350c9 and to `tests/released`. Programs made by any later code would prove nothing about that release.
"""

import contextlib
import functools
import io
import tarfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct as Shape
from programs import NAMES
from released_program import DATA, Program

import jax_cutlass as jc
from jax_cutlass._cuda import dispatch, gpu, hopper_plan, streamer_variants, tiled_plan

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
        w = jc.quantize_fp8(w) if p.has("fp8") else w
        return w.mT if p.has("transposed") else w

    return jax.eval_shape(converted, w)


def product(p):
    (m, k, n, g), dtype = p.numbers("m k n g"), dtype_of(p)
    scatters = p.has("scatter", "atomic", "unique")
    rows = m + 3 if p.has("unique") else m // 2 + 1 if scatters else m
    x = Shape((m // 2 + 2 if p.has("gather") else m, k), (E5M2 if p.has("x5") else E4M3) if p.has("plain") else dtype)
    if p.has("x1", "x128"):
        x = jax.eval_shape(lambda x: jc.quantize_fp8(x, block=(1 if p.has("x1") else 128, 128), contract_axis=-1), x)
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
    quantize = "fp8" if p.has("train") else None
    return functools.partial(jc.moe, activation=p.activation, quantize=quantize, implementation="cutlass"), arrays


def multi(p):
    sizes = [(5, 16, 24), (70, 19, 3), (0, 8, 8), (3, 0, 5), (1, 40, 67), (2, 8, 0)]
    arrays = {
        "xs": [Shape((m, k), dtype_of(p)) for m, k, _ in sizes],
        "ws": [Shape((k, n), dtype_of(p)) for _, k, n in sizes],
    }
    out_dtype = F32 if p.has("out32") else None
    return functools.partial(jc.multi_matmul, out_dtype=out_dtype, implementation="cutlass"), arrays


def quantize(p):
    rows, axis = p.numbers("block axis")
    options = {"block": (rows, 128), "contract_axis": axis, "implementation": "cutlass"}
    return lambda a: jc.quantize_fp8(a, **options).to_parts(), {"a": Shape(p.numbers("g m k"), dtype_of(p))}


def route(p):
    t, top, e = p.numbers("t top e")
    function = functools.partial(jc.route, num_experts=e, implementation="cutlass")
    return lambda expert_ids: tuple(function(expert_ids)), {"expert_ids": Shape((t, top), I32)}


def forced(p):
    """The contexts that give small sizes the plans of large ones."""
    yield gpu.forced_capability(p.capability)
    yield gpu.forced_family("large" if p.has("large") else None)
    if p.has("dynamic"):
        yield mock.patch.object(hopper_plan, "_FEW_TILES", 0)
    if p.has("halved"):
        yield mock.patch.object(hopper_plan, "_count_splits", lambda sizes: 2)
    if p.has("tile"):
        variants = [v for v in tiled_plan.VARIANTS if f"{v.tokens}x{v.channels}x{v.vector}" == p.words["tile"]]
        yield mock.patch.object(tiled_plan, "VARIANTS", variants)
    for word, table in (("mma", streamer_variants.VARIANTS), ("wgmma", streamer_variants.WGMMA_VARIANTS)):
        if p.has(word):
            variants = {v.format: v for v in table if f"{v.tokens}x{v.channels}x{v.depth}" == p.words[word]}
            partition = int(p.words.get("split", 1)), int(p.words.get("stream", 0))
            plans = {format: streamer_variants.Plan(variant, *partition) for format, variant in variants.items()}
            yield mock.patch.object(dispatch, "_streamer_plan", lambda sizes, plans=plans: plans[sizes.format])


def is_quantized(node):
    return isinstance(node, jc.Fp8Array | jc.Int4Array)


def as_leaves(node):
    """An export takes plain containers, so a quantized array goes in as a dict of its stored leaves."""
    return {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(node)} if is_quantized(node) else node


def export(p):
    function, arrays = globals()[p.operation](p)
    frozen = [name for name, a in arrays.items() if any(map(is_quantized, jax.tree.leaves(a, is_leaf=is_quantized)))]

    def rebuilt(like, leaves):
        return jax.tree.map_with_path(lambda path, _: leaves[path[0].name], like) if is_quantized(like) else leaves

    def program(dy=None, **leaves):
        given = jax.tree.map(rebuilt, arrays, leaves, is_leaf=is_quantized)
        if dy is None:
            return {"y": function(**given)}
        floats = {name: a for name, a in given.items() if name not in frozen and jax.tree.leaves(a)[0].dtype != I32}
        y, pull = jax.vjp(lambda floats: function(**given | floats), floats)
        return {"y": y} | pull(dy)[0]

    with contextlib.ExitStack() as stack:
        for context in forced(p):
            stack.enter_context(context)
        inputs = jax.tree.map(as_leaves, arrays, is_leaf=is_quantized)
        inputs |= {"dy": jax.eval_shape(program, **inputs)["y"]} if p.has("grad") else {}
        return jax.export.export(jax.jit(program), platforms=["cuda"], disabled_checks=jc.export_checks())(**inputs)


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or a program would hold the paths of its sources.
    with tarfile.open(DATA / "exports.tar.xz", "w:xz") as archive:
        for name in NAMES:
            print(name, flush=True)
            data = export(Program(name)).serialize()
            assert b".py" not in data
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
