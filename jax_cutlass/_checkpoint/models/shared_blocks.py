"""Finds FP8 layers that were quantized as one fused matrix and then split, so that their blocks span two layers.

In MiMo-V2-Flash each head's 192 K rows and 128 V rows share three blocks. The scales of `v_proj` have the shape that
its own blocks would give them, and only those of `k_proj` show that they do not belong to its rows.
"""

from jax_cutlass._checkpoint.folder.layers import Layer
from jax_cutlass._formats.base import ceil_div

_FUSED_WITH = {
    "k_proj": ("q_proj", "v_proj"),
    "v_proj": ("k_proj", "q_proj"),
    "gate_proj": ("up_proj",),
    "up_proj": ("gate_proj",),
    "w1": ("w3",),
    "w3": ("w1",),
    "kv_a_proj_with_mqa": ("q_a_proj",),
}


def check_own_blocks(layer: Layer, scales: str, rows: int) -> None:
    """Raises if a layer in blocks of `rows` rows shares them. `scales` is the name of its scales."""
    stem, dot, last = layer.module.rpartition(".")
    for other in (f"{stem}{dot}{name}" for name in _FUSED_WITH.get(last, ())):
        codes, own = layer.folder.get(f"{other}.weight"), layer.folder.get(other + scales.removeprefix(layer.module))
        if not (codes and own and len(codes.shape) == len(own.shape) == 2 and codes.kind == layer.codes.kind):
            continue
        n, count = codes.shape[0], own.shape[0]
        misfit = count not in (ceil_div(n, rows), 1, n) and own.shape[1] == layer.folder[scales].shape[-1]
        # With one head, the counts of blocks give nothing away.
        lone_head = last == "v_proj" and n % rows and str(layer.config.of_model("model_type")).startswith("mimo_v2")
        if misfit or lone_head:
            raise layer.unreadable(
                f"shares its blocks with {other}, whose {n} rows have {count} rows of scales, so some of its own rows "
                "have that layer's scales"
            )
