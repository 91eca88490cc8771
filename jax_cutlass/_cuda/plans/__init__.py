"""From a product's `Sizes` and a `Gpu` to a `Plan`. Nothing here sees an array or needs a device.

A family of kernels is a module with `takes` and `plan`. Only `choose` compares families.
"""
