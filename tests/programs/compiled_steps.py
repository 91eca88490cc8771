"""Training steps for XLA's GPU compiler, and the passes that they make over arrays the size of a weight."""

import math
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from gpu_compiler import Compiled, h100s
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_cutlass as jc

LAYERS, EXPERTS, H, INNER, TOKENS = 3, 16, 1024, 1536, 2560
_VIEWS = "parameter", "get-tuple-element", "bitcast", "tuple", "while", "opt-barrier", "conditional", "call"


def compile_step(*, shape=(1, 1), experts=None, hidden=None, remat=True, way="accumulated", **options):
    """The tokens are split over both axes of a mesh ("data", "model"), and each device has `TOKENS` of them."""
    devices = np.reshape(h100s(math.prod(shape)), shape)
    mesh = Mesh(devices, ("data", "model"), (AxisType.Explicit,) * 2)

    def placed(shape, dtype, *axes):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(None, *axes)))

    def loss(weights, batch):
        x, ids, gates = batch

        def layer(x, own):
            return x + jc.moe(x, own[:2], own[2], ids, gates, implementation="cutlass", **options), None

        y, _ = lax.scan(jax.checkpoint(layer) if remat else layer, x, weights)
        return jnp.square(y.astype(jnp.float32)).mean()

    def gradient(weights, batches):
        return jax.value_and_grad(loss)(weights, jax.tree.map(lambda a: a[0], batches))

    def loop(weights, batches):
        def add(sums, batch):
            return jax.tree.map(jnp.add, sums, jax.grad(loss)(weights, batch)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]

    w_in = placed((LAYERS, EXPERTS, H, INNER), jnp.float32, experts, hidden)
    w_out = placed((LAYERS, EXPERTS, INNER, H), jnp.float32, experts, None, hidden)
    tokens = ("data", "model") if mesh.size > 1 else None
    columns = (H, jnp.bfloat16), (2, jnp.int32), (2, jnp.float32)
    batches = [placed((4, TOKENS * mesh.size, width), dtype, tokens) for width, dtype in columns]
    step = jax.jit({"accumulated": jc.accumulate_gradients(loss, True), "gradient": gradient, "loop": loop}[way])
    executable = step.lower((w_in, w_in, w_out), batches).compile()
    memory = executable.memory_analysis()
    return Compiled(executable.as_text(), memory.temp_size_in_bytes, memory.alias_size_in_bytes)


def weight_passes(text, experts=EXPERTS):
    """Counts what writes a matrix for each of a device's experts, by `(the number of loops around it, what, dtype)`.

    Loops with no known count are an exchange's further rounds, which seldom run, and are left out.
    """
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))
    passes = Counter()

    def visit(name, depth):
        for results, opcode, rest in re.findall(r"^ +(?:ROOT )?%\S+ = (.*?) ([a-z-]+)\((.*)$", bodies[name], re.M):
            if opcode == "while" and "known_trip_count" in rest:
                visit(re.search(r"body=(%[\w.-]+)", rest)[1], depth + 1)
            if opcode in _VIEWS or opcode.endswith("-start") or "AllocateBuffer" in rest:
                continue
            called = re.search(r"calls=(%[\w.-]+)", rest)
            launches = re.findall(r"operation = \W+(\w+)", bodies[called[1]] if called else rest)
            for dtype, sizes in re.findall(r"(\w+)\[([\d,]+)\]", results):
                size = math.prod(map(int, sizes.split(",")))
                if size in (experts * H * INNER, LAYERS * experts * H * INNER):
                    passes[depth, launches[-1] if launches else opcode.removesuffix("-done"), dtype] += 1

    visit("ENTRY", 0)
    return dict(passes)
