"""`grouped_matmul` and its gradients in float64 NumPy, and a comparison that says where a result is wrong."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import simulation

import jax_cutlass as jc

DIFFERENTIABLE = ("x", "w", "row_scale", "bias", "alpha", "c", "beta")
TF32_EPSILON = 2.0**-10


def live_rows(arrays, num_rows):
    """For each local group, its live work rows, the rows of `x` they read and the rows of the result they reach."""
    gather = arrays.get("gather", np.arange(len(arrays["x"])))
    scatter = arrays.get("scatter", np.arange(len(gather)))
    sizes = [max(int(size), 0) for size in arrays["group_sizes"]]
    edges = [min(edge, len(gather)) for edge in itertools.accumulate(sizes, initial=0)]
    offset = int(np.reshape(arrays.get("group_offset", 0), ()))
    valid = (gather >= 0) & (gather < len(arrays["x"])) & (scatter >= 0) & (scatter < num_rows)
    for group in range(offset, offset + len(arrays["w"])):
        rows = np.arange(edges[group], edges[group + 1]) if 0 <= group < len(sizes) else np.arange(0)
        rows = rows[valid[rows]]
        yield rows, gather[rows], scatter[rows]


def oracle(arrays, dy, transpose_w=False, power=1):
    """The result as "y", and for each differentiable array the gradient of `sum(y * dy)`.

    Every entry is a sum of products, so with `power=2` it is the sum of its terms' squares.
    """
    given = {name: np.asarray(arrays[name], np.float64) ** power for name in DIFFERENTIABLE if name in arrays}
    dy = np.asarray(dy, np.float64) ** power
    x, w = given["x"], given["w"].mT if transpose_w else given["w"]
    m = len(arrays.get("gather", x))
    row_scale, bias = given.get("row_scale", np.ones(m)), given.get("bias", np.zeros((len(w), dy.shape[1])))
    alpha, beta = given.get("alpha", 1.0), given.get("beta", 1.0)

    shapes = {"y": dy.shape, "x": x.shape, "w": w.shape, "bias": bias.shape, "row_scale": m, "alpha": ()}
    out = {name: np.zeros(shape) for name, shape in shapes.items()}
    for group, (rows, sources, targets) in enumerate(live_rows(arrays, len(dy))):
        if len(rows) == 0:
            continue
        product, scale = x[sources] @ w[group] + bias[group], alpha * row_scale[rows, None]
        d_product, d_scale = scale * dy[targets], (product * dy[targets]).sum(1)
        _add_rows(out["y"], targets, scale * product)
        _add_rows(out["x"], sources, d_product @ w[group].T)
        out["w"][group], out["bias"][group] = x[sources].T @ d_product, d_product.sum(0)
        out["row_scale"][rows] = alpha * d_scale
        out["alpha"] += row_scale[rows] @ d_scale
    if "c" in given:
        out["y"] += beta * given["c"] if beta != 0 else 0
        out["c"], out["beta"] = beta * dy, np.sum(given["c"] * dy)
    out["w"] = out["w"].mT if transpose_w else out["w"]
    return {name: out[name] for name in ("y", *given)}


def _add_rows(array, index, rows):
    if len(np.unique(index)) == len(index):
        array[index] += rows  # Many times faster.
    else:
        np.add.at(array, index, rows)


@functools.cache
def differentiated(**options):
    """A jitted `(arrays, dy) -> results` that is laid out like `oracle`'s. One executable serves many inputs."""

    def function(arrays, dy):
        floats = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
        y, pull = jax.vjp(lambda floats: jc.grouped_matmul(**arrays | floats, **options), floats)
        return {"y": y} | pull(dy)[0]

    return jax.jit(function)


def assert_matches_oracle(got, arrays, dy, **options):
    """Checks each entry of `got` against the size of its own terms, so a large row hides no error in a small one."""
    transpose_w = options.get("transpose_w", False)
    want, squares = oracle(arrays, dy, transpose_w), oracle(arrays, dy, transpose_w, power=2)
    rounds_rows = "scatter" in arrays and not options.get("unique_indices")
    in_tf32 = arrays["x"].dtype == np.float32 and simulation.runs_as_on_a_gpu()
    epsilon, faults = options.get("epsilon", TF32_EPSILON if in_tf32 else 2e-5), []
    for name, value in got.items():
        dtype = dy.dtype if name == "y" else arrays[name].dtype
        assert (value.shape, value.dtype) == (want[name].shape, dtype), name
        steps = [dtype] if name == "y" and not rounds_rows else [dtype, arrays["x"].dtype]
        eps = max(epsilon, *(float(jnp.finfo(step).eps) for step in steps))
        tolerance = eps * (np.abs(want[name]) + 3 * np.sqrt(squares[name])) + np.where(squares[name] > 0, 1e-6, 0)
        faults.append(describe_fault(name if name == "y" else f"d{name}", value, want[name], tolerance))
    shapes = " ".join(f"{name}={array.dtype}{list(array.shape)}" for name, array in arrays.items())
    indices = {name: arrays[name].tolist() for name in ("group_sizes", "group_offset") if name in arrays}
    assert not any(faults), "\n".join([*filter(None, faults), shapes, str(options), str(indices)])


def assert_close(got, want, tolerance=0.0, name="result"):
    """Compares with a NumPy array or a scalar. By default they must be equal."""
    assert np.ndim(want) == 0 or np.shape(got) == np.shape(want), f"{name} is {np.shape(got)}, not {np.shape(want)}"
    fault = describe_fault(name, got, np.broadcast_to(np.asarray(want, np.float64), np.shape(got)), tolerance)
    assert not fault, fault


def describe_fault(name, got, want, tolerance):
    """Where and how `got` is wrong, or "" if it is not."""
    got = np.asarray(got).astype(np.float64)
    wrong = ~((np.abs(got - want) <= tolerance) | (np.isnan(got) & np.isnan(want)))
    if not wrong.any():
        return ""
    places = np.argwhere(wrong)
    lines = [
        f"{name}{list(got.shape)}: {wrong.sum()} wrong, of which {(~np.isfinite(got[wrong])).sum()} are not finite, "
        f"{(got[wrong] == 0).sum()} are 0 and {(want[wrong] == 0).sum()} should be 0",
        *(f"  along axis {axis}: {_runs(np.unique(places[:, axis]))}" for axis in range(got.ndim)),
    ]
    for place in map(tuple, places[:: max(1, len(places) // 4)][:5].tolist()):
        lines.append(f"  at {place}: got {got[place]:.6g}, want {want[place]:.6g}")
    return "\n".join(lines)


def _runs(indices):
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return " ".join(texts if len(texts) <= 24 else [*texts[:20], f"... ({len(indices)} in all)", *texts[-4:]])
