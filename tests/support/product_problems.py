"""Seeded problems for `grouped_matmul`, with wild sizes and indices, and NaN wherever nothing may be read."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from product_oracle import live_rows

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
STYLES = ("full", "ragged", "wild", "one group")


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything that fixes an executable. `features` is a string of words, each of which is tested for below."""

    m: int
    k: int
    n: int
    g: int
    features: str = ""

    def __str__(self):
        return "-".join([f"m{self.m}k{self.k}n{self.n}g{self.g}", *self.features.split()])

    def has(self, *words):
        return any(word in self.features.split() for word in words)

    @property
    def dtype(self):
        return jnp.float16 if self.has("fp16") else jnp.float32 if self.has("fp32") else jnp.bfloat16

    @property
    def out_dtype(self):
        return jnp.float32 if self.has("out32") else self.dtype

    @property
    def num_rows(self):
        return self.m + 12 if self.has("unique") else self.m // 12 * 4 + 4 if self.has("scatter", "atomic") else self.m

    @property
    def options(self):
        return {
            "transpose_w": self.has("transposed"),
            "out_dtype": self.out_dtype,
            "num_rows": self.num_rows,
            "unique_indices": self.has("unique"),
            "deterministic": not self.has("atomic"),
        }

    def draw(self, style, seed=0):
        """`(arrays, dy)`, in NumPy."""
        rng = np.random.default_rng([seed, STYLES.index(style), self.m, self.k, self.n])
        m, k, n, g = self.m, self.k, self.n, self.g
        x_rows = m // 8 * 4 + 4 if self.has("gather") else m

        def normal(*shape, dtype=self.dtype, scale=1.0):
            return np.asarray(scale * rng.standard_normal(shape)).astype(dtype)

        arrays = {
            "x": normal(x_rows, k),
            "w": normal(g, *((n, k) if self.has("transposed") else (k, n)), scale=max(k, 1) ** -0.5),
            "group_sizes": _sizes(rng, style, m, g + 3 if self.has("offset") else g),
        }
        if self.has("gather"):
            arrays["gather"] = _spoiled(rng, style, rng.integers(x_rows, size=m), x_rows)
        if self.has("scatter", "atomic", "unique"):
            targets = rng.choice(self.num_rows, m, replace=not self.has("unique"))
            arrays["scatter"] = _spoiled(rng, style, targets, self.num_rows)
        if self.has("row_scale"):
            arrays["row_scale"] = normal(m, dtype=np.float32 if self.has("out32") else self.dtype)
        if self.has("bias", "bias32"):
            arrays["bias"] = normal(g, n, dtype=np.float32 if self.has("bias32") else self.dtype)
        if self.has("alpha"):
            arrays["alpha"] = np.asarray(rng.uniform(-2, 2), np.float32)
        if self.has("c", "c32"):
            arrays["c"] = normal(self.num_rows, n, dtype=np.float32 if self.has("c32") else self.dtype)
        if self.has("beta"):
            arrays["beta"] = np.asarray(0 if style == "one group" else rng.uniform(-2, 2), np.float32)
        if self.has("offset"):
            arrays["group_offset"] = np.asarray({"full": 1, "ragged": 4, "wild": -1, "one group": 0}[style], np.int32)
        dy = normal(self.num_rows, n, dtype=self.out_dtype)
        _hide_unused(arrays, dy)
        return arrays, dy


def _sizes(rng, style, m, g):
    if g == 0:
        return np.zeros(0, np.int32)
    if style == "one group":
        return np.where(np.arange(g) == g // 2, INT32_MAX, 0).astype(np.int32)
    sizes = rng.multinomial(m if style == "full" else m * 7 // 8, rng.dirichlet(np.full(g, 2.0)))
    if style != "full" and g > 2:
        empty, single = rng.choice(g, 2, replace=False)
        sizes[empty], sizes[single] = INT32_MIN if style == "wild" else 0, 1
    if style == "wild" and g > 4:  # Their sum overflows.
        sizes[-2:] = INT32_MAX
    return sizes.astype(np.int32)


def _spoiled(rng, style, index, length):
    bad = rng.choice([-1, -length - 1, length, length + 1, 2**30, INT32_MAX, INT32_MIN], len(index))
    return np.where(rng.random(len(index)) < (0.2 if style == "wild" else 0), bad, index).astype(np.int32)


def _hide_unused(arrays, dy):
    groups = list(live_rows(arrays, len(dy)))
    rows, sources, targets = (np.concatenate([np.arange(0), *(group[i] for group in groups)]) for i in range(3))
    busy = [j for j, group in enumerate(groups) if len(group[0])]
    used = [(arrays["x"], sources), (arrays["w"], busy), (arrays.get("bias"), busy), (arrays.get("row_scale"), rows)]
    for array, kept in [*used, (None if "c" in arrays else dy, targets)]:
        if array is not None:
            array[~np.isin(np.arange(len(array)), kept)] = np.nan
