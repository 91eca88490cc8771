"""Times reading a model's experts from the page cache onto the default device, and watches the host's memory.

    python -m benchmarks.loading [--gigabytes 8] [FORMAT...]

It writes random weights of a real model's shapes to a temporary folder, and reads them all twice. The first pass opens
the folder and compiles too. Host memory is the most that the resident set grows by, over both passes. Linux only.
"""

import argparse
import contextlib
import json
import math
import mmap
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_cutlass as jc

_KINDS = {"uint8": "U8", "int32": "I32", "float16": "F16", "bfloat16": "BF16"}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Layer(NamedTuple):
    """Its names have `{}` for the layer's number."""

    config: dict[str, Any]
    tensors: dict[str, np.ndarray]
    reads: list[list[str] | str]
    last_matrix: np.ndarray
    """What the last read ends with, as `[k, n]`."""
    compress: bool = False


def gptq_layer(rng: np.random.Generator, experts: int = 128) -> Layer:
    """Qwen3-30B-A3B's. Its matrices are small, and each is four tensors."""
    tensors, reads, size = {}, [], 128
    for name, (k, n) in {"gate_proj": (2048, 768), "up_proj": (2048, 768), "down_proj": (768, 2048)}.items():
        modules = [f"model.layers.{{}}.mlp.experts.{expert}.{name}" for expert in range(experts)]
        reads.append([f"{module}.weight" for module in modules])
        for module in modules:
            tensors[f"{module}.qweight"] = words = _random_bytes(rng, k // 8, 4 * n).view(np.int32)
            tensors[f"{module}.scales"] = scales = rng.random((k // size, n), np.float32).astype(np.float16)
            tensors[f"{module}.qzeros"] = np.full((k // size, n // 8), 0x77777777, np.int32)
            tensors[f"{module}.g_idx"] = np.arange(k, dtype=np.int32) // size
    codes = (words[:, None] >> np.arange(0, 32, 4)[:, None] & 15).reshape(k, n)
    config = {"quant_method": "gptq", "bits": 4, "group_size": size, "sym": True}
    return Layer(config, tensors, [*reads], (codes - 8) * scales.repeat(size, 0))


def mxfp4_layer(rng: np.random.Generator, experts: int = 32) -> Layer:
    """gpt-oss-20b's, whose experts are fused."""
    tensors, k, prefix = {}, 2880, "model.layers.{}.mlp.experts."
    widths = {f"{prefix}gate_up_proj": 5760, f"{prefix}down_proj": 2880}
    for name, n in widths.items():
        tensors[f"{name}_blocks"] = blocks = _random_bytes(rng, experts, n, k // 32, 16)
        tensors[f"{name}_scales"] = scales = _random_bytes(rng, experts, n, k // 32) % 8 + 120
    codes = np.stack([blocks[-1] & 15, blocks[-1] >> 4], -1).reshape(n, k)
    last = _E2M1[codes] * (2.0 ** (scales[-1] - 127.0)).repeat(32, -1)
    return Layer({"quant_method": "mxfp4"}, tensors, [*widths], last.T)


def compressed_layer(rng: np.random.Generator, experts: int = 128) -> Layer:
    """Qwen3-30B-A3B's in bfloat16, which is compressed as it is read. Its experts share their Gaussian weights."""
    tensors, reads = {}, []
    for name, (k, n) in {"gate_proj": (2048, 768), "up_proj": (2048, 768), "down_proj": (768, 2048)}.items():
        reads.append([f"model.layers.{{}}.mlp.experts.{expert}.{name}.weight" for expert in range(experts)])
        tensors |= dict.fromkeys(reads[-1], w := rng.normal(0, 0.02, (n, k)).astype(jnp.bfloat16))
    return Layer({}, tensors, [*reads], np.float32(w.T), compress=True)


LAYERS: dict[str, Callable[..., Layer]] = {"gptq": gptq_layer, "mxfp4": mxfp4_layer, "compressed": compressed_layer}


def _random_bytes(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(2**64, size=math.prod(shape) // 8, dtype=np.uint64).view(np.uint8).reshape(shape)


def write(folder: Path, layer: Layer, gigabytes: float) -> int:
    """A file for each copy of the layer. Returns how many."""
    entries, end = {}, 0
    for name, array in layer.tensors.items():
        offsets = [end, end := end + array.nbytes]
        entries[name] = {"dtype": _KINDS[array.dtype.name], "shape": array.shape, "data_offsets": offsets}
    count = math.ceil(gigabytes * 1e9 / end)

    def write_file(number: int) -> None:
        header = json.dumps({name.format(number): entry for name, entry in entries.items()}).encode()
        header += b" " * (-len(header) % 8)
        with (folder / f"model-{number + 1:05}-of-{count:05}.safetensors").open("wb") as file:
            file.writelines(
                [len(header).to_bytes(8, "little"), header, *(a.view(np.uint8).data for a in layer.tensors.values())]
            )

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_file, range(count)))
    (folder / "config.json").write_text(json.dumps({"quantization_config": layer.config} if layer.config else {}))
    return count


def read_all(checkpoint: Any, layer: Layer, count: int) -> list[Any]:
    def numbered(names: list[str] | str, number: int) -> list[str] | str:
        return names.format(number) if isinstance(names, str) else [name.format(number) for name in names]

    reads = [numbered(names, number) for number in range(count) for names in layer.reads]
    return jax.block_until_ready([checkpoint.read(names, transpose=True, compress=layer.compress) for names in reads])


@contextlib.contextmanager
def resident_bytes() -> Iterator[list[int]]:
    """Samples, every 10 ms. The kernel's own peak would be that of writing the files."""

    def sample() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(sample())

    samples, done = [sample()], threading.Event()
    threading.Thread(target=watch).start()
    try:
        yield samples
    finally:
        done.set()


def measure(folder: Path, layer: Layer, count: int) -> str:
    with resident_bytes() as resident:
        start = time.perf_counter()
        checkpoint = jc.load_checkpoint(folder)
        opened = time.perf_counter()
        read_all(checkpoint, layer, count)
        first = time.perf_counter()
        results = read_all(checkpoint, layer, count)
        second = time.perf_counter()
    np.testing.assert_array_equal(results[-1][-1].dequantize(), layer.last_matrix)
    gigabytes = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e9
    return (
        f"{gigabytes:.1f} GB in {len(results)} reads. Opening {opened - start:.2f} s. "
        f"First pass {gigabytes / (first - start):.2f} GB/s, second {gigabytes / (second - first):.2f} GB/s. "
        f"Host memory {(max(resident) - resident[0]) / 1e6:.0f} MB, "
        f"largest result {max(result.nbytes for result in results) / 1e6:.0f} MB."
    )


def start_device() -> str:
    """Loads the compiler, which any program would. Returns the device's name."""
    (device,) = jnp.sin(jax.device_put(np.ones(8))).block_until_ready().devices()
    return device.device_kind


def parse_options(description: str | None, formats: Collection[str], gigabytes: float) -> tuple[list[str], float]:
    """Returns the formats that the command line asks for, and the size of each."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"any of {', '.join(formats)}; all by default")
    parser.add_argument(
        "--gigabytes", type=float, default=gigabytes, help="at least this much of each, in whole layers"
    )
    arguments = parser.parse_args()
    if not set(arguments.formats) <= set(formats) or not arguments.gigabytes > 0:
        parser.error(f"the formats are {', '.join(formats)}, and --gigabytes must be above 0")
    return arguments.formats or [*formats], arguments.gigabytes


def main() -> None:
    formats, gigabytes = parse_options(__doc__, LAYERS, 8)
    print(f"{start_device()}, JAX {jax.__version__}")
    for name in formats:
        with tempfile.TemporaryDirectory() as folder:
            layer = LAYERS[name](np.random.default_rng(0))
            count = write(Path(folder), layer, gigabytes)
            print(f"{name}: {measure(Path(folder), layer, count)}", flush=True)


if __name__ == "__main__":
    main()
