"""What a stored program's name says. `data/released/programs.py` explains the words."""

from pathlib import Path

DATA = Path(__file__).parent.parent / "data/released"
ACTIVATIONS = ("swiglu", "geglu", "gelu", "relu", "silu")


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
        return next(filter(self.has, ACTIVATIONS))

    @property
    def group_size(self):
        return int(self.words.get("group", 128)) or None

    def weight_sides(self, name):
        """A weight's `k` and `n`, which its packed leaves have only rounded up."""
        if name == "w":
            return self.numbers("k n")
        h, i = self.numbers("h i")
        return (i, h) if name == "w_out" else (h, i * (1 + (self.activation.endswith("glu") and not self.has("pair"))))
