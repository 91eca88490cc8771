"""`ragged_dot_general`, against lax and against einsum in float64.

A case is einsum's subscripts, in which "r" is the ragged dimension, and then those of `group_sizes`.
"""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from product_lowering import bf16, int32, launches
from product_oracle import assert_close

import jax_cutlass as jc

LENGTHS = {"g": 4, "b": 2, "c": 3, "x": 2, "r": 12, "i": 2, "m": 8, "k": 16, "j": 2, "n": 8, "z": 0}


class Case:
    def __init__(self, text, seed=0, **lengths):
        self.left, self.right, self.out, self.outer = text.replace("->", " ").replace(",", " ").split()
        self.lengths, rng = LENGTHS | lengths, np.random.default_rng(seed)
        self.shapes = [[self.lengths[label] for label in labels] for labels in (self.left, self.right, self.out)]
        self.lhs, self.rhs, self.dy = (rng.integers(-1, 2, shape).astype(np.float16) for shape in self.shapes)
        self.sizes = rng.integers(0, 5, [self.lengths[label] for label in self.outer], np.int32)
        shared = [label for label in self.left if label in self.right]
        pairs = [label for label in shared if label not in self.out], [label for label in self.out if label in shared]
        self.numbers = lax.RaggedDotDimensionNumbers(
            [[[side.index(label) for label in labels] for side in (self.left, self.right)] for labels in pairs],
            [self.left.index("r")],
            [self.right.index("g")] if "g" in self.right else [],
        )
        self.arguments = self.lhs, self.rhs, self.sizes, self.dy

    def expected(self, offset=0):
        """The result and both gradients."""
        sizes, rows = np.maximum(self.sizes, 0).astype(np.int64)[..., None], np.arange(self.lengths["r"])
        member = (rows < sizes.cumsum(-2)) & (rows >= sizes.cumsum(-2) - sizes)
        chosen = np.eye(self.lengths["g"], sizes.shape[-2], offset)
        member = chosen @ member if "g" in self.right + self.out else np.ones((*sizes.shape[:-2], 1, len(rows)))
        arrays = {self.left: self.lhs, self.right: self.rhs, self.out: self.dy}

        def leaving(out):
            others = {labels: np.float64(array) for labels, array in arrays.items() if labels != out}
            return np.einsum(f"{self.outer}r,{','.join(others)}->{out}", member, *others.values())

        return [leaving(labels) for labels in (self.out, self.left, self.right)]

    def run(self, lhs, rhs, sizes, dy, **options):
        y, pull = jax.vjp(lambda *pair: jc.ragged_dot_general(*pair, sizes, self.numbers, **options), lhs, rhs)
        return y, *pull(dy)

    def check(self, results, offset=0):
        for name, got, want in zip(("y", "d_lhs", "d_rhs"), results, self.expected(offset), strict=True):
            assert_close(got, want, name=name)


@pytest.mark.parametrize(
    "text", ["rk,gnk->rn g", "rm,rn->gmn g", "brk,gbkn->brn bg", "bxrm,bxrn->gbmn bxg", "rmk,rkn->rmn g"]
)
def test_each_mode_and_its_gradients(text, implementation):
    case = Case(text)
    case.check(jax.jit(functools.partial(case.run, implementation=implementation))(*case.arguments))


@pytest.mark.parametrize(
    "text",
    [
        "xrk,gkn->xrn g",
        "kxcrbij,bnjgck->bcxrin bcxg",
        "xmbri,rinbx->gbmn bxg",
        "mrbk,knbr->brmn bg",
        "zrk,zgkn->zrn zg",
        "zrm,zrn->gmn zg",
    ],
)
def test_any_dimension_numbers_give_what_lax_gives(text):
    case = Case(text)
    results = jax.jit(case.run)(*case.arguments)
    case.check(results)
    assert_close(results[0], jax.jit(lax.ragged_dot_general, static_argnums=3)(*case.arguments[:3], case.numbers))


@pytest.mark.parametrize("text", ["rik,kgn->rin g", "mr,nr->gmn g", "brk,bgkn->brn bg"])
def test_offsets_and_sizes_out_of_range(text):
    case = Case(text)
    run = jax.jit(case.run)
    case.sizes[..., 0], case.sizes[..., 3] = -5, 2**31 - 1
    if "g" in case.right:
        case.sizes = np.concatenate([np.ones_like(case.sizes), case.sizes], -1)
    for offset in (-1, 0, 2, 4, 9):
        case.check(run(case.lhs, case.rhs, case.sizes, case.dy, group_offset=np.array([offset])), offset)


@pytest.mark.parametrize("text", ["rk,gnk->rn g", "rm,rn->gmn g"])
def test_vmap_of_forward_mode(text):
    cases = [Case(text, seed) for seed in range(2)]

    def tangent(lhs, rhs, sizes):
        return jax.jvp(lambda *pair: jc.ragged_dot_general(*pair, sizes, cases[0].numbers), *[(lhs, rhs)] * 2)[1]

    stacked = [np.stack(arrays, -1) for arrays in zip(*(case.arguments[:3] for case in cases), strict=True)]
    assert_close(jax.jit(jax.vmap(tangent, -1))(*stacked), np.stack([2 * case.expected()[0] for case in cases]))


