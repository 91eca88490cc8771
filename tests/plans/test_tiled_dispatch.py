"""Which products reach the tiled kernels, and on which cards. Nothing here needs a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from product_lowering import bf16, custom_calls, int32, launches

import jax_cutlass as jc
from jax_cutlass._core import extension
from jax_cutlass._cuda.plans.gpu import Gpu, forced_capability, this_gpu


def is_tiled(call):
    return 'family = "tiled"' in call


def tile_of(call):
    return tuple(int(re.search(rf"{name} = (\d+)", call)[1]) for name in ("tokens", "channels", "vector"))


def step(x, w, sizes, **options):
    y, pull = jax.vjp(lambda x, w: jc.grouped_matmul(x, w, sizes, **options), x, w)
    return pull(y)


def pretend_cards(monkeypatch, *capabilities):
    cards = [type("Device", (), {"compute_capability": capability}) for capability in capabilities]
    monkeypatch.setattr(extension, "cuda_devices", lambda: cards)
    monkeypatch.setattr(extension, "register", lambda: None)
    monkeypatch.setattr(extension, "_driver_problem", lambda: None)


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "10.0", "12.0"])
def test_every_card_from_ampere_on_runs_kernels(monkeypatch, capability):
    pretend_cards(monkeypatch, capability)
    calls = custom_calls(lambda *args: step(*args), bf16(8192, 2048), bf16(8, 2048, 2048), int32(8))
    assert [is_tiled(call) for call in calls] == [capability != "9.0"] * 3

    w = jax.eval_shape(jc.quantize_fp8, bf16(8, 2048, 2048))
    *_, call = custom_calls(lambda *args: jc.grouped_matmul(*args), bf16(8192, 2048), w, int32(8))
    assert ("native_fp8 = 1" in call) == (capability in ("8.9", "10.0", "12.0"))


@pytest.mark.parametrize(("cards", "planned"), [(("9.0", "8.9"), "8.9"), (("9.0", "8.0", "12.0"), "8.0")])
def test_mixed_cards_share_a_plan_that_all_can_run(monkeypatch, cards, planned):
    pretend_cards(monkeypatch, *cards)
    assert this_gpu() == Gpu.of(132, planned)


@pytest.mark.parametrize("transpose_w", [False, True])
@pytest.mark.parametrize(("k", "n"), [(43, 1001), (64, 1001), (1001, 1001)])
def test_odd_row_lengths_cost_few_rows_no_copy(k, n, transpose_w):
    w = bf16(16, n, k) if transpose_w else bf16(16, k, n)
    found = launches(functools.partial(step, transpose_w=transpose_w), bf16(16 * 48, k), w, int32(16))
    assert sorted(found) == ["product", "product", "weight_gradient"]


@pytest.mark.parametrize(("m", "n"), [(32768, 1001), (2048, 4)], ids=["large", "low rank"])
def test_a_product_that_dwarfs_its_copies_is_padded(m, n):
    arguments = bf16(m, 4096), bf16(8, 4096, n), int32(8)
    assert "pad" in launches(jc.grouped_matmul, *arguments)
    assert not any(map(is_tiled, custom_calls(step, *arguments)))
    with forced_capability("8.0"):
        assert [tile_of(call)[2] for call in custom_calls(step, *arguments)] == [8] * 3


@pytest.mark.parametrize(("rows", "tokens"), [(3, 16), (32, 32)])
def test_tiny_groups_get_tiny_tiles_on_hopper(rows, tokens):
    forward, *_ = calls = custom_calls(step, bf16(100_000 * rows, 8), bf16(100_000, 8, 64), int32(100_000))
    assert all(map(is_tiled, calls)) and tile_of(forward) == (tokens, 64, 8)


def test_large_groups_get_large_tiles():
    with forced_capability("8.0"):
        calls = custom_calls(step, bf16(16384, 4096), bf16(8, 4096, 28672), int32(8))
    assert [tile_of(call) for call in calls] == [(128, 256, 8)] * 3


@pytest.mark.parametrize(("m", "kernel"), [(16, "streamer"), (128, "streamer"), (1024, "tiled")])
def test_int4_runs_at_every_m_without_hopper(m, kernel):
    with forced_capability("8.6"):
        (call,) = custom_calls(jc.matmul, bf16(m, 4096), jax.eval_shape(jc.quantize_int4, bf16(4096, 4096)))
    assert f'family = "{kernel}"' in call


def test_a_layer_without_hopper_has_the_same_calls():
    def loss(x, w_in, w_out, gates, ids):
        return jc.moe(x, w_in, w_out, ids, gates).astype(jnp.float32).sum()

    arguments = bf16(4096, 512), (bf16(8, 512, 256),) * 2, bf16(8, 256, 512), bf16(4096, 2), int32(4096, 2)
    on_hopper = sorted(launches(jax.grad(loss, range(4)), *arguments))
    with forced_capability("8.0"):
        assert sorted(launches(jax.grad(loss, range(4)), *arguments)) == on_hopper
        assert sum(map(is_tiled, custom_calls(jax.grad(loss, range(4)), *arguments))) >= 5


DENSE = {
    "small m": (jc.matmul, bf16(8, 4096), bf16(4096, 4096)),
    "batched": (jax.vmap(jc.matmul), bf16(8, 4, 2048), bf16(8, 2048, 1024)),
    "many pairs": (jc.multi_matmul, [bf16(70, 64)] * 3, [bf16(64, 96)] * 3),
    "plain fp8": (jc.matmul, *[jax.ShapeDtypeStruct((512, 512), jnp.float8_e4m3fn)] * 2),
}


@pytest.mark.parametrize("capability", ["8.9", "9.0", "10.0", "12.0"])
@pytest.mark.parametrize("case", DENSE.values(), ids=DENSE)
def test_later_cards_leave_dense_and_batched_dots_to_xla(case, capability):
    with forced_capability(capability):
        assert bool(custom_calls(*case)) == (capability in ("8.9", "9.0"))
