"""The gpt-oss example, against Transformers' logits for a tiny model in MXFP4 (see data/gpt_oss/make.py)."""

import dataclasses
import functools
import itertools
import json

import decoding
import generate
import gpt_oss
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stopwatch
import time_gpt_oss
from paths import DATA
from weights import Formats

import jax_cutlass as jc

FOLDER = DATA / "gpt_oss"
TOKENS, LOGITS, ROTATIONS = (np.load(FOLDER / "expected.npz")[name] for name in ("tokens", "logits", "rotations"))

pytestmark = pytest.mark.usefixtures("standard_promotion")
load_once = functools.cache(gpt_oss.load)


def row_errors(logits):
    return np.linalg.norm(np.asarray(logits) - LOGITS, axis=-1) / np.linalg.norm(LOGITS, axis=-1)


@jax.jit
def step_logits(model, tokens, cache, start):
    hidden, cache = model(tokens, cache, start)
    return model.logits(hidden), cache


@pytest.mark.parametrize("load", [load_once, pytest.param(gpt_oss.load, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_logits_match_transformers_in_pieces_and_a_token_at_a_time(load):
    model, logits = load(FOLDER), []
    tokens, cache = np.int32([TOKENS[::-1], TOKENS]), model.empty_cache(2, len(TOKENS))
    assert isinstance(model.layers[0].block["w_in"], jc.Fp4Array)
    assert cache[0].shape[3] == 16  # So each piece, and the single tokens between them, pass the end of the ring.
    for start, end in itertools.pairwise([0, 17, *range(18, 34), 50, *range(51, len(TOKENS) + 1)]):
        piece, cache = step_logits(model, tokens[:, start:end], cache, start)
        logits.append(piece[1])
    assert row_errors(np.concatenate(logits)).max() < 0.012  # Twice what rounding gives.


@pytest.mark.parametrize("truncate", [False, True])
def test_the_real_models_rotation_matches_transformers(truncate):
    config = dataclasses.replace(time_gpt_oss.CONFIG, truncate=truncate)
    rotation = gpt_oss.yarn_rotation(config, jnp.array([1000]))
    np.testing.assert_allclose(rotation, ROTATIONS[int(truncate)], atol=3e-4)


def test_attention_weights_can_be_quantized_too():
    model = gpt_oss.load(FOLDER, Formats(experts="int4", attention="fp8"))
    assert isinstance(model.layers[0].block["w_in"], jc.Fp4Array)
    assert 0.03 < np.median(row_errors(generate.window_logits(model, TOKENS[None])[0])) < 0.15


def test_generated_tokens_are_the_likeliest_across_pieces_and_bursts(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_SCORES", 10 * (len(TOKENS) + decoding.BURST))
    model, prompt = load_once(FOLDER), TOKENS[:20].tolist()
    answer = list(decoding.generate(model, prompt, len(TOKENS) - 20, stop=()))
    assert len(answer) == len(TOKENS) - 20 > 2 * decoding.BURST and len(set(answer)) > 8
    logits = np.asarray(generate.window_logits(model, np.array([prompt + answer])))[0, 19:-1]
    assert (logits.max(-1) - logits[np.arange(len(answer)), answer]).max() < 0.03  # Rounding may decide a near tie.
    stopped = decoding.generate(model, prompt, len(answer), stop=(-1, answer[-1]))
    assert list(stopped) == answer[: answer.index(answer[-1])]


def test_a_prompt_is_answered_in_text(capsys):
    generate.main([f"--model={FOLDER}", "--tokens=1", "1 2"])
    prompt = generate.read_tokenizer(FOLDER).encode(gpt_oss.CHATS["gpt_oss"].format("1 2")).ids
    answer = decoding.generate(load_once(FOLDER), prompt, 1, stop=())
    assert capsys.readouterr().out.split() == list(map(str, answer))


def folder_with(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((FOLDER / "config.json").read_text()) | changes))
    return folder


def test_the_released_models_older_spelling_of_yarn_is_read(tmp_path):
    scaling = json.loads((FOLDER / "config.json").read_text())["rope_parameters"]
    older = folder_with(tmp_path, rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert gpt_oss.read_config(older) == gpt_oss.read_config(FOLDER)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rope_parameters": {"rope_type": "linear"}}, "rope_type='linear'"),
        ({"layer_types": None}, "no layer_types"),
        ({"model_type": "llama"}, "model_type='llama'"),
    ],
)
def test_another_kind_of_model_is_refused(changes, cause, tmp_path, capsys):
    with pytest.raises(SystemExit):
        generate.main([f"--model={folder_with(tmp_path, **changes)}"])
    assert cause in capsys.readouterr().err


def test_the_timed_model_has_the_shapes_of_a_loaded_one():
    made = jax.eval_shape(lambda: time_gpt_oss.random_model(gpt_oss.read_config(FOLDER), (4, 3, 32)))
    assert jax.tree.flatten(made) == jax.tree.flatten(jax.eval_shape(lambda: load_once(FOLDER)))


def test_the_active_weights_of_gpt_oss_20b():
    experts = 4 * (3 * 2880 * 2880 * (1 / 2 + 1 / 32) + 2 * 3 * 2880)
    dense = 2 * ((5120 + 32) * 2881 + 4097 * 2880 + 2 * 2880 + 64)
    model = jax.eval_shape(lambda: time_gpt_oss.random_model(time_gpt_oss.CONFIG))
    assert time_gpt_oss.active_bytes(model) == pytest.approx(24 * (experts + dense) + 2 * 201090 * 2880, rel=1e-6)


def test_both_phases_are_timed(capsys, monkeypatch):
    monkeypatch.setattr(stopwatch, "CALLS", 1)
    time_gpt_oss.main(
        ["--prompt=8"], dataclasses.replace(gpt_oss.read_config(FOLDER), layer_types=("full_attention",)), (4, 3, 32)
    )
    assert np.float64(capsys.readouterr().out.split()[-3:-1]).min() > 0
