"""What a stored program's name says. `data/released/programs.py` explains the words."""

import tarfile
from pathlib import Path

import jax_cutlass as jc

DATA = Path(__file__).parent.parent / "data/released"
ACTIVATIONS = ("swiglu", "geglu", "gelu", "relu", "relu2", "silu")
OUTPUTS = ".npz"
"""After a program's name, this names what the portable path gave at its release."""


def members(archives):
    """Returns the contents of the archives' files by name."""
    files = {}
    for path in sorted(archives):
        with tarfile.open(path) as archive:
            files |= {member.name: archive.extractfile(member).read() for member in archive}
    return files


class Program:
    def __init__(self, name):
        self.name = name
        self.capability, self.operation, *words = name.split()
        self.words = dict(word.partition("=")[::2] for word in words)

    def has(self, *words):
        return any(word in self.words for word in words)

    def numbers(self, names):
        return [int(self.words[name]) for name in names.split()]

    @property
    def activation(self):
        return jc.SwiGLU(1.5, 1.702, 1) if self.has("clamped") else next(filter(self.has, ACTIVATIONS))

    @property
    def router(self):
        """The options of `choose_experts`."""
        names = "top_k", "num_groups", "top_groups", "scale"
        options = dict(zip(names, self.numbers("top groups top_groups scale"), strict=True))
        return options | {
            "score": next(filter(self.has, ("sigmoid", "sqrtsoftplus")), "softmax"),
            "normalize": not self.has("unnormalized"),
            **({"group_rank": "max"} if self.has("max") else {}),
        }

    def block(self, name):
        """The `block` of an argument in FP8."""
        if self.has("token" if name == "x" else "channel"):
            return 1, None
        return 1 if name == "x" and self.has("x1") else int(self.words.get("block", 128)), 128

    @property
    def group_size(self):
        return int(self.words.get("group", 128)) or None

    def weight_sides(self, name):
        """A weight's `k` and `n`, which its packed leaves have only rounded up."""
        if name == "w":
            return self.numbers("k n")
        h, i = self.numbers("h i")
        is_joined = self.has("swiglu", "geglu", "clamped") and not self.has("pair")
        return (i, h) if name == "w_out" else (h, i * (1 + is_joined))
