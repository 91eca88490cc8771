"""Moves stored tensors from their files to the devices."""
