"""Programs in which XLA:GPU would let a call's buffers overlap, or hands it an address that is not aligned.

XLA does neither on the CPU, so there they run at toy sizes.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from program_steps import FAMILIES, Step, normal
from random_programs import describe_differences

import jax_cutlass as jc

BF16 = jnp.bfloat16
LAYERS = 3


@pytest.fixture
def on_gpu(request):
    return request.node.get_closest_marker("gpu") is not None and jax.default_backend() == "gpu"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def equal_groups(m, groups):
    return np.full(groups, m // groups, np.int32)


def product(x, w):
    """In equal groups, and in float64."""
    return np.concatenate(
        [np.float64(part) @ np.float64(each) for part, each in zip(np.split(x, len(w)), w, strict=True)]
    )


def assert_rows_match(got, want, tolerance=0.008, name=""):
    got, want = jax.tree.map(lambda a: a if a.dtype == np.int32 else np.asarray(a).astype(np.float32), (got, want))
    differences = describe_differences(got, want, tolerance)
    assert not differences, f"{name}\n{differences}"


@pytest.mark.parametrize(("m", "groups"), [(4096, 2), (8, 1)])
def test_a_scanned_residual_whose_c_is_x(m, groups, implementation, on_gpu, rng, poison_memory):
    m, side = (m, 2048) if on_gpu else (min(m, 64), 32)
    x, ws = normal(rng, (m, side), BF16), normal(rng, (LAYERS, groups, side, side), BF16, side**-0.5)

    def layer(x, w):
        if groups == 1:
            return jc.matmul(x, w[0], c=x, implementation=implementation), None
        return jc.grouped_matmul(x, w, equal_groups(m, groups), c=x, implementation=implementation), None

    stride = 1 if m <= 64 else 4  # Rows are independent, and a tile has many.
    want = x[::stride]
    for w in ws:
        want = (product(want, w) + np.float64(want)).astype(BF16)
    program = jax.jit(lambda x, ws: lax.scan(layer, x, ws)[0])
    for _ in range(2):
        poison_memory()
        assert_rows_match(np.asarray(program(x, ws))[::stride], want)


# XLA writes the first straight into s. It does so for the second only where it can drop the test of i's range.
UPDATES = {"update": lambda s, i, y: lax.dynamic_update_index_in_dim(s, y, i, 0), "set": lambda s, i, y: s.at[i].set(y)}


@pytest.mark.parametrize("update", UPDATES)
def test_a_loop_that_rewrites_the_slice_it_reads(update, implementation, on_gpu, rng, poison_memory):
    side = 2048 if on_gpu else 32
    s, w = normal(rng, (LAYERS, side, side), BF16), normal(rng, (2, side, side), BF16, side**-0.5)

    @jax.jit
    def program(s, w, sizes):
        def rewrite(i, s):
            return UPDATES[update](s, i, jc.grouped_matmul(s[i], w, sizes, implementation=implementation))

        return lax.fori_loop(0, LAYERS, rewrite, s)

    want = np.stack([product(x, w) for x in s[:, ::4]])
    for _ in range(2):
        poison_memory()
        assert_rows_match(np.asarray(program(s, w, equal_groups(side, 2)))[:, ::4], want)


def test_a_mapped_atomic_scatter_adds_to_its_own_c(implementation, rng, poison_memory):
    m, side, groups = 32, 128, 4
    xs, cs = normal(rng, (LAYERS, m, side), BF16), normal(rng, (LAYERS, m, side), np.float32)
    w, scatter = normal(rng, (groups, side, side), BF16, side**-0.5), rng.integers(m, size=m, dtype=np.int32)

    @jax.jit
    def program(xs, cs, w, sizes, scatter):
        options = {
            "scatter": scatter,
            "deterministic": False,
            "out_dtype": jnp.float32,
            "implementation": implementation,
        }
        return lax.map(lambda each: jc.grouped_matmul(each[0], w, sizes, c=each[1], **options), (xs, cs))

    want = np.float64(cs)
    for x, total in zip(xs, want, strict=True):
        np.add.at(total, scatter, product(x, w))
    for _ in range(2):
        poison_memory()
        assert_rows_match(program(xs, cs, w, equal_groups(m, groups), scatter), want)


@pytest.mark.parametrize("m", [8, 2048])
def test_weights_cut_from_a_flat_array(m, implementation, on_gpu, rng):
    m, side = (m, 256) if on_gpu else (min(m, 80), 32)
    shape = (2, side, side)
    x, flat = normal(rng, (m, side), BF16), normal(rng, (math.prod(shape) + 8,), BF16, side**-0.5)

    def program(x, flat):
        return jc.grouped_matmul(x, flat[3:-5].reshape(shape), equal_groups(m, 2), implementation=implementation)

    assert_rows_match(jax.jit(program)(x, flat), product(x, flat[3:-5].reshape(shape)))


@pytest.mark.gpu
@pytest.mark.not_simulated
def test_a_cuda_graph_that_copies_odd_slices_can_be_replayed_and_dropped(poison_memory, rng):
    @jax.jit  # This hides the slices from lowering, so the handler must copy them.
    def twice(x, w):
        return jc.matmul(jc.matmul(x, w, implementation="cutlass"), w, implementation="cutlass")

    def program(row, flat):
        return twice(jnp.split(row, [4], -1)[1], flat[3:-5].reshape(256, 256))

    graphs = {
        "xla_gpu_graph_min_graph_size": 1,
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,DYNAMIC_SLICE_FUSION",
    }
    for _ in range(3):
        compiled = jax.jit(functools.partial(program), compiler_options=graphs)
        for _ in range(4):
            row, flat = normal(rng, (1, 260), BF16), normal(rng, (256 * 256 + 8,), BF16, 1 / 16)
            poison_memory()
            w = flat[3:-5].reshape(1, 256, 256)
            assert_rows_match(compiled(row, flat), product(product(row[:, 4:], w).astype(BF16), w))


def spread(array):
    """A flat array with `LAYERS` copies of `array`, each followed by one more element. Only the first is aligned."""
    return np.tile(np.append(np.ravel(array), np.zeros(1, array.dtype)), LAYERS)


def cut(flat, i, like):
    return lax.dynamic_slice_in_dim(flat, i * (like.size + 1), like.size).reshape(like.shape)


def once(body):
    return body(1)


def in_a_loop(body):
    """The first step has aligned buffers, and the later ones do not."""
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(body, 0))
    return lax.fori_loop(0, LAYERS, lambda i, _: body(i), zeros)


# With these, even the group sizes and the scales are multiples of 256 bytes, so XLA passes them where they lie.
UNCOPIED_SIZES = {
    "streamer": (2, 128, 64),
    "ampere-streamer": (2, 128, 64),
    "large": (128, 128, 64),
    "ampere": (128, 128, 64),
    "odd-rows": (100, 100, 64),
    "tiny-groups": (32, 32, 1280),
}
FUSIONS = ("bias", "row_scale")
STEPS = [
    *(Step("gather", "bf16", family, options=FUSIONS) for family in UNCOPIED_SIZES),
    *(Step("grouped_matmul", "f16", family, options=("transpose_w",)) for family in ("streamer", "large", "ampere")),
    *(Step(name, "bf16", family) for name in ("scatter", "unique", "atomic") for family in ("streamer", "large")),
    *(
        Step("grouped_matmul", format, family, options=FUSIONS)
        for format in ("Fp8Array", "Int4Array")
        for family in ("streamer", "ampere-streamer", "large", "ampere")
    ),
    *(Step("quantize_fp8", "Fp8Array", family) for family in ("streamer", "large")),
    Step("grouped_matmul", "quantize", "large"),
    Step("grouped_matmul", "e4m3", "large", options=("transpose_w",)),
    Step("matmul", "bf16", "streamer", options=("bias",)),
    Step("multi_matmul", "bf16", "large"),
    Step("route", "bf16", "streamer"),
    *(Step("gather", "bf16", family, "dw") for family in ("large", "ampere", "odd-rows")),
    *(Step("moe", "bf16", family, options=("bias", "swiglu")) for family in ("streamer", "large", "ampere")),
    Step("moe", "Int4Array", "large", options=("swiglu",)),
    *(Step("moe", "bf16", family, "dx") for family in ("large", "ampere")),
]


def operands_of(step, sizes):
    """One layer's operands, in the form that the kernels read, so that nothing converts them on the way."""
    stacks = step.draw(np.random.default_rng(0), 1, sizes, "cutlass")
    operands = jax.tree.map(lambda stack: np.asarray(stack)[0], stacks)
    if step.format == "f16":  # A c of the result's dtype is overwritten, and so always copied.
        operands["c"] = np.float32(operands["c"])
    if step.format == "e4m3":
        operands["x"] = operands["x"].astype(jnp.float8_e4m3fn)
    if step.format == "Fp8Array" and step.operation == "grouped_matmul" and "streamer" not in step.family:
        operands["x"] = jc.quantize_fp8(operands["x"], block=(1, 128))
    return operands


