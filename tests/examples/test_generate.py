"""The text generation example, against Transformers' logits for tiny models (see make.py in their folders)."""

import dataclasses
import json
import shutil
import warnings

import decoder
import generate
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stopwatch
import time_granite
import tiny_models
from paths import DATA
from tokenizers import Tokenizer, decoders, models
from weights import Formats

import jax_cutlass as jc

FOLDER, QWEN = DATA / "granite", DATA / "qwen3_moe"
TOKENS, LOGITS = (np.load(FOLDER / "expected.npz")[name] for name in ("tokens", "logits"))

pytestmark = pytest.mark.usefixtures("standard_promotion")


def row_errors(logits, expected=LOGITS):
    return np.linalg.norm(np.asarray(logits) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("folder", [FOLDER, QWEN], ids=["granite", "qwen3_moe"])
def test_logits_match_transformers_from_a_prompt_and_then_from_the_cache(folder):
    model, (tokens, expected) = decoder.load(folder), np.load(folder / "expected.npz").values()
    step, cache, logits = jax.jit(decoder.Decoder.__call__), model.empty_cache(1, 32), []
    for start, end in [(0, 16), *((i, i + 1) for i in range(16, len(tokens)))]:
        hidden, cache = step(model, jnp.array(tokens[None, start:end]), cache, start)
        logits.append(model.logits(hidden)[0])
    errors = np.sort(row_errors(np.concatenate(logits), expected))
    assert errors[-2] < 0.025 and errors[-1] < 0.05  # Rounding to bfloat16 moves one of Granite's tokens more.


@pytest.mark.parametrize(
    ("writer", "kind", "bound"),
    [
        (tiny_models.gptq, jc.Int4Array, 0.02),
        (tiny_models.gptq8, jax.Array, 0.02),
        (tiny_models.nvfp4, jc.Fp4Array, 0.02),
        (tiny_models.fp8, jc.Fp8Array, 0.1),
    ],
)
def test_qwen3_moe_runs_from_a_quantized_folder(tmp_path, capsys, writer, kind, bound):
    checkpoint, (tokens, expected) = jc.load_checkpoint(QWEN), np.load(QWEN / "expected.npz").values()
    tiny_models.store(tmp_path, jax.device_get(dict(checkpoint)), checkpoint.config, writer)
    model = decoder.load(tmp_path)
    assert isinstance(model.layers[0].block["w_out"], kind) and isinstance(model.layers[0].out.weight, kind)
    assert np.median(row_errors(generate.window_logits(model, tokens[None])[0], expected)) < bound
    if kind is jc.Int4Array:
        shutil.copy(QWEN / "tokenizer.json", tmp_path)
        generate.main([f"--model={tmp_path}", "--tokens=1", "1 2"])
        prompt = generate.read_tokenizer(QWEN).encode(decoder.CHATS["qwen3_moe"].format("1 2")).ids
        assert capsys.readouterr().out.split() == list(map(str, generate.generate(model, prompt, 1, stop=-1)))


@pytest.mark.parametrize(("formats", "bound"), [(Formats("fp8", "fp8"), 0.15), (Formats("int4"), 0.2)])
def test_quantized_logits_stay_near(formats, bound):
    model = decoder.load(FOLDER, formats)
    if formats.experts == "int4":
        assert model.layers[0].block["w_in"].group_size == 32 and isinstance(model.layers[0].qkv.weight, jax.Array)
    assert 0.03 < np.median(row_errors(generate.window_logits(model, jnp.array(TOKENS[None]))[0])) < bound


def test_each_generated_token_is_the_likeliest_and_the_stop_token_ends_them():
    model, prompt = decoder.load(FOLDER), TOKENS[:16].tolist()
    answer = list(generate.generate(model, prompt, 8, stop=-1))
    assert generate.window_logits(model, jnp.array([prompt + answer]))[0, 15:-1].argmax(-1).tolist() == answer
    assert list(generate.generate(model, prompt, 8, stop=answer[-1])) == answer[: answer.index(answer[-1])]


def test_a_prompt_is_answered_in_text(capsys):
    generate.main([f"--model={FOLDER}", "--tokens=3", "1 2"])
    prompt = generate.read_tokenizer(FOLDER).encode(decoder.CHATS["granitemoe"].format("1 2")).ids
    answer = generate.generate(decoder.load(FOLDER), prompt, 3, stop=-1)
    assert capsys.readouterr().out.split() == list(map(str, answer))


def test_a_character_of_several_tokens_is_printed_whole(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "Ã": 1, "©": 2}, unk_token="a"))  # The bytes of "aé".
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert list(generate.text_pieces(generate.read_tokenizer(tmp_path), [0, 1, 2, 0])) == ["a", "", "é", "a"]


def test_compressed_weights_give_bfloat16s_perplexity(tmp_path, capsys):
    (tmp_path / "text").write_text(" ".join(map(str, TOKENS)))
    with warnings.catch_warnings(action="ignore"):  # So small a model is mostly padding.
        for weights in ("bf16", "compressed"):
            options = f"--weights={weights}", f"--attention={weights}", f"--perplexity={tmp_path / 'text'}"
            generate.main([f"--model={FOLDER}", *options])
    plain, compressed = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines())
    assert compressed == plain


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


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "llama"}, "model_type='llama'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "yarn"}}, "rope_type='yarn'"),
        ({"use_sliding_window": True}, "use_sliding_window=True"),
        ({"mlp_only_layers": [1]}, "layer 1 is dense"),
    ],
)
def test_another_kind_of_model_is_refused(changes, cause, tmp_path, capsys):
    shutil.copytree(QWEN, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((QWEN / "config.json").read_text()) | changes))
    with pytest.raises(SystemExit):
        generate.main([f"--model={tmp_path}"])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "count"), [("RaggedLayer", 24), ("PlainLayer", 24), ("RaggedLayer", 1)])
def test_the_timed_plain_model_is_the_same_model(kind, count):
    plain = time_granite.in_plain_jax(decoder.load(FOLDER), getattr(time_granite, kind))
    assert not jc.explain(generate.window_logits, plain, TOKENS[None])
    logits = generate.window_logits(plain, jnp.array(TOKENS[None, :count]))[0]
    errors = row_errors(logits)[:count]  # Plain JAX rounds to bfloat16 more often.
    assert np.median(errors) < 0.015 and errors.max() < 0.05


def test_every_version_is_timed(capsys, monkeypatch):
    monkeypatch.setattr(stopwatch, "CALLS", 1)
    time_granite.main(["--prompt=8"], dataclasses.replace(decoder.read_config(FOLDER), num_hidden_layers=1), (4, 3, 16))
    times = [line.split()[-2:] for line in capsys.readouterr().out.splitlines()[2:]]
    assert np.shape(times) == (5, 2) and np.float64(times).min() > 0
