"""`save_checkpoint`, which writes a Hugging Face folder."""

import numbers
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from tqdm.auto import tqdm

from jax_cutlass._checkpoint import Checkpoint
from jax_cutlass._checkpoint.folder.reading import OpenFiles
from jax_cutlass._checkpoint.models.experts import is_stored_transposed
from jax_cutlass._checkpoint.saving.described import describe, misread_by_transformers, without_quantization
from jax_cutlass._checkpoint.saving.draft import Draft
from jax_cutlass._checkpoint.saving.fetcher import Fetcher
from jax_cutlass._checkpoint.saving.tensors import Entry, gathered
from jax_cutlass._checkpoint.transfer.staging import QUIET_SECONDS


def save_checkpoint(
    folder: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    config: Mapping[str, Any] | None = None,
    max_shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes a Hugging Face folder of safetensors files, from which `load_checkpoint` gives every value back exactly.

    A write that fails or is killed leaves nothing that opens. In a job of several processes, each makes this call, and
    process 0 writes.

    Args:
        folder: A folder that is empty, or does not exist yet.
        tensors: Arrays by name, plain or quantized, with linear layers as `[n, k]`. They may be sharded. Each is looked
            up once, so a lazy mapping, such as a `Checkpoint`, need never be in memory whole. A `CompressedArray` is
            written as the bfloat16 that it was.
        config: The model's `config.json`, or by default that of a `Checkpoint`. Its `quantization_config` is replaced
            by one that describes `tensors`.
        max_shard_bytes: The most that one file holds, unless a single tensor is larger.
    """
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise TypeError(f"tensors must be a flat mapping from names to arrays, got {tensors!r:.80}.")
    if not tensors:
        raise ValueError("tensors is empty: there must be at least one to save.")
    if not (isinstance(max_shard_bytes, numbers.Real) and max_shard_bytes > 0):
        raise ValueError(f"max_shard_bytes must be a positive number, got {max_shard_bytes!r}.")
    model = without_quantization(tensors.config if config is None and isinstance(tensors, Checkpoint) else config)
    if jax.process_index() != 0:
        for name in tensors:  # Process 0 needs this one's shards.
            gathered(name, tensors[name])
        return

    with Draft(Path(folder).absolute(), max_shard_bytes) as draft:
        draft.write_config(model)
        names = tqdm(tensors, f"Saving {draft.folder.name}", unit=" tensors", leave=False, delay=QUIET_SECONDS)
        with Fetcher(draft, max_shard_bytes // 4) as fetcher:
            for name in names:
                fetcher.add(name, gathered(name, tensors[name]))
        entries = fetcher.entries
        quantization = describe(entries)
        draft.write_config(model | {"quantization_config": quantization} if quantization else model)
        draft.complete()
        _check_reads_back(draft.path, entries)
        draft.publish()
    if model and (problem := misread_by_transformers(entries)):
        warnings.warn(
            f"{folder} is saved, and load_checkpoint reads it, but Transformers 5.27 {problem}. For Transformers, save "
            "such weights as w.dequantize(jnp.bfloat16).",
            stacklevel=2,
        )


def _check_reads_back(path: Path, entries: Mapping[str, Entry]) -> None:
    """Names carry meaning in these folders, so this asks the reader itself what it makes of them."""
    try:
        with jax.enable_x64(True), OpenFiles():
            checkpoint = Checkpoint(path)
            if changed := entries.keys() ^ checkpoint.keys():
                raise ValueError(f"{min(changed)} would be taken for a part of a quantized weight: rename it.")
            for name, entry in entries.items():
                layer = checkpoint._quantized.get(name)
                if layer and not entry.scheme:
                    raise ValueError(f"{name} is a plain array, but would be taken for codes: pass a quantized one.")
                if layer and entry.scheme:  # INT4 states its shape, and the other formats' axes are inferred.
                    turned = entry.scheme.format != "int4" and is_stored_transposed(layer)
                else:
                    turned = checkpoint._is_turned(name) != entry.is_turned
                if turned or checkpoint.shape(name) != entry.shape:
                    raise ValueError(f"{name} would come back with other axes: pass fused experts as [e, n, k].")
                checkpoint._stored(name, dequantize=False, linear=False)
    except ValueError as error:
        raise ValueError(f"nothing was saved, since load_checkpoint could not read it back. {error}") from error
