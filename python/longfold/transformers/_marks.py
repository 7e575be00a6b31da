"""What a cache remembers of each column of its input: a token's id, or a mark for what has none.

A mark is a number below -1. It is a checksum of an embedding, or of the whole picture that a column is part of.
"""

import torch

from longfold.transformers._checksums import row_checksums

UNKNOWN = -1  # It matches nothing. A token at which the caller's positions jump has it too.


def as_marks(checksums: torch.Tensor) -> torch.Tensor:
    return UNKNOWN - 1 - (checksums >> 2 & (1 << 62) - 1)


def embedding_marks(embeddings: torch.Tensor) -> torch.Tensor:
    """From [..., hidden size] to [...]."""
    words = embeddings.detach().flatten(0, -2).float().contiguous().view(torch.int32)
    return as_marks(row_checksums(words)).view(embeddings.shape[:-1])
