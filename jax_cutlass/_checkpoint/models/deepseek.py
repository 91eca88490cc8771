"""DeepSeek-V4 keeps MXFP4 experts in a folder that is labelled FP8."""

from jax_cutlass._checkpoint.folder.config import Config
from jax_cutlass._checkpoint.folder.settings import method_of


def has_mxfp4_experts(config: Config) -> bool:
    """Says whether a folder may have them. Its `expert_dtype` can be absent or stale, so the tensors decide."""
    return method_of(config.quantization) == "fp8"


def has_exponent_scales(config: Config) -> bool:
    """Says whether uint8 scales are E8M0. DeepSeek's own configs say so outside `quantization_config`."""
    return bool(config.of_model("scale_fmt") == "ue8m0")
