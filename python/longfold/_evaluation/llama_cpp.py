"""What llama.cpp's cache makes of keys and values: a Hadamard rotation, then blocks of 32 that share an f16 scale.

llama.cpp rotates the queries and the output instead of undoing the rotation, which gives the same attention.
"""

import gguf
import torch

_SMALLEST_ROTATION = 64


def round_trip(name: str, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Keys and values of [..., head_dim] as read back from the format `name`, and the bytes that they take in it."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    decoded, nbytes = [], 0
    for x, size in zip((keys, values), _rotation_sizes(keys.shape[-1]), strict=True):
        rotation = torch.block_diag(*[_hadamard(size)] * (x.shape[-1] // size))
        blocks = gguf.quantize((x.float() @ rotation).numpy(), kind)
        decoded.append(torch.from_numpy(gguf.dequantize(blocks, kind)) @ rotation.T)
        nbytes += blocks.nbytes
    return decoded[0], decoded[1], nbytes


def _rotation_sizes(head_dim: int) -> tuple[int, int]:
    """llama.cpp rotates keys in the largest power of two that divides a head, values in 64s, and other heads never."""
    if head_dim % _SMALLEST_ROTATION:
        return 1, 1
    return head_dim & -head_dim, _SMALLEST_ROTATION


def _hadamard(size: int) -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]) * 0.5**0.5)
    return matrix
