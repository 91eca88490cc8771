"""Says which blocks run their norm and their router in the experts' call."""

MAX_ROUTED_TOKENS = 32
"""This is all that routing/choose_and_sort.cu takes, as are the next two. By 64 tokens, XLA's kernels are faster."""

MAX_EXPERTS, MAX_GROUPS = 512, 32
