"""One format on its own, outside any cache."""

import sys

import numpy as np

from longfold import _arrays, _core, _options
from longfold._arrays import Array


class Codec:
    """Encodes each vector on its own, with the least-squares scale. `name` is one of `FORMATS` that has no basis."""

    def __init__(self, name: str, head_dim: int, *, seed: int = 0) -> None:
        self._head_dim = _options.integer("head_dim", head_dim)
        self._native = _core.Codec(_options.text("the format", name), self._head_dim, _options.seed(seed))

    @property
    def bytes_per_vector(self) -> int:
        return self._native.bytes_per_vector

    def encode(self, x: Array) -> Array:
        """[..., head_dim] floats to [..., bytes_per_vector] uint8: a PyTorch tensor for one, and NumPy otherwise."""
        rows, shape = self._native.encode(_arrays.to_native("x", x))
        codes = np.frombuffer(rows, np.uint8).reshape(*shape, self.bytes_per_vector)
        return sys.modules["torch"].from_numpy(codes) if _arrays.is_torch(x) else codes

    def decode(self, codes: Array) -> Array:
        """The inverse of `encode`, as float32."""
        rows = np.asarray(codes)
        if rows.dtype != np.uint8:
            raise TypeError(f"codes must be uint8, not {rows.dtype}")
        if rows.shape[-1:] != (self.bytes_per_vector,):
            raise ValueError(
                f"decode: codes has the shape {list(rows.shape)}, but the codec takes [..., {self.bytes_per_vector}]"
            )
        vectors = self._native.decode(np.ascontiguousarray(rows))
        like = codes if _arrays.is_torch(codes) else rows
        return _arrays.from_native(vectors, like).reshape(*rows.shape[:-1], self._head_dim)
