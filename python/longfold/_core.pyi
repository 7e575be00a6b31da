from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

FORMATS: tuple[str, ...]

_Scores: TypeAlias = tuple[float | None, float | None, list[float], bool]
# scale, output_final_state, use_qk_l2norm, cu_seqlens, device
_DeltaOptions: TypeAlias = tuple[float | None, bool, bool, list[int] | None, Device | None]

class DeviceError(RuntimeError): ...

class DeviceInfo:
    id: str
    backend: str
    name: str
    is_software: bool

def use_cuda_stream(ordinal: int, stream: int, /) -> None: ...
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

class ReadProbe:
    def __init__(self, device: Device, size: int, /) -> None: ...
    @property
    def bytes(self) -> int: ...
    def read(self) -> None: ...
    def check(self) -> None: ...

class Codec:
    def __init__(self, name: str, head_dim: int, seed: int, /) -> None: ...
    @property
    def bytes_per_vector(self) -> int: ...
    def encode(self, x: object, /) -> tuple[bytearray, list[int]]: ...
    def decode(self, codes: NDArray[Any], /) -> Tensor: ...

class Rope:
    def __init__(
        self,
        theta: float,
        rotary_dim: int | None,
        interleaved: bool,
        frequencies: list[float],
        attention_factor: float,
        /,
    ) -> None: ...

class Sequence:
    def append(self, layer: int, k: object, v: object, token_ids: list[int], /) -> None: ...
    def attend(
        self, layer: int, q: object, causal: bool, query_position: int | None, scores: _Scores, /
    ) -> tuple[Tensor, Tensor]: ...
    def step(
        self, layer: int, q: object, k: object, v: object, scores: _Scores, token_ids: list[int], /
    ) -> tuple[Tensor, Tensor]: ...
    def read(self, layer: int, /) -> tuple[Tensor, Tensor]: ...
    def length(self, layer: int, /) -> int: ...
    def fork(self) -> Sequence: ...
    def truncate(self, length: int, /) -> None: ...

class Cache:
    def __init__(
        self,
        layers: list[tuple[str, str, int | None, Device, Rope | None]],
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
    def append(
        self, layer: int, members: list[Sequence], counts: list[int], k: object, v: object, token_ids: list[int], /
    ) -> None: ...
    def attend(
        self, layer: int, members: list[Sequence], counts: list[int], q: object, causal: bool, scores: _Scores, /
    ) -> tuple[Tensor, Tensor]: ...
    def step(
        self,
        layer: int,
        members: list[Sequence],
        counts: list[int],
        q: object,
        k: object,
        v: object,
        scores: _Scores,
        token_ids: list[int],
        /,
    ) -> tuple[Tensor, Tensor]: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def reserved_bytes(self) -> int: ...
    def device(self, layer: int, /) -> Device: ...
    def check(self) -> None: ...

def attention(
    q: object,
    k: object,
    v: object,
    layout: str,
    causal: bool,
    window: int | None,
    kv_lengths: list[int] | None,
    arrays: dict[str, object],
    scores: _Scores,
    device: Device | None,
    /,
) -> tuple[Tensor, Tensor]: ...
def merge(parts: list[tuple[object, object]], device: Device | None, /) -> tuple[Tensor, Tensor]: ...
def basis_attention(
    arrays: dict[str, object],
    index: object,
    scores: _Scores,
    rope: Rope | None,
    query_position: int | None,
    causal: bool,
    window: int | None,
    device: Device | None,
    /,
) -> tuple[Tensor, Tensor]: ...
def gated_delta_rule(arrays: dict[str, object], options: _DeltaOptions, /) -> tuple[Tensor, Tensor | None]: ...
def gated_delta_rule_backward(
    arrays: dict[str, object], options: _DeltaOptions, /
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]: ...
