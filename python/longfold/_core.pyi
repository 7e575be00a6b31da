from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

FORMATS: tuple[str, ...]

class DeviceError(RuntimeError): ...

class DeviceInfo:
    id: str
    backend: str
    name: str
    is_software: bool

def devices() -> list[DeviceInfo]: ...

class Tensor:
    def numpy(self) -> NDArray[Any]: ...
    def dlpack(self) -> Any: ...

class Device:
    def __init__(self, name: str, /) -> None: ...
    @property
    def info(self) -> DeviceInfo: ...
    def time(self, work: Callable[[], None], /) -> float: ...
    def upload(self, array: object, /) -> Tensor: ...

class Codec:
    def __init__(self, name: str, head_dim: int, seed: int, /) -> None: ...
    @property
    def bytes_per_vector(self) -> int: ...
    def encode(self, x: object, /) -> bytearray: ...
    def decode(self, codes: NDArray[Any], /) -> Tensor: ...

class Sequence:
    def append(self, layer: int, k: object, v: object, /) -> None: ...
    def attend(
        self,
        layer: int,
        q: object,
        causal: bool,
        query_position: int | None,
        scale: float | None,
        softcap: float | None,
        sink_logits: list[float],
        return_lse: bool,
        /,
    ) -> tuple[Tensor, Tensor]: ...
    def step(
        self,
        layer: int,
        q: object,
        k: object,
        v: object,
        scale: float | None,
        softcap: float | None,
        sink_logits: list[float],
        return_lse: bool,
        /,
    ) -> tuple[Tensor, Tensor]: ...
    def read(self, layer: int, /) -> tuple[Tensor, Tensor]: ...
    def length(self, layer: int, /) -> int: ...
    def fork(self) -> Sequence: ...
    def truncate(self, length: int, /) -> None: ...

class Cache:
    def __init__(
        self,
        layers: list[tuple[str, str, int | None, Device]],
        kv_heads: int,
        head_dim: int,
        value_dim: int | None,
        dtype: str,
        hot_tokens: int,
        exact_prefix: int,
        seed: int,
        /,
    ) -> None: ...
    def sequence(self) -> Sequence: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def reserved_bytes(self) -> int: ...
    def device(self, layer: int, /) -> Device: ...
    def check(self) -> None: ...