@pytest.mark.parametrize(
    ("text", "specs"),
    [
        ("rk,gkn->rn g", (P("d"), P("e"), P("d"))),
        ("xrk,gkn->xrn xg", (P("d", None, "e"), P(None, "e"), P("d", None, "e"))),
        ("rm,rn->gmn g", (P("d"), P("d"), P("e", "d"))),
        ("brm,brn->gbmn bg", (P("e", "d"), P("e", "d"), P("d", "e"))),
    ],
)
def test_on_an_explicit_mesh(text, specs):
    case = Case(text)
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "e"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:4])):
        lhs, rhs, dy = jax.device_put((case.lhs, case.rhs, case.dy), specs)
        results = jax.jit(functools.partial(case.run, out_sharding=specs[2]))(lhs, rhs, case.sizes, dy)
    assert results[0].sharding.is_equivalent_to(dy.sharding, dy.ndim)
    case.check(results)


@pytest.mark.parametrize(
    ("text", "operation"),
    [("rk,gkn->rn g", "product"), ("rk,gnk->rn g", "product"), ("rm,rn->gmn g", "weight_gradient")],
)
def test_the_usual_layouts_are_one_launch_and_nothing_else(text, operation):
    case = Case(text)
    product = functools.partial(jc.ragged_dot_general, ragged_dot_dimension_numbers=case.numbers)
    (only,) = launches(product, bf16(*case.shapes[0]), bf16(*case.shapes[1]), int32(4))
    assert only.endswith(operation)


@pytest.mark.parametrize("text", ["brk,gbkn->brn bg", "brk,bgnk->brn g", "xrk,gkn->xrn xg", "brm,brn->gbmn bg"])
def test_a_batch_is_one_call_that_moves_only_indices(text):
    case = Case(text)
    product = jax.jit(jc.ragged_dot_general, static_argnums=3)
    lines = product.trace(*case.arguments[:3], case.numbers).lower(lowering_platforms=("cuda",)).as_text().splitlines()
    steps = [line for line in lines if "f16>" in line and "= stablehlo." in line]
    (call,) = (line for line in steps if "reshape" not in line and "optimization_barrier" not in line)
    assert "custom_call @jax_cutlass_" in call


def test_a_ragged_contraction_exports_with_any_number_of_rows():
    case = Case("rm,rn->gmn g")
    product = jax.jit(lambda lhs, rhs: jc.ragged_dot_general(lhs, rhs, case.sizes, case.numbers))
    exported = jax.export.export(product)(*jax.export.symbolic_args_specs((case.lhs, case.rhs), "rows, _"))
    assert_close(exported.call(case.lhs, case.rhs), case.expected()[0])


def test_the_signature_is_laxs():
    ours, theirs = (list(inspect.signature(module.ragged_dot_general).parameters) for module in (jc, lax))
    # JAX 0.12 has `reduction_order` too, which it does not document.
    assert ours == [*(name for name in theirs if name != "reduction_order"), "implementation"]


@pytest.mark.parametrize(
    ("text", "left", "right", "preferred"),
    [
        ("rm,rn->gmn g", jnp.int8, jnp.int8, jnp.int32),
        ("rm,rn->gmn g", jnp.float8_e4m3fn, jnp.float8_e5m2, None),
        ("rmk,rkn->rmn g", jnp.bfloat16, jnp.float16, jnp.float32),
    ],
)
def test_dtypes_follow_lax(text, left, right, preferred):
    case = Case(text, k=4)
    arguments = case.lhs.astype(left), case.rhs.astype(right), case.sizes
    ours, theirs = (
        functools.partial(dot, ragged_dot_dimension_numbers=case.numbers, preferred_element_type=preferred)
        for dot in (jc.ragged_dot_general, lax.ragged_dot_general)
    )
    y = jax.jit(ours)(*arguments)
    assert y.dtype == jax.eval_shape(theirs, *arguments).dtype
    assert_close(y, case.expected()[0])


@pytest.mark.parametrize(
    ("ragged", "groups", "sizes", "message"),
    [
        ([], [0], (4,), "lhs_ragged_dimensions must name one"),
        ([-1], [0], (4,), "lhs_ragged_dimensions must name one"),
        ([1], [], (4,), "rhs_group_dimensions must name one"),
        ([1], [1], (4,), r"neither contracting nor batch, \[0, 2\]"),
        ([2], [0], (4,), "rhs_group_dimensions must be empty"),
        ([1], [0], (), r"shape \[g\], or \[2, g\]"),
        ([1], [0], (3, 4), r"shape \[g\], or \[2, g\]"),
        ([1], [0], (2, 3), "each of the 4 groups"),
    ],
)
def test_what_lax_rejects_is_rejected(ragged, groups, sizes, message):
    numbers = lax.RaggedDotDimensionNumbers((([2], [1]), ([], [])), ragged, groups)
    arguments = np.ones((2, 6, 8), np.float32), np.ones((4, 8, 8), np.float32), np.ones(sizes, np.int32), numbers
    with pytest.raises(TypeError):
        lax.ragged_dot_general(*arguments)
    with pytest.raises(TypeError, match=message):
        jc.ragged_dot_general(*arguments)
