"""The text generation example, against Transformers' logits for a tiny model (see data/granite/make.py)."""

import json

import generate
import granite
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stopwatch
import time_granite
from paths import DATA
from tokenizers import Tokenizer, decoders, models

import jax_cutlass as jc

FOLDER = DATA / "granite"
TOKENS, LOGITS = (np.load(FOLDER / "expected.npz")[name] for name in ("tokens", "logits"))

pytestmark = pytest.mark.usefixtures("standard_promotion")


def row_errors(logits):
    return np.linalg.norm(np.asarray(logits) - LOGITS, axis=-1) / np.linalg.norm(LOGITS, axis=-1)


def test_logits_match_transformers_from_a_prompt_and_then_from_the_cache():
    model = granite.load(FOLDER)
    step, cache, logits = jax.jit(granite.Granite.__call__), model.empty_cache(1, 32), []
    for start, end in [(0, 16), *((i, i + 1) for i in range(16, len(TOKENS)))]:
        hidden, cache = step(model, jnp.array(TOKENS[None, start:end]), cache, start)
        logits.append(model.logits(hidden)[0])
    assert row_errors(np.concatenate(logits)).max() < 0.03


@pytest.mark.parametrize(("weights", "bound"), [("fp8", 0.15), ("int4", 0.35)])
def test_quantized_logits_stay_near(weights, bound):
    logits = generate.window_logits(granite.load(FOLDER, weights), jnp.array(TOKENS[None]))[0]
    assert 0.03 < np.median(row_errors(logits)) < bound


def test_each_generated_token_is_the_likeliest_and_the_stop_token_ends_them():
    model, prompt = granite.load(FOLDER), TOKENS[:16].tolist()
    answer = list(generate.generate(model, prompt, 8, stop=-1))
    assert generate.window_logits(model, jnp.array([prompt + answer]))[0, 15:-1].argmax(-1).tolist() == answer
    assert list(generate.generate(model, prompt, 8, stop=answer[-1])) == answer[: answer.index(answer[-1])]


def test_a_prompt_is_answered_in_text(capsys):
    generate.main([f"--model={FOLDER}", "--tokens=3", "1 2"])
    prompt = generate.read_tokenizer(FOLDER).encode(granite.CHAT.format("1 2")).ids
    answer = generate.generate(granite.load(FOLDER), prompt, 3, stop=-1)
    assert capsys.readouterr().out.split() == list(map(str, answer))


def test_a_character_of_several_tokens_is_printed_whole(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "Ã": 1, "©": 2}, unk_token="a"))  # The bytes of "aé".
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert list(generate.text_pieces(generate.read_tokenizer(tmp_path), [0, 1, 2, 0])) == ["a", "", "é", "a"]


def test_perplexity_of_a_file(tmp_path, capsys):
    (tmp_path / "text").write_text(" ".join(map(str, TOKENS)))
    generate.main([f"--model={FOLDER}", f"--perplexity={tmp_path / 'text'}"])
    losses = np.log(np.exp(LOGITS[:-1]).sum(-1)) - LOGITS[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    assert float(capsys.readouterr().out.split()[1]) == pytest.approx(np.exp(losses.mean()), rel=0.01)


@pytest.mark.parametrize("argument", ["--tokens=0", "--perplexity=no/such/file", f"--model={FOLDER.parent}"])
def test_bad_options_are_named(argument, capsys):
    with pytest.raises(SystemExit):
        generate.main([argument])
    assert argument.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_an_answer_past_the_context_is_refused(capsys):
    with pytest.raises(SystemExit):
        generate.main([f"--model={FOLDER}", "--tokens=2048"])
    assert "context of 2048 tokens" in capsys.readouterr().err


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    with pytest.raises(ValueError, match="model_type='llama'"):
        granite.load(tmp_path)


@pytest.mark.parametrize(("ragged", "count"), [(True, len(TOKENS)), (False, len(TOKENS)), (True, 1)])
def test_the_timed_plain_model_is_the_same_model(ragged, count):
    plain = time_granite.in_plain_jax(granite.load(FOLDER), ragged)
    assert not jc.explain(generate.window_logits, plain, TOKENS[None])
    logits = generate.window_logits(plain, jnp.array(TOKENS[None, :count]))[0]
    errors = row_errors(logits)[:count]  # Plain JAX rounds to bfloat16 more often.
    assert np.median(errors) < 0.015 and errors.max() < 0.05


def test_every_version_is_timed(capsys, monkeypatch):
    monkeypatch.setattr(stopwatch, "CALLS", 1)
    config = granite.read_config(FOLDER)
    config.num_hidden_layers = 1
    time_granite.main(["--prompt=8"], config)
    times = [line.split()[-2:] for line in capsys.readouterr().out.splitlines()[2:]]
    assert np.shape(times) == (5, 2) and np.float64(times).min() > 0
