"""The files of vLLM's expert layer and its `_moe_C` library, unchanged, without the engine around them.

The engine pins its own PyTorch, and hundreds of packages. So what these files import from it is a stand-in.
"""

import ast
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl

PACKAGE = Path(next(iter(importlib.util.find_spec("vllm").submodule_search_locations)))
FOLDER = PACKAGE / "model_executor/layers/fused_moe"

torch.ops.load_library(str(PACKAGE / "_moe_C_stable_libtorch.abi3.so"))
_hopper = SimpleNamespace(
    is_cuda=lambda: True,
    is_rocm=lambda: False,
    is_integrated_gpu=lambda device: False,
    is_device_capability_family=lambda family: family == 90,
    get_device_capability=lambda device: (9, 0),
)
_engine = mock.MagicMock(
    triton=triton,
    tl=tl,
    current_platform=_hopper,
    envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
    _custom_ops=torch.ops._moe_C,
    next_power_of_2=triton.next_power_of_2,
    round_up=lambda size, multiple: triton.cdiv(size, multiple) * multiple,
    resolve_moe_use_td=lambda: False,
    enable_swap_ab=lambda rows, columns: rows < 64 <= columns,
    is_workspace_manager_initialized=lambda: False,
    set_triton_allocator=lambda device: triton.set_allocator(
        lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device)
    ),
)


def _load(name):
    path = FOLDER / f"{name}.py"
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
            if imported.partition(".")[0] == "vllm":
                sys.modules["vllm"] = sys.modules[imported] = _engine
    spec = importlib.util.spec_from_file_location(f"vllm_{name}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


align = _engine.moe_align_block_size = _load("moe_align_block_size").moe_align_block_size
weighted_sum = _load("moe_fused_mul_sum").moe_fused_mul_sum
permutation = _load("moe_permute_unpermute")
fused_moe = _load("fused_moe")
