"""What every family of kernels offers, and what each of its plans tells the code that emits the call."""

import abc
import math
from typing import ClassVar, Protocol

from jax import ShapeDtypeStruct

from jax_cutlass._cuda.plans.gpu import Gpu
from jax_cutlass._cuda.plans.sizes import ALIGNMENT, Sizes
from jax_cutlass._formats.format import FLOAT, Format
from jax_cutlass._formats.recipes import TF32, Recipe

NARROW_LOADS = f"narrow loads for sizes that are not multiples of {ALIGNMENT}"


def kind_of(recipe: Recipe, w: Format) -> str:
    """Returns the word, with a space after it, by which `explain` tells a kernel from the 16-bit ones."""
    return "tf32 " if recipe == TF32 else "" if w == FLOAT else f"{w.call_name} "


class Plan(abc.ABC):
    """How one product runs. As text, it is what `explain` shows."""

    family: ClassVar[str]

    needs_sizes: ClassVar[bool] = True
    """Whether equal groups too must be given their sizes."""
    clears_rows: ClassVar[bool] = True
    """Whether a scatter starts from `beta * c` itself. If not, an atomic one adds onto a float32 `c`."""
    needs_activation: ClassVar[bool] = True
    """Whether it writes an activation even where only the pre-activation is wanted."""
    max_unique_rows: ClassVar[float] = math.inf
    """With more work rows, a unique scatter is run as an atomic one."""

    recipe: Recipe
    """The arithmetic that the planner has picked."""
    multiple: int = 1
    """Rows of floats are padded to a multiple of this."""
    splits: int = 1
    """In how many parts along k, or a weight gradient's rows, the result comes, for XLA to add up."""

    @property
    def quantizes_output(self) -> bool:
        """Whether an activation, or its derivative, can leave its result in FP8."""
        return False

    @property
    def needs_rounded_gather(self) -> bool:
        """Whether an `x` that is gathered must first be rounded to TF32."""
        return False

    @property
    @abc.abstractmethod
    def attributes(self) -> dict[str, int]:
        """The fields of the family's `Plan` in C++."""

    @property
    @abc.abstractmethod
    def scratch(self) -> dict[str, ShapeDtypeStruct]: ...

    def row_dot_parts(self, n: int) -> int:
        """In how many parts an activation's derivative leaves the gradient of `row_scale`."""
        raise NotImplementedError(f"the {self.family} family takes no derivative.")


class Family(Protocol):
    """A family of kernels is a module of this package."""

    def takes(self, sizes: Sizes, gpu: Gpu) -> bool:
        """Returns whether the family can run the product at all."""

    def plan(self, sizes: Sizes, gpu: Gpu) -> Plan:
        """Returns the family's fastest way to run it."""
