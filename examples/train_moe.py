"""Trains a small mixture-of-experts language model on the bytes of a text file, on CPUs or GPUs.

    python examples/train_moe.py [--text FILE] [--steps N] [--microbatches N] [--fp8] [--implementation cutlass|xla]

The default text is the language reference that ships with Python. A step's --batch runs as --microbatches equal parts,
one after another, and jc.accumulate_gradients sums their gradients.

--data-shards and --expert-shards make a mesh: the batch is split over both axes, and the experts over the second. On
several hosts, give each process the same options and --distributed. Outside a cluster that JAX knows, such as Slurm,
also give --coordinator, --processes and each one's --process-id.
"""

import argparse
import contextlib
import pathlib
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import PartitionSpec as P
from tqdm import trange

import jax_cutlass as jc

VOCABULARY = 256
HEAD_FEATURES = 32
BALANCE_WEIGHT = 0.01
DTYPE = jnp.bfloat16  # of the arithmetic; the parameters stay float32
AXES = ("data", "expert")


def is_sharded() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


class Block(nnx.Module):
    def __init__(self, options: argparse.Namespace, rngs: nnx.Rngs) -> None:
        features, expert_init = options.features, nnx.initializers.lecun_normal()
        if is_sharded():
            expert_init = nnx.with_partitioning(expert_init, ("expert", None, None))
        self.attention_norm = nnx.RMSNorm(features, dtype=DTYPE, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            features // HEAD_FEATURES, features, dtype=DTYPE, decode=False, keep_rngs=False, rngs=rngs
        )
        self.moe_norm = nnx.RMSNorm(features, dtype=DTYPE, rngs=rngs)
        self.moe = jc.flax.MoE(
            features,
            2 * features,
            options.experts,
            options.top_k,
            exchange=options.exchange,
            dtype=DTYPE,
            kernel_init=expert_init,
            quantize="fp8" if options.fp8 else None,
            implementation=options.implementation,
            rngs=rngs,
        )

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        y, aux = self.moe(self.moe_norm(x), return_aux=True)
        return x + y, aux.balance_loss


