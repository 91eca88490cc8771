"""Seeded inputs for a stored program, and the numbers that its quantized ones stand for.

The `*_v1` layouts are decoded here in NumPy, so that they cannot drift together with the library.
"""

import dataclasses
import itertools
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc

# Where each bit of half a word of FP4 codes is stored, counting from the start of that half and wrapping
_FP4_PLACES = (0, 1, 2, 9, 4, 5, 6, 13, 10, 11, 12, 19, 14, 7, 8, 15)


def is_quantized(node):
    return isinstance(node, jc.Fp8Array | jc.Int4Array | jc.Fp4Array)


def draw(program, exported):
    """`(arguments, numbers)`: what the program takes, and the same with each quantized array in float64."""
    rng = np.random.RandomState(zlib.crc32(program.name.encode()))  # NumPy never changes this one's numbers.
    _, shapes = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    arguments, numbers = {}, {}

    def one(name, shape):
        if isinstance(shape, tuple | list):
            return map(type(shape), zip(*(one(name, part) for part in shape), strict=True))
        if isinstance(shape, jc.LowRank):
            return [jc.LowRank(one(name, shape.w)[0], *(one("factor", each)[0] for each in (shape.a, shape.b)))] * 2
        if isinstance(shape, jc.Router):
            return [jax.tree.map(lambda leaf: one(name, leaf)[0], shape)] * 2
        if isinstance(shape, jc.CompressedArray):
            array = _floats(rng, name, program.numbers("g k n"), program).astype(jnp.bfloat16)
            return jc.compress(array), array
        if is_quantized(shape):
            leaves, numbers = one(name, {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(shape)})
            return dataclasses.replace(shape, **leaves), numbers
        if isinstance(shape, dict):  # These are a quantized array's leaves.
            return (_fp8 if "values_v1" in shape else _int4 if program.has("int4") else _fp4)(rng, shape, program, name)
        if shape.dtype == np.int32:
            array = _indices(rng, name, shape.shape, program).astype(np.int32)
        else:
            array = _floats(rng, name, shape.shape, program).astype(shape.dtype)
        return array, array

    for name, shape in shapes.items():
        arguments[name], numbers[name] = one(name, shape)
    return arguments, numbers


def spread(per_block, sides, shape):
    """Repeats each entry over its block of the last two axes."""
    return np.float64(per_block).repeat(sides[0], -2).repeat(sides[1], -1)[..., : shape[-2], : shape[-1]]


def _floats(rng, name, shape, program):
    scale = 2.0 ** -round(np.log2(max(program.weight_sides(name)[0], 1)) / 2) if name in ("w", "w_in", "w_out") else 1
    if program.has("fp8", "train") and name in ("x", "dy", "w", "w_in", "w_out"):
        # Quantizing leaves these as they are, however the blocks lie.
        return scale * rng.choice([-7, 7], shape) / 2.0 ** rng.randint(2, 5, shape)
    if name in ("alpha", "beta", "gates"):
        return np.asarray(rng.uniform(0.3, 0.8, shape))
    if name in ("factor", "router", "shared", "shared_gate"):
        scale = program.numbers("h")[0] ** -0.5
    return scale * rng.standard_normal(shape)


