"""Rewrites a microbatch's traced gradient, so that weights are prepared once and gradients are added in place.

The loss is traced and differentiated on plain arrays, so JAX's own rules decide what each gradient is. `copies` then
moves the weights' casts out of the loop, and `plan` and `sums` move the additions into it. Whatever they do not
recognize runs as it was traced, and its gradient is added by XLA, so no form of loss can lose one.
"""