class LanguageModel(nnx.Module):
    def __init__(self, options: argparse.Namespace, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCABULARY, options.features, dtype=DTYPE, rngs=rngs)
        self.positions = nnx.Embed(options.context, options.features, dtype=DTYPE, rngs=rngs)
        self.blocks = nnx.List(Block(options, rngs) for _ in range(options.layers))
        self.norm = nnx.RMSNorm(options.features, dtype=DTYPE, rngs=rngs)
        self.head = nnx.Linear(options.features, VOCABULARY, dtype=DTYPE, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The next byte's logits, and the mean of the layers' balance losses."""
        x = self.tokens(tokens, out_sharding=P(AXES) if is_sharded() else None)
        x += self.positions(jnp.arange(tokens.shape[1])[None])
        balance_losses = []
        for block in self.blocks:
            x, balance_loss = block(x)
            balance_losses.append(balance_loss)
        return self.head(self.norm(x)).astype(jnp.float32), jnp.stack(balance_losses).mean()


def expert_kernels(params: nnx.State) -> nnx.State:
    return nnx.map_state(lambda path, _: path[-2] in ("gate", "up", "down"), params)


@nnx.jit
def train_step(model: LanguageModel, optimizer: nnx.Optimizer, microbatches: jax.Array) -> jax.Array:
    graph, params = nnx.split(model)

    def objective(params: nnx.State, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, balance_loss = nnx.merge(graph, params)(batch[:, :-1])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
        return (loss + BALANCE_WEIGHT * balance_loss) / len(microbatches), loss

    (_, losses), gradients = jc.accumulate_gradients(objective, expert_kernels, has_aux=True)(params, microbatches)
    optimizer.update(model, gradients)
    return losses.mean()


def train(model: LanguageModel, options: argparse.Namespace) -> list[float]:
    """Returns each step's loss, in nats per byte."""
    schedule = optax.cosine_decay_schedule(options.learning_rate, options.steps, alpha=0.1)
    transform = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)

    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(options.text, np.uint8), options.context + 1)
    rng = np.random.default_rng(options.seed)
    losses = []
    with trange(options.steps, unit="step", disable=jax.process_index() > 0) as progress:
        for _ in progress:
            batch = windows[rng.integers(len(windows), size=options.batch)].astype(np.int32)
            batch = batch.reshape(options.microbatches, -1, options.context + 1)
            if is_sharded():  # Every process draws the same batch, and takes its own devices' rows.
                sharding = jax.NamedSharding(jax.sharding.get_mesh(), P(None, AXES))
                batch = jax.make_array_from_callback(batch.shape, sharding, batch.__getitem__)
            losses.append(float(train_step(model, optimizer, batch)))
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_options(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=pathlib.Path, metavar="FILE", help="what to train on")
    parser.add_argument("--implementation", choices=["cutlass", "xla"], help="default: the fastest that can run")
    parser.add_argument("--fp8", action="store_true", help="multiply the experts' weights in FP8")
    sizes = {"steps": 200, "batch": 16, "context": 64, "features": 128, "layers": 2, "experts": 8, "top-k": 2}
    sizes |= {"microbatches": 1, "data-shards": 1, "expert-shards": 1}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, metavar="N", help="default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=3e-3, metavar="RATE", help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument(
        "--exchange", choices=["all_gather", "all_to_all"], help="default: whichever is modelled as faster"
    )
    parser.add_argument("--distributed", action="store_true", help="run as one of several processes")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=positive, metavar="N")
    parser.add_argument("--process-id", type=int, metavar="ID", help="from 0")
    options = parser.parse_args(argv)

    try:
        options.text = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read --text: {error}")
    if len(options.text) <= options.context:
        parser.error(f"--text has {len(options.text)} bytes, but needs more than --context ({options.context})")
    if options.features % HEAD_FEATURES:
        parser.error(f"--features is {options.features}, but must be a multiple of {HEAD_FEATURES}")
    if options.top_k > options.experts:
        parser.error(f"--top-k is {options.top_k}, but cannot exceed --experts ({options.experts})")
    if options.experts % options.expert_shards:
        parser.error(f"--expert-shards is {options.expert_shards}, but must divide --experts ({options.experts})")
    if options.batch % (parts := options.microbatches * options.data_shards * options.expert_shards):
        factors = "--microbatches * --data-shards * --expert-shards"
        parser.error(f"--batch is {options.batch}, but must be a multiple of {factors} ({parts})")
    if not options.distributed and (options.coordinator, options.processes, options.process_id) != (None,) * 3:
        parser.error("--coordinator, --processes and --process-id need --distributed")
    return options


def on_mesh(options: argparse.Namespace) -> contextlib.AbstractContextManager[object]:
    shape, found = (options.data_shards, options.expert_shards), jax.device_count()
    wanted = shape[0] * shape[1]
    if wanted > found or (wanted < found and jax.process_count() > 1):
        raise SystemExit(f"--data-shards * --expert-shards is {wanted}, but there are {found} devices.")
    if wanted == 1:
        return contextlib.nullcontext()
    # Devices are listed host by host, so the expert axis, which carries the tokens, crosses as few hosts as it can.
    devices = np.reshape(jax.devices()[:wanted], shape)
    return jax.set_mesh(jax.sharding.Mesh(devices, AXES, (jax.sharding.AxisType.Explicit,) * 2))


def main(argv: list[str] | None = None) -> None:
    options = parse_options(argv)
    if options.distributed:
        cluster = options.coordinator, options.processes, options.process_id
        jax.distributed.initialize(*cluster, cluster_detection_method=None if None in cluster else "deactivate")
    with on_mesh(options):
        model = nnx.jit(lambda: LanguageModel(options, nnx.Rngs(options.seed)))()  # No device holds all the experts.
        losses = train(model, options)
    if jax.process_index() == 0:
        device = jax.devices()[0].device_kind
        print(f"Loss on {device}: {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last.")


if __name__ == "__main__":
    main()