def _indices(rng, name, shape, program):
    if name == "group_offset":
        return np.ones(shape)
    if name == "group_sizes":
        (m,), (g,) = program.numbers("m"), shape
        if program.has("equal") or g == 0:
            return np.full(g, m // max(g, 1))
        return rng.multinomial(max(m - 1, 0), np.full(g, 1 / g))  # The last row is in no group.
    if name == "expert_ids":
        (length,) = program.numbers("e")
    elif name == "adapter_ids":
        (length,) = program.numbers("adapters")
    elif name == "gather":
        length = program.numbers("m")[0] // 2 + 2
    else:
        (m,) = program.numbers("m")
        length = m + 3 if program.has("unique") else m // 2 + 1
    unique = name == "scatter" and program.has("unique")
    index = rng.choice(max(length, 1), shape, replace=not unique)
    index.flat[3::14], index.flat[10::14] = -1, length
    return index


def _oriented(stored, program):
    return stored if program.has("transposed") else stored.mT


def _fp8(rng, shapes, program, name):
    values = (40 * rng.standard_normal(shapes["values_v1"].shape)).astype(shapes["values_v1"].dtype)
    scales = (2 ** rng.uniform(-1, 1, shapes["scales_v1"].shape) / (40 if name == "x" else 300)).astype(np.float32)
    rows, depth = program.block(name)
    stored = np.float64(values) * spread(
        scales.mT if rows == 1 else scales, (rows, depth or values.shape[-1]), values.shape
    )
    return {"values_v1": values, "scales_v1": scales}, stored if name == "x" else _oriented(stored, program)


def _codes(rng, packed, k, n):
    """Random `[g, n, k]` codes, and the words that hold them."""
    g, strips, units, _ = packed.shape
    codes = np.zeros((g, 16 * strips, 32 * units), np.uint32)
    codes[:, :n, :k] = rng.randint(16, size=(g, n, k))
    digits = codes.reshape(g, strips, 2, 8, units, 2, 2, 4, 2).transpose(0, 1, 4, 3, 7, 5, 8, 6, 2)
    words = (digits.reshape(g, strips, units, 64, 8) << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return codes[:, :n, :k], words


def _by_element(leaf, group_size, k, n):
    g, strips, runs, width = leaf.shape
    digits = leaf.reshape(g, strips, runs, 8, width // 16, 2).transpose(0, 1, 5, 3, 2, 4)
    return spread(digits.reshape(g, 16 * strips, runs * width // 16), (1, group_size or k), (n, k))


def _fp4(rng, shapes, program, name):
    (k, n), is_mx = program.weight_sides(name), program.has("mxfp4")
    codes, words = _codes(rng, shapes["packed_v1"], k, n)
    bits = itertools.product((0, 16), enumerate(_FP4_PLACES))
    words = sum((words >> half + bit & 1) << (half + place) % 32 for half, (bit, place) in bits)
    scales = 2 ** rng.uniform(*((-5, -3) if is_mx else (5, 7)), shapes["scales_v1"].shape)
    scales = scales.astype(jnp.float8_e8m0fnu if is_mx else jnp.float8_e4m3fn)
    leaves = {"packed_v1": words.view(np.int32), "scales_v1": scales.view(np.uint8)}
    stored = np.float64(np.uint8(codes).view(jnp.float4_e2m1fn)) * _by_element(scales, 32 if is_mx else 16, k, n)
    if not is_mx:
        leaves["global_scale_v1"] = np.float32(2 ** rng.uniform(-11, -10, shapes["global_scale_v1"].shape))
        stored *= leaves["global_scale_v1"][..., None]
    return leaves, _oriented(stored, program)


def _int4(rng, shapes, program, name):
    (k, n), scales = program.weight_sides(name), shapes["scales_v1"]
    codes, words = _codes(rng, shapes["packed_v1"], k, n)
    leaves = {
        "packed_v1": words.view(np.int32),
        "scales_v1": rng.uniform(0.02, 0.05, scales.shape).astype(scales.dtype),
    }
    middle = 8.0
    if "zero_points_v1" in shapes:
        leaves["zero_points_v1"] = rng.randint(5, 11, scales.shape, np.uint8)
        middle = _by_element(leaves["zero_points_v1"], program.group_size, k, n)
    stored = (codes - middle) * _by_element(leaves["scales_v1"], program.group_size, k, n)
    if "order_v1" in shapes:
        leaves["order_v1"] = np.argsort(rng.uniform(size=(len(codes), k))).astype(np.int32)
        stored = np.take_along_axis(stored, np.argsort(leaves["order_v1"])[:, None], -1)
    return leaves, _oriented(stored, program)
