"""Programs that a release exported for today's version of the call still give the right values."""

import dataclasses
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from moe_oracle import activate
from product_oracle import assert_close, oracle
from released_inputs import draw, is_quantized, spread
from released_program import DATA, OUTPUTS, Program, members
from router_oracle import oracle as router_oracle

FILES = members(DATA.glob("exports_*.tar.xz"))
STORED = {name: data for name, data in FILES.items() if not name.endswith(OUTPUTS)}

EPSILON = 2.0**-7  # bfloat16's


def on_its_card(name):
    capability = Program(name).capability
    marks = [pytest.mark.gpu, pytest.mark.simulated, *[pytest.mark.capability(capability)] * (capability != "9.0")]
    return pytest.param(name, id=name.replace(" ", "-"), marks=marks)


def load(program, config):
    exported = jax.export.deserialize(bytearray(STORED[program.name]))
    assert exported.platforms == ("cuda",)
    device = jax.devices()[0]
    card = getattr(device, "compute_capability", "8.9" if config.getoption("capability") else "9.0")
    if card != "9.0" if program.capability == "9.0" else float(card) < float(program.capability):
        pytest.skip(f"a card of compute capability {card} cannot run this program")
    return dataclasses.replace(exported, platforms=("cpu",)) if device.platform == "cpu" else exported


def check_product(program, got, numbers):
    dy = numbers.get("dy", np.zeros(got["y"].shape))
    want, squares = (oracle(numbers, dy, program.has("transposed"), power) for power in (1, 2))
    for name, value in got.items():
        tolerance = EPSILON * (np.abs(want[name]) + 3 * np.sqrt(squares[name]))
        assert_close(value, want[name], tolerance, name)


def check_moe(program, got, numbers):
    def joined(arrays):
        return np.float64(np.concatenate(arrays, -1) if isinstance(arrays, tuple) else arrays)

    def oriented(name, arrays):
        return jax.tree.map(lambda w: w.mT, arrays) if name[:2] == "w_" and program.has("transposed") else arrays

    given = {name: joined(oriented(name, array)) for name, array in numbers.items()}
    x, gates, w_in, w_out = (given[name] for name in ("x", "gates", "w_in", "w_out"))
    dy = given.get("dy", np.zeros_like(x))
    bias_in, bias_out = (given.get(name, w.sum(1) * 0) for name, w in (("bias_in", w_in), ("bias_out", w_out)))
    like = {"y": x, "x": x, "gates": gates, "w_in": w_in, "w_out": w_out, "bias_in": bias_in, "bias_out": bias_out}
    want = {name: np.zeros_like(array) for name, array in like.items()}
    for (t, j), e in np.ndenumerate(numbers["expert_ids"]):
        if 0 <= e < len(w_out):
            act, pull = activate(program.activation, x[t] @ w_in[e] + bias_in[e])
            out, d_out = act @ w_out[e] + bias_out[e], gates[t, j] * dy[t]
            d_pre = pull(w_out[e] @ d_out)
            want["y"][t] += gates[t, j] * out
            want["x"][t] += w_in[e] @ d_pre
            want["gates"][t, j] = out @ dy[t]
            want["w_in"][e] += np.outer(x[t], d_pre)
            want["w_out"][e] += np.outer(act, d_out)
            want["bias_in"][e] += d_pre
            want["bias_out"][e] += d_out
    error = 0.08 if program.has("fp8", "train") else 0.015  # An FP8 layer rounds its activation too.
    for name, value in got.items():
        squares = np.square(want[name])
        typical = np.sqrt(squares.sum(-1, keepdims=True) / max(squares.shape[-1], 1))
        overall = np.sqrt(squares.sum() / max(squares.size, 1))
        assert_close(joined(oriented(name, value)), want[name], error * (np.abs(want[name]) + typical + overall), name)


def check_multi(program, got, numbers):
    def check(value, a, b, name):
        a, b = np.float64(a), np.float64(b)
        assert_close(value, a @ b, EPSILON * np.abs(a @ b) + 1e-4, name)

    for i, (x, w) in enumerate(zip(numbers["xs"], numbers["ws"], strict=True)):
        check(got["y"][i], x, w, f"y[{i}]")
        if program.has("grad"):
            check(got["xs"][i], numbers["dy"][i], w.T, f"xs[{i}]")
            check(got["ws"][i], x.T, numbers["dy"][i], f"ws[{i}]")


