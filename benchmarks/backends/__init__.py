"""Runs a contender in its framework.

Each module has `device()`, `healthy()` and a class `Trial(case, function)`. Making a trial starts its compilation,
`finish_compiling()` ends it, and neither leaves much on the device. `load()` then makes the operands, and returns the
result's error and a `timing.Stream`.
"""
