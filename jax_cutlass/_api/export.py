"""Support for `jax.export`."""

from jax.export import DisabledSafetyCheck

from jax_cutlass import _cuda


def export_checks() -> list[DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts this library's custom calls.

    The process that runs the exported function must import `jax_cutlass`, which registers them.
    """
    return [DisabledSafetyCheck.custom_call(target) for target in _cuda.TARGETS]