def with_cut_leaves(step, repeat, operands, flats):
    """`step`, with the leaves that `flats` numbers cut from those arrays."""
    leaves, tree = jax.tree.flatten(operands)

    def body(i):
        replaced = (cut(flats[n], i, leaf) if n in flats else leaf for n, leaf in enumerate(leaves))
        run = functools.partial(step, implementation="cutlass")
        return (jax.jit(run) if repeat is once else run)(
            tree.unflatten(replaced)
        )  # Lowering sees no slice beyond a jit.

    return repeat(body)


def step_case(step):
    name = "-".join(filter(None, [step.operation, step.derivative, step.format, step.family]))
    return pytest.param(step, id=name, marks=[pytest.mark.simulated] if step.operation == "matmul" else [])


@pytest.mark.gpu
@pytest.mark.parametrize("repeat", [once, in_a_loop])
@pytest.mark.parametrize("step", [step_case(step) for step in STEPS])
def test_every_operand_at_an_odd_address(step, repeat, on_gpu):
    family = FAMILIES[step.family]
    with family.chosen():
        operands = operands_of(step, UNCOPIED_SIZES[step.family] if on_gpu else family.toy_sizes)
        flats = dict(enumerate(map(spread, jax.tree.leaves(operands))))
        want = jax.jit(functools.partial(step, implementation="cutlass"))(operands)
        assert_rows_match(
            jax.jit(functools.partial(with_cut_leaves, step, repeat))(operands, flats), jax.device_get(want)
        )


