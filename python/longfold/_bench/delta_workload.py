"""The delta rule's data, and the float64 answers that each contestant is checked against."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

import longfold as lf
from longfold._bench.workload import Floats, Shape, WrongResultError

Arrays = dict[str, NDArray[Any]]  # NumPy has no bfloat16, so that is held as its bits, in uint16.

ERROR_BOUNDS = {"f32": 1e-4, "f16": 2e-3, "bf16": 1e-2}
INPUTS = ("q", "k", "v", "g", "beta")

_MEAN_DECAY = 0.05
_MARGIN = 512  # Over this many tokens the state decays by exp(-25), so a window and its margins can be run alone.
_WINDOW = 256


def make_arrays(shape: Shape, dtype: str) -> Arrays:
    """The inputs of a batch of one, and `grad_out`, for contestants to copy. One token comes with an initial state."""
    random = np.random.default_rng(0)

    def vectors(heads: int) -> NDArray[Any]:
        """Each starts one place further in a random stream. Drawing them afresh would outlast the timings."""
        stream = _narrowed(random.standard_normal(shape.tokens * heads + shape.head_dim - 1, np.float32), dtype)
        return sliding_window_view(stream, shape.head_dim).reshape(1, shape.tokens, heads, shape.head_dim)

    arrays = {
        name: vectors(shape.kv_heads if name in ("q", "k") else shape.heads) for name in ("q", "k", "v", "grad_out")
    }
    arrays["g"] = -2 * _MEAN_DECAY * random.random((1, shape.tokens, shape.heads), np.float32)
    arrays["beta"] = random.random((1, shape.tokens, shape.heads), np.float32)
    if shape.tokens == 1:
        arrays["initial_state"] = random.standard_normal((1, shape.heads, shape.head_dim, shape.head_dim), np.float32)
    return arrays


def _narrowed(x: NDArray[np.float32], dtype: str) -> NDArray[Any]:
    if dtype == "bf16":
        return (x.view(np.uint32) >> 16).astype(np.uint16)
    return x.astype(np.float16 if dtype == "f16" else np.float32)


def _widened(x: NDArray[Any]) -> Floats:
    return (x.astype(np.uint32) << 16).view(np.float32) if x.dtype == np.uint16 else x.astype(np.float32)


@dataclass(frozen=True)
class _Part:
    where: tuple[slice, ...]
    values: Floats


class Answers:
    """Parts of "out", of each input's gradient under the input's name, and for a decoding step of "state".

    They come from the `reference` device: the first, middle and last tokens, each of another key head.
    Where nothing decays they are only the middle ones, since those then take the whole sequence.
    """

    def __init__(self, arrays: Arrays, dtype: str) -> None:
        self._bound = ERROR_BOUNDS[dtype]
        self._parts: dict[str, list[_Part]] = {}
        _, tokens, key_heads, _ = arrays["q"].shape
        margin, places = (_MARGIN, (0, 1, 2)) if arrays["g"].any() else (tokens, (1,))
        for first, key_head in {(i * max(tokens - _WINDOW, 0) // 2, i * (key_heads - 1) // 2) for i in places}:
            for name, part in _solve(arrays, first, key_head, margin):
                self._parts.setdefault(name, []).append(part)

    def checked_error(
        self, contestant: str, results: dict[str, Any], read: Callable[[Any], NDArray[Any]], leeway: float
    ) -> float:
        """The largest relative error of `results`, which are read one at a time. Raises if it is beyond the bound."""
        errors, bound = [], leeway * self._bound
        for name, result in results.items():
            found = read(result)
            for part in self._parts[name]:
                difference = _widened(found[part.where]) - part.values
                errors.append(float(np.linalg.norm(difference) / np.linalg.norm(part.values)))
                if not errors[-1] <= bound:
                    what = f"gradient of {name}" if name in INPUTS else name
                    raise WrongResultError(
                        f"{contestant}'s {what} is off by {errors[-1]:.2g} from float64, beyond the bound of {bound:g}"
                    )
        return max(errors)


def _solve(arrays: Arrays, first: int, key_head: int, margin: int) -> Iterator[tuple[str, _Part]]:
    group = arrays["v"].shape[2] // arrays["q"].shape[2]

    def where(name: str, begin: int, end: int) -> tuple[slice, ...]:
        width = 1 if name in ("q", "k") else group
        heads = slice(key_head * width, (key_head + 1) * width)
        return (slice(None), heads) if name.endswith("state") else (slice(None), slice(begin, end), heads)

    lead = min(first, margin)
    piece: Any = {name: _widened(x[where(name, first - lead, first + _WINDOW + margin)]) for name, x in arrays.items()}
    piece |= {"use_qk_l2norm_in_kernel": True, "device": "reference"}
    gradients = lf.gated_delta_rule_backward(**piece)
    del piece["grad_out"]
    out, state = lf.gated_delta_rule(**piece, output_final_state=True)
    for name, values in zip(("out", *INPUTS), (out, *gradients[:5]), strict=True):
        yield name, _Part(where(name, first, first + _WINDOW), values[:, lead : lead + _WINDOW])
    if "initial_state" in arrays:
        yield "state", _Part(where("state", 0, 0), np.asarray(state))
