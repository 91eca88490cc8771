"""Compiled products: their memory, their replay, and their life outside the process."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from product_oracle import assert_close, assert_matches_oracle, differentiated
from product_problems import Problem

import jax_cutlass as jc


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def test_the_portable_path_does_not_expand_to_every_group():
    g, m, k = 64, 32768, 1024
    arrays = {"x": shaped(m, k), "w": shaped(g, k, k), "group_sizes": shaped(g, dtype=jnp.int32)}
    compiled = differentiated(implementation="xla").lower(arrays, shaped(m, k)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * g * m * k / 4


@pytest.mark.gpu
@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize("indices", [(), ("gather",), ("gather", "scatter")])
def test_temporaries_are_under_one_percent(indices, transpose_w):
    g, m, k = 8, 8192, 1024
    arrays = {"x": shaped(m, k), "w": shaped(g, k, k), "group_sizes": shaped(g, dtype=jnp.int32)}
    arrays |= {name: shaped(m, dtype=jnp.int32) for name in indices}
    options = {"num_rows": m, "unique_indices": True, "transpose_w": transpose_w, "implementation": "cutlass"}
    product = jax.jit(lambda arrays: jc.grouped_matmul(**arrays, **options))
    memory = product.lower(arrays | {"bias": shaped(g, k)}).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 100


def test_a_donated_c_is_updated_in_place(implementation):
    arrays, dy = Problem(512, 64, 512, 2, "c beta").draw("ragged")
    others, c = {name: array for name, array in arrays.items() if name != "c"}, jax.device_put(arrays["c"])
    c = jax.jit(jnp.copy)(c)  # On the CPU, the first may share NumPy's memory.
    update = jax.jit(
        lambda c, others: jc.grouped_matmul(**others, c=c, implementation=implementation), donate_argnums=0
    )
    compiled, address = update.lower(c, others).compile(), c.unsafe_buffer_pointer()
    y = compiled(c, others)
    assert_matches_oracle({"y": y}, arrays, dy)
    assert y.unsafe_buffer_pointer() == address
    if implementation == "cutlass":
        assert compiled.memory_analysis().temp_size_in_bytes < y.nbytes / 10


def test_an_undonated_c_is_left_alone(implementation):
    arrays, dy = Problem(512, 64, 512, 2, "c beta").draw("ragged")
    placed = jax.device_put(arrays)
    y = jax.jit(functools.partial(jc.grouped_matmul, implementation=implementation))(**placed)
    assert_matches_oracle({"y": y}, arrays, dy)
    assert_close(placed["c"], arrays["c"], name="c")


@pytest.mark.parametrize("rows", [8, 640])
def test_replay_reads_new_sizes_and_buffers(implementation, rows):
    problem, kept = Problem(rows, 64, 136, 2), []
    arrays, dy = problem.draw("full")
    arrays["w"] = np.where(arrays["w"] == arrays["w"], arrays["w"], np.ones_like(arrays["w"]))
    # Even one call makes a CUDA graph.
    options = {"xla_gpu_graph_min_graph_size": 1} if implementation == "cutlass" else {}
    compiled = differentiated(implementation=implementation).lower(arrays, dy).compile(options)
    for step, sizes in enumerate([(8, 0), (0, 8), (3, 5)] * 3):
        arrays = arrays | {"group_sizes": np.array(sizes, np.int32) * (rows // 8), "x": np.roll(arrays["x"], 1, 0)}
        placed = jax.device_put((arrays, dy))
        got = compiled(*placed)
        assert_matches_oracle(got, arrays, dy, step=step)
        if step < 3:  # At first the buffers move. Later ones come back to the same addresses.
            kept.append((placed, got))
        del placed, got


@pytest.mark.not_simulated
def test_export_round_trip(implementation):
    problem = Problem(48, 16, 24, 3, "gather")
    arrays, dy = problem.draw("wild")
    function = differentiated(implementation=implementation)
    exported = jax.export.export(function, platforms=platform(implementation), disabled_checks=jc.export_checks())
    assert_matches_oracle(exported(arrays, dy).call(arrays, dy), arrays, dy)


def platform(implementation):
    return ["cuda" if implementation == "cutlass" else "cpu"]


def test_export_for_two_platforms_needs_the_checks():
    arrays, dy = Problem(48, 16, 24, 3, "gather scatter").draw("wild")
    export = functools.partial(jax.export.export, differentiated(num_rows=len(dy)), platforms=("cpu", "cuda"))
    with pytest.raises(ValueError, match="jax_cutlass_"):
        export()(arrays, dy)
    exported = export(disabled_checks=jc.export_checks())(arrays, dy)
    assert 'operation = "weight_gradient"' in exported.mlir_module()
    assert_matches_oracle(exported.call(arrays, dy), arrays, dy)


def test_export_with_a_symbolic_number_of_rows():
    (rows,), w = jax.export.symbolic_shape("rows"), np.ones((2, 4, 6), jnp.bfloat16)
    export = functools.partial(jax.export.export, platforms=("cpu", "cuda"))
    dense = export(jax.jit(lambda x: jc.matmul(x, w[0])))(shaped(rows, 4))
    with pytest.warns(jc.FallbackWarning, match="symbolic"):
        grouped = export(jax.jit(lambda x: jc.grouped_matmul(x, w, [2, 200])))(shaped(rows, 4))
    for m in (3, 300):
        x = np.ones((m, 4), jnp.bfloat16)
        assert_close(dense.call(x), np.full((m, 6), 4))
        assert_close(grouped.call(x), np.where(np.arange(m)[:, None] < 202, np.full(6, 4), 0))


def test_a_block_and_its_gradient_export_with_a_symbolic_number_of_tokens():
    (tokens,), rng = jax.export.symbolic_shape("tokens"), np.random.default_rng(0)
    router, w_in, w_out = (
        (rng.standard_normal(shape) / 4).astype(jnp.bfloat16) for shape in ((16, 4), (4, 16, 32), (4, 16, 16))
    )

    @jax.jit
    def step(x):
        y, pull = jax.vjp(lambda x: jc.moe_block(x, jc.Router(router, 2), w_in, w_out, implementation="xla"), x)
        return y, *pull(x)

    exported = jax.export.export(step)(shaped(tokens, 16))
    for m in (3, 70):
        x = rng.standard_normal((m, 16)).astype(jnp.bfloat16)
        np.testing.assert_allclose(np.float32(exported.call(x)), np.float32(step(x)), atol=0.05)


CACHED_PROGRAM = """
import jax, numpy as np, jax_cutlass as jc
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
x, w = np.ones((16, 8), np.float16), np.ones((2, 8, 8), np.float16)
with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])):
    step = jax.jit(jax.grad(lambda w, x, sizes: jc.grouped_matmul(x, w, sizes).sum()))
    arguments = w, jax.device_put(x, jax.P("data")), np.array([5, 11])
    assert np.asarray(step(*arguments))[1, 0, 0] == 11
    print(step.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text())
"""


def test_a_second_process_hits_the_compilation_cache(tmp_path):
    def run():
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": "cpu"}
        lowering = subprocess.check_output([sys.executable, "-c", CACHED_PROGRAM], env=environment, text=True)
        return sorted(path.name for path in tmp_path.glob("*-cache")), lowering

    entries, cuda_lowering = run()
    assert entries
    assert 'operation = "weight_gradient"' in cuda_lowering
    assert run() == (entries, cuda_lowering)