def weight_gradient(x, w, ids, implementation):
    def forward(w):
        return jc.grouped_matmul(x, w, equal_groups(len(x), len(w)), implementation=implementation)

    return jax.vjp(forward, w)[1](x)[0]


RESULTS = {
    "product": lambda x, w, ids, **chosen: jc.grouped_matmul(x, w, equal_groups(len(x), len(w)), **chosen),
    "weight gradient": weight_gradient,
    "moe": lambda x, w, ids, **chosen: jc.moe(x, w, w, ids, jnp.ones(ids.shape), activation="relu", **chosen),
    "quantize_fp8": lambda x, w, ids, **chosen: jc.quantize_fp8(x, block=(1, 128), **chosen).to_parts()[0],
    "route": lambda x, w, ids, **chosen: jc.route(ids, len(w), **chosen).order,
}


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["cutlass", "cutlass large"], indirect=True)
@pytest.mark.parametrize("name", RESULTS)
def test_a_result_written_to_an_odd_address(name, implementation, rng):
    m, side, groups = 64, 128, 2
    x, w = normal(rng, (m, side), BF16), normal(rng, (groups, side, side), BF16, side**-0.5)
    arguments = x, w, rng.integers(groups, size=(m, 1), dtype=np.int32)
    function = jax.jit(functools.partial(RESULTS[name], implementation=implementation))
    result = np.asarray(function(*arguments))
    flat, want = np.ones(result.size + 8, result.dtype), np.ones(result.size + 8, result.dtype)
    want[3:-5] = result.ravel()

    @functools.partial(jax.jit, donate_argnums=0)
    def program(flat, arguments):
        return lax.dynamic_update_slice(flat, function(*arguments).ravel(), (3,))

    assert_rows_match(program(jnp.array(flat), arguments), want, tolerance=0)
