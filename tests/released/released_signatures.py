"""Describes the public interface as plain data, and says where a later one breaks a caller of an earlier one."""

import dataclasses
import inspect
import re

import jax.numpy as jnp
from flax import nnx

import jax_cutlass as jc

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def interface():
    """For each public name, `[name, kind]` or `[name, kind, default]` of each parameter, or else "attribute"."""
    found = {}
    for prefix, module in (("jc", jc), ("jc.flax", jc.flax), ("jc.flax.linen", jc.flax.linen)):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{prefix}.{name}"] = parameters(value)
            found |= _members(f"{prefix}.{name}", value) if inspect.isclass(value) else {}

    # What callers get without naming its class, and attributes that only an instance has.
    rngs, x = nnx.Rngs(0), jnp.ones((1, 8))
    layer = jc.flax.MoE(8, 8, 2, 1, shared_features=8, rngs=rngs)
    calls = jc.explain(jc.matmul, x, x.T)
    instances = {
        "jc.flax.Linear()": jc.flax.Linear(8, 8, rngs=rngs),
        "jc.flax.GroupedLinear()": jc.flax.GroupedLinear(2, 8, 8, rngs=rngs),
        "jc.flax.MoE()": layer,
        "jc.flax.MoE().shared": layer.shared,
        "jc.flax.MoE()(return_aux=True)[1]": nnx.eval_shape(lambda layer: layer(x, return_aux=True)[1], layer),
        "jc.explain()[0]": calls[0],
    }
    for prefix, instance in instances.items():
        names = getattr(instance, "_fields", None) or vars(instance)
        found |= {f"{prefix}.{name}": "attribute" for name in names if not name.startswith("_")}
    return found


def breaks(old, new):
    """What keeps a program that was written for `old` from running on `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif "attribute" in (before, new[name]):
            yield from [f"{name} was {before} and is {new[name]}"] * (before != new[name])
        else:
            yield from (f"{name}: {fault}" for fault in _changed_parameters(before, new[name]))


def _changed_parameters(before, after):
    now = {parameter[0]: parameter for parameter in after}
    for place, parameter in enumerate(before):
        name, kind, *default = parameter
        if name not in now:
            yield f"{name} is gone"
        elif now[name][1] != kind or (default and now[name][2:] != default):
            yield f"{parameter} became {now[name]}"
        elif kind in _POSITIONAL and after.index(now[name]) != place:
            yield f"{name} has moved"
    for name in now.keys() - {parameter[0] for parameter in before}:
        _, kind, *default = now[name]
        if not default and not kind.startswith("VAR_"):
            yield f"{name} is new and has no default"


def _members(prefix, cls):
    """Those that this library defines, rather than Flax or Python."""
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    own = {name for base in cls.__mro__ if base.__module__.startswith("jax_cutlass") for name in vars(base)}
    names = sorted(name for name in (fields | own) - {"scope"} if name == "__call__" or not name.startswith("_"))
    return {f"{prefix}.{name}": "attribute" if name in fields else parameters(getattr(cls, name)) for name in names}


def parameters(value):
    # These constructors are not ours.
    is_foreign = inspect.isclass(value) and issubclass(value, Warning | nnx.Variable | dict)
    if is_foreign or not callable(value):
        return "attribute"
    if inspect.isclass(value) and issubclass(value, nnx.Module):  # Its metaclass takes anything.
        value = value.__init__
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [_default(p.default)])]
        for p in inspect.signature(value).parameters.values()
    ]


def _default(value):
    if inspect.isclass(value):
        return value.__name__
    return "a function" if callable(value) else re.sub(r"^<.*>$", "an object", repr(value))
