"""Says which blocks run their norm and their router in the experts' call."""

MAX_ROUTED_TOKENS = 16
"""The choice runs on one multiprocessor, so with more tokens the separate kernels are as fast or faster."""

MAX_EXPERTS, MAX_GROUPS, MAX_TOP_K = 512, 32, 32
"""This is all that routing/choose_and_sort.cu takes."""
