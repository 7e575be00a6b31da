"""What each layer of a model keeps in a cache. `_observation.py` reads it from the model's behaviour."""

import functools
import math
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

HEAD_STEP = 8  # Pages take heads of a multiple of this size. Other heads are filled up with zeros.
MAX_HEAD = 576

StateKey: TypeAlias = tuple[int, int]  # A layer, and which of its states of one kind.


@dataclass(frozen=True)
class Heads:
    """The keys and values of one layer, as its pages hold them."""

    count: int
    key_dim: int
    value_dim: int
    window: int | None = None
    chunk: int | None = None  # A query sees only the keys in its own chunk of this many tokens.
    is_latent: bool = False  # The one head is a latent, from which the model would expand its keys and values.


@dataclass(frozen=True)
class State:
    """Of one row, in a layer with a convolution or a recurrence."""

    kind: str  # "convolution" or "recurrent"
    key: StateKey
    shape: tuple[int, ...]
    dtype: torch.dtype = field(compare=False, repr=False)
    device: torch.device = field(compare=False, repr=False)


@dataclass(frozen=True)
class Geometry:
    heads: tuple[Heads | None, ...]  # One for each layer; None where it stores no keys.
    shared: tuple[tuple[int, int], ...] = ()  # Each layer that reads another's keys and values, with that one.
    states: tuple[State, ...] = ()
    # Whether the layers ask for the cache's length although they are given positions.
    reads_length: bool = field(default=False, compare=False, repr=False)
    # Whether a layer may write into the recurrent state that it is given.
    writes_states: bool = field(default=False, compare=False, repr=False)
    # Whether its layers go on from a state only with a single token. Transformers' Mamba forgets it in a longer pass.
    resumes_by_token: bool = field(default=False, compare=False, repr=False)

    @property
    def layers(self) -> int:
        return len(self.heads)

    @functools.cached_property
    def paged_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer, heads in enumerate(self.heads) if heads)

    @functools.cached_property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(heads.window if heads else None for heads in self.heads)

    @functools.cached_property
    def sources(self) -> frozenset[int]:
        """The layers whose keys and values others read."""
        return frozenset(source for _, source in self.shared)

    @property
    def attention_calls(self) -> int:
        return sum(heads is not None for heads in self.heads) + len(self.shared)

    @property
    def has_chunks(self) -> bool:
        return any(heads and heads.chunk for heads in self.heads)

    @property
    def forgets(self) -> bool:
        """Whether some layer cannot go back to every earlier token."""
        return bool(self.states) or any(self.windows) or self.has_chunks

    def state_bytes(self) -> int:
        """The most that the states of one row take."""
        return sum(max(state.dtype.itemsize, 4) * math.prod(state.shape) for state in self.states)


def stored_size(head_size: int) -> int:
    return head_size + -head_size % HEAD_STEP
