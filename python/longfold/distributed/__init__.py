"""One long sequence's compressed pages, dealt out among the ranks of `torch.distributed`.

Every rank makes the same calls with the same tensors. Each attends over its own pages, and only outputs and
log-sum-exps travel.
"""

from longfold.distributed._cache import Cache, Sequence

__all__ = ["Cache", "Sequence"]
