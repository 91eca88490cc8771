"""Says which part of a leaf's gradient a value is."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from jax_cutlass._core.sharding import MeshAxes, mesh_axes
from jax_cutlass._rules.accumulate.jaxprs import full_spec, swapped

Key = tuple[int, MeshAxes]
"""Names a sum. A leaf has one for each set of deferred axes."""
Spec = tuple[Any, ...]


class Step(NamedTuple):
    """Leads from an array of shape `whole` to a part of it: the box of `sizes` at `starts`, reshaped to `shape`."""

    whole: tuple[int, ...]
    starts: tuple[Any, ...]
    """Integers, or the keys under which a run holds them. There are none if the box is the whole array."""
    sizes: tuple[int, ...]
    shape: tuple[int, ...]
    spec: Spec

    def spec_before(self, spec: Spec) -> Spec | None:
        """Returns how the whole array is split if the part is split by `spec`, or None if its shards would move."""
        if not any(spec):
            return (None,) * len(self.whole)
        before, after = ([d for d, n in enumerate(shape) if n != 1] for shape in (self.sizes, self.shape))
        if [self.sizes[d] for d in before] != [self.shape[d] for d in after]:
            return None
        split = {d: spec[e] for d, e in zip(before, after, strict=True) if spec[e] and self.sizes[d] == self.whole[d]}
        return tuple(map(split.get, range(len(self.whole)))) if len(split) == sum(map(bool, spec)) else None


@dataclasses.dataclass(frozen=True)
class Place:
    leaf: int
    free: frozenset[str]
    """The mesh axes over which the sum may be left for the end of the step."""
    deferred: frozenset[str] = frozenset()
    """The mesh axes over which the value has yet to be summed."""
    steps: tuple[Step, ...] = ()
    is_swapped: bool = False
    """Whether the value has its last two axes the other way round from the sum."""
    is_whole: bool = True
    """Whether a microbatch adds the value exactly once to every element of the sum."""

    @property
    def key(self) -> Key:
        return self.leaf, tuple(sorted(self.deferred, key=str))

    @property
    def indices(self) -> list[Any]:
        """The keys of the starts that are known only on the device."""
        return [start for step in self.steps for start in step.starts if not isinstance(start, int)]

    def deferring(self, axes: Collection[str]) -> "Place | None":
        """Returns the place of a value whose sum over `axes` is this one, if that sum may wait."""
        may_wait = self.free - self.deferred >= set(axes)
        return dataclasses.replace(self, deferred=self.deferred | set(axes)) if may_wait else None

    def part(self, whole: Any, aval: Any, starts: Sequence[Any] = (), sizes: Sequence[int] = ()) -> "Place | None":
        """Returns the place of a value of type `aval` that fills a box of this one, or else all of it.

        This one has the type `whole`. The answer is None if the two lie differently on a mesh, or in a matrix.
        """
        sizes = tuple(sizes or whole.shape)
        if self.is_swapped and aval.shape[-2:] != sizes[-2:]:
            return None
        outer, inner = (full_spec(each.sharding.spec, each.ndim) for each in (whole, aval))
        fields = whole.shape, starts, sizes, aval.shape, inner
        step = Step(*(swapped(field, self.is_swapped and bool(field)) for field in fields))
        if step.spec_before(step.spec) != swapped(outer, self.is_swapped) or aval.sharding.spec.unreduced:
            return None
        return dataclasses.replace(self, steps=(*self.steps, step))

    def on_shards(self, spec: Spec, mesh: Any, manual: Collection[str]) -> "tuple[Place, Spec] | None":
        """Returns this place inside a `shard_map` whose result has `spec`, and the spec by which the sum enters it."""

        def local(shape: tuple[int, ...], spec: Spec) -> tuple[int, ...]:
            shards = (math.prod(mesh.shape[axis] for axis in mesh_axes(entry)) for entry in spec)
            return tuple(length // count for length, count in zip(shape, shards, strict=True))

        steps: list[Step] = []
        spec = swapped(spec, self.is_swapped)
        for step in reversed(self.steps):
            if (before := step.spec_before(spec)) is None:
                return None
            left = tuple(tuple(axis for axis in mesh_axes(entry) if axis not in manual) or None for entry in step.spec)
            whole, sizes = local(step.whole, before), local(step.sizes, before)
            steps, spec = [Step(whole, step.starts, sizes, local(step.shape, spec), left), *steps], before
        return dataclasses.replace(self, steps=tuple(steps), free=self.free & {*manual, *mesh.manual_axes}), spec
