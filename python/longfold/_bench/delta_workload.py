"""The delta rule's data, and the float64 answers that each contestant is checked against."""

import math
from collections.abc import Callable, Iterator, Mapping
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


@dataclass(frozen=True)
class Variant:
    """How a call differs from one plain sequence."""

    rows: int = 1
    samples: int = 1  # Packed into a row, with unequal lengths.
    has_gate: bool = False  # Whether the call computes the decay and the sigmoid of beta.


def make_arrays(shape: Shape, dtype: str, variant: Variant) -> Arrays:
    """The inputs and `grad_out`, for contestants to copy. One token comes with an initial state."""
    random = np.random.default_rng(0)
    tokens = (variant.rows, shape.tokens)

    def vectors(*axes: int, dtype: str) -> NDArray[Any]:
        """Each starts one place further in a random stream. Drawing them afresh would outlast the timings."""
        stream = _narrowed(random.standard_normal(math.prod(axes) + shape.head_dim - 1, np.float32), dtype)
        return sliding_window_view(stream, shape.head_dim).reshape(*axes, shape.head_dim)

    arrays = {
        name: vectors(*tokens, shape.kv_heads if name in ("q", "k") else shape.heads, dtype=dtype)
        for name in ("q", "k", "v", "grad_out")
    }
    gates = (*tokens, shape.heads)
    if variant.has_gate:
        arrays |= {name: _narrowed(random.standard_normal(gates, np.float32), dtype) for name in ("g", "beta")}
        arrays["A_log"] = np.log(_MEAN_DECAY * (1 + random.random(shape.heads, np.float32))).astype(np.float32)
        arrays["dt_bias"] = random.random(shape.heads, np.float32)
    else:
        arrays["g"] = -2 * _MEAN_DECAY * random.random(gates, np.float32)
        arrays["beta"] = random.random(gates, np.float32)
    if shape.tokens == 1:
        arrays["initial_state"] = vectors(variant.rows, shape.heads, shape.head_dim, dtype="f32")
    elif variant.samples > 1:
        cuts = 1 + random.choice(shape.tokens - 1, variant.samples - 1, replace=False)
        arrays["cu_seqlens"] = np.array([0, *np.sort(cuts), shape.tokens], np.int32)
    return arrays


def options_for(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a call with these inputs, by flash-linear-attention's names."""
    activations = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True} if "A_log" in inputs else {}
    return {"use_qk_l2norm_in_kernel": True, **activations}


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

    They come from the `reference` device: the first, middle and last tokens, each of another row and key head.
    Where nothing decays they are only the middle ones, since those then take the whole sequence.
    """

    def __init__(self, arrays: Arrays, dtype: str) -> None:
        self._bound = ERROR_BOUNDS[dtype]
        self._parts: dict[str, list[_Part]] = {}
        rows, tokens, key_heads, _ = arrays["q"].shape
        margin, places = (_MARGIN, (0, 1, 2)) if arrays["g"].any() else (tokens, (1,))
        lasts = rows - 1, max(tokens - _WINDOW, 0), key_heads - 1
        for row, first, key_head in {tuple(i * last // 2 for last in lasts) for i in places}:
            for name, part in _solve(arrays, row, first, key_head, margin):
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


def _solve(arrays: Arrays, row: int, first: int, key_head: int, margin: int) -> Iterator[tuple[str, _Part]]:
    group = arrays["v"].shape[2] // arrays["q"].shape[2]

    def where(name: str, begin: int, end: int) -> tuple[slice, ...]:
        width = 1 if name in ("q", "k") else group
        heads = slice(key_head * width, (key_head + 1) * width)
        if name in ("A_log", "dt_bias"):
            return (heads,)
        return (
            (slice(row, row + 1), heads) if name.endswith("state") else (slice(row, row + 1), slice(begin, end), heads)
        )

    lead = min(first, margin)
    begin, end = first - lead, first + _WINDOW + margin
    piece: Any = {name: _widened(x[where(name, begin, end)]) for name, x in arrays.items() if name != "cu_seqlens"}
    if "cu_seqlens" in arrays:
        piece["cu_seqlens"] = np.unique(arrays["cu_seqlens"].clip(begin, end)) - begin
    piece |= options_for(arrays) | {"device": "reference"}
    gradients = lf.gated_delta_rule_backward(**piece)
    del piece["grad_out"]
    out, state = lf.gated_delta_rule(**piece, output_final_state=True)
    for name, values in zip(("out", *INPUTS), (out, *gradients[:5]), strict=True):
        yield name, _Part(where(name, first, first + _WINDOW), values[:, lead : lead + _WINDOW])
    if "initial_state" in arrays:
        yield "state", _Part(where("state", 0, 0), np.asarray(state))
