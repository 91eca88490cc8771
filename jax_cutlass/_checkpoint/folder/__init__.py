"""Reads what a folder says: its files, its config, and which tensors make up each quantized weight."""
