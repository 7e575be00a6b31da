"""What the kernels give only when they are called on one piece of a sequence after the other.

That is the state before each chunk, and gates that differ from channel to channel. Arrays are all NumPy's or all
PyTorch's, and autograd follows the calls.
"""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from longfold import _options
from longfold._arrays import Array, is_torch
from longfold._delta_rule.kernels import Inputs, Options

Forward = Callable[[Inputs, Options, bool], tuple[Array, Any]]


def states_before_chunks(forward: Forward, inputs: Inputs, options: Options, chunk_size: int, capacity: int) -> Array:
    """[batch, chunks, heads, ...] in the type of k, for checked inputs. Zeros make it up to `capacity` chunks."""
    xp = _library("return_intermediate_states", *inputs[:5])
    found = []
    for initial, chunks in _sequences(forward, inputs, options, inputs[:5], chunk_size):
        state = initial
        for tokens in chunks:
            found.append(_cast(state, inputs.k.dtype))
            state = forward(_piece(inputs, tokens, state), options, True)[1]
    blank = _cast(xp.zeros_like(state), inputs.k.dtype)
    count = max(len(found), capacity)
    return xp.stack(found + [blank] * (max(count, 1) - len(found)), 1)[:, :count]


def with_channel_gates(
    forward: Forward, inputs: Inputs, options: Options, gk: Array | None, gv: Array | None
) -> tuple[Array, Array]:
    """The output and the final state. Each token is a decoding step, before which its rows and columns decay."""
    q, k, v, g, beta = inputs[:5]
    xp = _library("gk, gv or a beta for each value", q, k, v, g, beta, *(x for x in (gk, gv) if x is not None))
    has_column_beta = beta.ndim == 4
    for name, x, like in [("gk", gk, k), ("gv", gv, v), ("beta", beta if has_column_beta else None, v)]:
        if x is not None and tuple(x.shape) != (needed := (*v.shape[:3], like.shape[-1])):
            raise ValueError(f"gated_delta_rule: {name} has the shape {list(x.shape)}, but needs {list(needed)}")
    unchecked = inputs._replace(beta=g) if has_column_beta else inputs
    zeros = xp.zeros_like(forward(unchecked, options, False)[0])  # This call checks all the rest.

    # A NaN after the last sequence would reach its own gradient through exp and tanh.
    end = None if inputs.cu_seqlens is None else _options.integers("cu_seqlens", inputs.cu_seqlens)[-1]
    gk, gv = (x if x is None else xp.exp(_cast(x[:, :end], xp.float32)) for x in (gk, gv))
    if has_column_beta:
        v, beta = _cast(v, xp.float32), _cast(beta[:, :end], xp.float32)
        if options.use_beta_sigmoid:
            beta = (1 + xp.tanh(beta / 2)) * (1 if options.allow_neg_eigval else 0.5)
        options = options._replace(use_beta_sigmoid=False, allow_neg_eigval=False)
    axes = np.s_[:, 0, :, :, None], np.s_[:, 0, :, None, :]
    along_keys, along_values = reversed(axes) if options.state_v_first else axes

    outs, states = [], []
    for initial, tokens in _sequences(forward, unchecked, options, (q, k, v, g, beta, gk, gv), 1):
        state = initial
        for *token, key_decay, value_decay in tokens:
            state = state if key_decay is None else state * key_decay[along_keys]
            state = state if value_decay is None else state * value_decay[along_values]
            piece = _piece(inputs, token, state)
            out, state = (
                _step_by_column(forward, piece, options, along_values)
                if has_column_beta
                else forward(piece, options, True)
            )
            outs.append(_cast(out, zeros.dtype))
        states.append(state)
    return xp.concatenate([*outs, zeros[:, len(outs) :]], 1), xp.concatenate(states)


def _step_by_column(forward: Forward, token: Inputs, options: Options, along_values: Any) -> tuple[Array, Array]:
    """Each column of the results is linear in its beta, so it lies between those of a beta of 0 and of 1."""
    zero = _library("", token.g).zeros_like(token.g)
    (out, state), (full_out, full_state) = (forward(token._replace(beta=x), options, True) for x in (zero, zero + 1))
    return out + token.beta * (full_out - out), state + token.beta[along_values] * (full_state - state)


def _sequences(
    forward: Forward, inputs: Inputs, options: Options, arrays: Sequence[Array | None], length: int
) -> Iterator[tuple[Array, list[tuple[Array, ...]]]]:
    """Each packed sequence, or else the whole batch: its first state, and `arrays` in pieces of `length` tokens."""
    is_packed = inputs.cu_seqlens is not None
    starts = _options.integers("cu_seqlens", inputs.cu_seqlens) if is_packed else [0, inputs.q.shape[1]]
    no_tokens = _piece(inputs, [x[:, :0] for x in inputs[:5]], inputs.initial_state)
    states = forward(no_tokens._replace(cu_seqlens=[0] * len(starts) if is_packed else None), options, True)[1]

    firsts = [range(first, end, length) for first, end in itertools.pairwise(starts)]
    cuts = [*itertools.chain(*firsts), starts[-1]][1:]
    pieces = zip(*(itertools.repeat(None) if x is None else _cut(x, cuts) for x in arrays), strict=False)
    for index, own in enumerate(firsts):
        yield states[index : index + 1] if is_packed else states, list(itertools.islice(pieces, len(own)))


def _piece(inputs: Inputs, tokens: Sequence[Array], state: Array | None) -> Inputs:
    q, k, v, g, beta = tokens
    return inputs._replace(q=q, k=k, v=v, g=g, beta=beta, initial_state=state, cu_seqlens=None)


def _library(feature: str, *arrays: Array) -> Any:
    if all(map(is_torch, arrays)):
        return sys.modules["torch"]
    if all(isinstance(x, np.ndarray) for x in arrays):
        return np
    raise TypeError(f"with {feature}, the arrays must be all NumPy's or all PyTorch's")


def _cut(array: Array, cuts: list[int]) -> Sequence[Array]:
    """Not by slices, each of whose gradients would be as large as the whole."""
    sizes = np.diff([0, *cuts, array.shape[1]]).tolist()
    pieces: Sequence[Array] = array.split(sizes, 1) if is_torch(array) else np.split(array, cuts, 1)
    return pieces


def _cast(array: Array, dtype: Any) -> Array:
    return array.to(dtype) if is_torch(array) else array.astype(dtype)
