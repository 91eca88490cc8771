"""Holds what is particular to one family of models, whichever scheme quantized it."""
