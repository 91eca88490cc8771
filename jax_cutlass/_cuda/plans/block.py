"""Says which blocks run their norm and their router in the experts' call, and in what order the launches go."""

MAX_ROUTED_TOKENS = 32
"""This is all that routing/choose_and_sort.cu takes, as are the next two. By 64 tokens, XLA's kernels are faster."""

MAX_EXPERTS, MAX_GROUPS = 512, 32

ORDER = "shared up", "up", "down", "shared down"
"""The order of a block's products. Each loads its first weights during the one before."""

REHEARSES = RELEASES_EARLY = True
"""These are the options of `ChooseAndSort` in routing/routing.h."""
