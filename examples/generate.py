"""Answers a prompt with Granite MoE, Qwen3-MoE or gpt-oss, or measures the model's perplexity on a text.

python examples/generate.py --weights int4 "Why is the sky blue?"
python examples/generate.py --model Qwen/Qwen3-30B-A3B-FP8 "Why is the sky blue?"
python examples/generate.py --model openai/gpt-oss-20b "Why is the sky blue?"
"""

import argparse
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import decoder
import gpt_oss
import jax
import jax.numpy as jnp
from decoding import generate
from tokenizers import Tokenizer
from tqdm import trange
from transformer import Model, read_settings
from weights import Formats

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Each module has `read_config`, `load` and `CHATS`.
ARCHITECTURES = {kind: module for module in (decoder, gpt_oss) for kind in module.CHATS}
FORMATS = "bf16", "compressed", "fp8", "int4", "mxfp4"
WINDOW = 512


@jax.jit
def window_logits(model: Model, tokens: jax.Array) -> jax.Array:
    return model.logits(model(tokens, model.empty_cache(*tokens.shape), 0)[0])


def perplexity(model: Model, tokens: Sequence[int]) -> float:
    """Over every token but the first, in windows of `WINDOW` that do not see each other."""
    count, total = len(tokens) - 1, 0.0
    width = min(WINDOW, count)
    for start in trange(0, count, width, desc="Scoring"):
        window = list(tokens[start : start + width + 1])
        inputs = jnp.array([window[:-1] + [0] * (width + 1 - len(window))])  # Padded, to compile once.
        log_probabilities = jax.nn.log_softmax(window_logits(model, inputs)[0])
        total -= log_probabilities[jnp.arange(len(window) - 1), jnp.array(window[1:])].sum().item()
    return math.exp(total / count)


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    # gpt-oss has its weights a second time in a subfolder.
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))


def find_architecture(folder: Path) -> ModuleType:
    if (name := read_settings(folder, {}).get("model_type")) not in ARCHITECTURES:
        raise ValueError(f"{folder / 'config.json'} has model_type={name!r}: use one of {list(ARCHITECTURES)}.")
    return ARCHITECTURES[name]


def read_tokenizer(folder: Path) -> Any:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # Before 1.0, which Transformers does not take yet, tokenizers raises nothing narrower.
        raise ValueError(f"{folder / 'tokenizer.json'}: {error}") from error
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0 on, only that can encode.


def text_pieces(tokenizer: Any, tokens: Iterable[int]) -> Iterator[str]:
    """What each token adds to the text. An unfinished character waits for its last token."""
    seen, shown = [], 0
    for token in tokens:
        seen.append(token)
        text = tokenizer.decode(seen).rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[shown:]
        shown = len(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--weights", choices=FORMATS, default="bf16", help="of the experts, unless they come quantized")
    parser.add_argument("--attention", choices=FORMATS, default="bf16", help="the same for the attention weights")
    parser.add_argument("--group-size", type=int, choices=[32, 64, 128], default=32, help="of int4")
    parser.add_argument(
        "--activations", choices=["bf16", "fp8"], default="bf16", help="of the experts: fp8 is for long prompts"
    )
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="score this UTF-8 text, and generate nothing")
    options = parser.parse_args(arguments)
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        text = options.perplexity.read_text("utf-8-sig") if options.perplexity else None
    except (OSError, UnicodeError) as error:
        parser.error(f"--perplexity must be a UTF-8 text file: {error}")
    try:
        folder = find_model(options.model)
        architecture = find_architecture(folder)
        config = architecture.read_config(folder)
        tokenizer = read_tokenizer(folder)
    except (OSError, ValueError) as error:
        parser.error(f"--model must be a model that this runs, by folder or hub name: {' '.join(str(error).split())}")
    tokens = tokenizer.encode(
        architecture.CHATS[config.model_type].format(options.prompt) if text is None else text
    ).ids
    if len(tokens) < 2:
        parser.error("--perplexity needs a text of two tokens or more")
    if text is None and len(tokens) + options.tokens > config.max_position_embeddings:
        parser.error(
            f"--tokens={options.tokens} and the prompt's {len(tokens)} pass the model's context of "
            f"{config.max_position_embeddings} tokens: ask for fewer, or shorten the prompt"
        )

    try:
        model = architecture.load(
            folder, Formats(options.weights, options.attention, options.group_size, options.activations)
        )
    except (OSError, KeyError, ValueError) as error:
        parser.error(f"--model cannot be read: {error}")
    if options.perplexity:
        print(f"Perplexity {perplexity(model, tokens):.3f} over {len(tokens) - 1} tokens")
        return
    for piece in text_pieces(tokenizer, generate(model, tokens, options.tokens, config.eos_token_id)):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
