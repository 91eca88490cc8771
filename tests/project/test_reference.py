"""docs/reference.md is what the docstrings give, and has every public name."""

import inspect
import runpy

import pytest
from paths import ROOT

import jax_cutlass as jc

PAGE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def test_the_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/make_reference.py"))["page"]()
    assert written == PAGE, "run python docs/make_reference.py"


@pytest.mark.parametrize("prefix", ["jc", "jc.flax", "jc.flax.linen"])
def test_every_public_name_has_an_entry_and_a_docstring(prefix):
    module = eval(prefix, {"jc": jc})
    for name in module.__all__:
        member = getattr(module, name)
        assert f"## `{prefix}.{name}`\n" in PAGE
        assert inspect.cleandoc(member.__doc__).splitlines()[0] in PAGE


@pytest.mark.parametrize("method", ["from_parts", "to_parts", "dequantize", "partition_spec"])
def test_own_and_inherited_methods_have_entries(method):
    assert f"#### `jc.Fp8Array.{method}`" in PAGE and f"#### `jc.Int4Array.{method}`" in PAGE


def test_what_load_checkpoint_returns_has_an_entry():
    assert "#### `Checkpoint.read`" in PAGE and "\nshape(name)\n" in PAGE