def check_quantize(program, got, numbers):
    (values, scales), a, (axis,) = got["y"], np.float64(numbers["a"]), program.numbers("axis")
    rows, depth = program.block("a")
    height, width = (rows, depth or a.shape[axis])[:: 1 if axis == -1 else -1]
    for (g, i, j), scale in np.ndenumerate(scales):
        largest = np.abs(a[g, i * height : (i + 1) * height, j * width : (j + 1) * width]).max()
        assert scale == pytest.approx(largest / 448, rel=1e-6)
    want = a / spread(scales, (height, width), a.shape)
    assert_close(values, want, np.abs(want) / 16 + 2.0**-10, "values")


def check_route(program, got, numbers):
    (top_k, experts), ids = program.numbers("top e"), numbers["expert_ids"].ravel()
    keys = np.where((ids >= 0) & (ids < experts), ids, experts)
    order = np.argsort(keys, kind="stable")
    for value, want in zip(
        got["y"], (order, order // top_k, np.bincount(keys, minlength=experts)[:experts]), strict=True
    ):
        assert_close(value, want)


def check_choice(program, got, numbers):
    (gates, ids), (want_gates, want_ids) = got["y"], router_oracle(**numbers, **program.router)
    assert_close(ids, want_ids, name="ids")
    assert_close(gates, want_gates, 1e-5 * want_gates, "gates")


def check_outputs(program, got, numbers):
    """Compares with what the portable path gave at the release."""
    if program.operation in ("convert", "choose_experts"):
        error = 1e-5
    elif program.has("h") and program.has("fp8", "train"):
        error = 0.05  # A layer's activation may round to FP8 the other way, or stay in 16 bits.
    else:
        error = 0.002 if program.has("fp32") else 0.015
    with np.load(io.BytesIO(FILES[program.name + OUTPUTS])) as outputs:
        for (path, value), want in zip(jax.tree.leaves_with_path(got), outputs.values(), strict=True):
            squares = np.square(np.float64(want))
            typical = np.sqrt(squares.mean(-1, keepdims=True) if want.ndim else squares) + np.sqrt(squares.mean())
            tolerance = 0 if want.dtype == np.int32 else error * (np.abs(want) + typical)
            assert_close(value, want, tolerance, jax.tree_util.keystr(path))


CHECKS = {
    "product": check_product,
    "moe": check_moe,
    "multi": check_multi,
    "quantize": check_quantize,
    "route": check_route,
    "choose_experts": check_choice,
}


@pytest.mark.parametrize("name", [on_its_card(name) for name in STORED])
def test_a_stored_program_gives_the_right_values(name, pytestconfig):
    program = Program(name)
    exported = load(program, pytestconfig)
    arguments, numbers = draw(program, exported)
    check = check_outputs if name + OUTPUTS in FILES else CHECKS[program.operation]
    check(program, jax.device_get(exported.call(**arguments)), numbers)


@pytest.mark.parametrize(
    "name",
    [
        on_its_card("8.0 product m=38 k=160 n=40 g=2 row_scale scatter offset1 mma=32x128x64 stream release=2"),
        on_its_card("9.0 moe t=9 e=2 top=2 h=40 i=16 geglu pair bias32 int4 group=32 zeros release=2"),
    ],
)
def test_a_stored_program_runs_inside_a_jitted_caller(name, pytestconfig):
    program = Program(name)
    exported = load(program, pytestconfig)
    arguments, numbers = draw(program, exported)

    @jax.jit
    def caller(x, **others):
        return jax.lax.map(lambda x: 2 * exported.call(x=x, **others)["y"], jnp.stack([x, -x]))

    for y, x in zip(np.float64(caller(**arguments)), (numbers["x"], -numbers["x"]), strict=True):
        CHECKS[program.operation](program, {"y": y / 2}, numbers | {"x": x})


@pytest.mark.parametrize("words", ["fp8 x1", "channel token", "int4 zeros", "int4 g_idx", "mxfp4", "nvfp4 apart"])
def test_a_stored_programs_quantized_arguments_mean_what_they_meant(words):
    """A program holds the names of their classes and their static fields, and takes only arrays that have the same."""
    program = next(p for p in map(Program, STORED) if all(map(p.has, ["release", "m", *words.split()])))
    arguments, numbers = draw(program, jax.export.deserialize(bytearray(STORED[program.name])))
    assert is_quantized(arguments["w"])
    for name in filter(lambda name: is_quantized(arguments[name]), arguments):
        value = jax.jit(lambda array: array.dequantize(jnp.float32))(arguments[name])
        assert_close(value, numbers[name], 1e-6 * np.abs(numbers[name]), name)
