"""Times a step of `finetune.py` on Granite 3.1 1B-A400M, with its default sizes and random weights."""

import statistics
import time

import finetune
import jax
import numpy as np
import optax
from decoder import Config, Decoder
from time_granite import CONFIG, EXPERTS, random_model
from weights import Formats


def frozen_model(config: Config, experts: tuple[int, int, int]) -> Decoder:
    model = random_model(config, experts)
    return model._replace(
        layers=[layer._replace(block=Formats("int4").of_block(layer.block)) for layer in model.layers]
    )


def main(config: Config = CONFIG, experts: tuple[int, int, int] = EXPERTS, **sizes: int) -> None:
    sizes = finetune.DEFAULTS | {"steps": 11} | sizes
    model, optimizer = frozen_model(config, experts), optax.adam(2e-4)
    adapters, rng = finetune.new_adapters(model, sizes["rank"]), np.random.default_rng(0)
    state, seconds = optimizer.init(adapters), []
    print("Compiling...", flush=True)
    for _ in range(sizes["steps"]):
        windows = rng.integers(config.vocab_size, size=(sizes["batch"], sizes["window"] + 1), dtype=np.int32)
        start = time.perf_counter()
        routing = finetune.record_routing(model, adapters, windows)
        adapters, state, loss = finetune.train_step(optimizer, model, adapters, state, windows, routing)
        loss.block_until_ready()
        seconds.append(time.perf_counter() - start)
    print(f"{jax.devices()[0].device_kind}: {statistics.median(seconds[1:]) * 1e3:.1f} ms for both passes of a step")


if __name__ == "__main__":
    main()
