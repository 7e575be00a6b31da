"""Replays the decoder's steps of one token from a CUDA graph, since Python takes longer to launch them than they run.

A graph lasts no longer than the call of `generate` that made it, within which the weights stay where they are.
"""

import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle
from transformers.utils.generic import ModelOutput

from longfold.transformers import _capturable
from longfold.transformers._batch import Batch
from longfold.transformers._geometry import StateKey
from longfold.transformers._recorder import Recorder

# A capture takes about as long as two ordinary steps, so it waits until a generation has gone on for as long. The first
# of them also lets libraries such as cuBLAS start up and tune themselves, which they cannot do under a capture.
_STEPS_BEFORE_CAPTURE = 2
# Reserved tokens are held both exact and compressed. The rows share this many, but each gets at least the second.
_RESERVED_TOKENS, _LEAST_RESERVED_STEPS = 512, 64
_MOST_FAILURES = 3  # Of one model's captures. A lack of memory passes, and is not counted.

_ONE_CAPTURE = threading.Lock()  # PyTorch allows no more in a process.


@dataclass
class _History:
    """What a model's calls of `generate` leave to its next."""

    idle_recorders: list[Recorder] = field(default_factory=list)
    failures: int = 0


_histories: weakref.WeakKeyDictionary[torch.nn.Module, _History] = weakref.WeakKeyDictionary()


class StepGraphs:
    """Serves the forward passes of one call of `generate`.

    With `cuda_graphs=None`, a step runs as usual unless a replay is sure to do the same. With True, what cannot be
    captured raises, and what a replay leaves out is the caller's choice.
    """

    def __init__(self, batch: Batch, decoder: Any) -> None:
        self._batch, self._decoder = batch, decoder
        self._insists = batch.recipe.cuda_graphs is True
        self._is_off = False
        self._graph: _Graph | None = None
        self._recorder: Recorder | None = None
        self._signature: list[Any] = []  # Of the last plain step,
        self._repeats = 0  # and how many steps before it had the same.
        with _ONE_CAPTURE:  # Another thread's capture ends before this one's work begins.
            self._history = _histories.setdefault(decoder, _History())
        self._stop_at(_capturable.autocast_obstacle(decoder.device, batch.recipe))

    @classmethod
    def if_wanted(cls, batch: Batch, decoder: Any) -> "StepGraphs | None":
        wanted = batch.recipe.cuda_graphs
        return cls(batch, decoder) if wanted or (wanted is None and _capturable.has_graphs(decoder.device)) else None

    def forward(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Inside `Batch.extend`. Without `position_ids`, the decoder would work them out on the host."""
        if not self._is_off and self._batch.is_plain_step and arguments.get("position_ids") is not None:
            self._note(arguments)
            if self._graph is None and self._repeats >= (1 if self._insists else _STEPS_BEFORE_CAPTURE):
                self._capture(decoder, arguments)
            if self._graph is not None and self._find_room(self._graph):
                return self._graph.replay(arguments)
        return decoder(**arguments)

    def close(self) -> None:
        """If this is interrupted, it can be called again."""
        if self._recorder is not None:
            self._graph = None
            _release(self._batch)
            recorder, self._recorder = self._recorder, None
            self._history.idle_recorders.append(recorder)

    def _note(self, arguments: dict[str, Any]) -> None:
        """Drops the graph if this step is not like the last. Steps whose inputs grow are thus never captured."""
        leaves, structure = pytree.tree_flatten(arguments)
        signature = [(x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else x for x in leaves]
        signature += [structure, *self._batch.rows, torch.is_autocast_enabled(self._decoder.device.type)]
        if not self._insists:
            signature.append(RemovableHandle.next_id)  # It counts the hooks that have been added to anything.
        if signature == self._signature:
            self._repeats += 1
        else:
            self._drop_graph()
            self._signature, self._repeats = signature, 0

    def _capture(self, decoder: Callable[..., Any], arguments: dict[str, Any]) -> None:
        device = self._decoder.device
        if not self._insists and _capturable.is_another_thread_running_a_model():
            return
        self._stop_at(self._obstacle(arguments))
        if not self._insists and not self._is_off:
            self._is_off = self._history.failures >= _MOST_FAILURES or _capturable.has_python_to_run(self._decoder)
        if self._is_off:
            return
        try:
            with _ONE_CAPTURE:
                if not self._insists and _capturable.is_another_thread_running_a_model():
                    return
                idle = self._history.idle_recorders
                while self._recorder is None or self._recorder.device != device:  # The model may have moved.
                    self._recorder = idle.pop() if idle else Recorder(device)
                self._graph = _Graph(self._batch, self._recorder, decoder, arguments)
        except Exception as error:
            self._history.failures += not isinstance(error, MemoryError | torch.OutOfMemoryError)
            self._give_up(error)

    def _obstacle(self, arguments: dict[str, Any]) -> str | None:
        decoder, recipe = self._decoder, self._batch.recipe
        if any(isinstance(x, torch.Tensor) and x.device != decoder.device for x in pytree.tree_leaves(arguments)):
            return f"inputs that are not on {decoder.device}"
        return (
            _capturable.lasting_obstacle(decoder, recipe)
            or _capturable.autocast_obstacle(decoder.device, recipe)
            or _capturable.experts_obstacle(decoder)
        )

    def _find_room(self, graph: "_Graph") -> bool:
        try:
            graph.reserve()
        except (MemoryError, torch.OutOfMemoryError) as error:  # An ordinary step needs less.
            self._give_up(error)
        return not self._is_off

    def _stop_at(self, obstacle: str | None) -> None:
        if obstacle and self._insists:
            raise ValueError(f"cuda_graphs=True does not serve {obstacle}")
        self._is_off |= obstacle is not None

    def _give_up(self, error: Exception) -> None:
        self._is_off, self._graph = True, None
        _release(self._batch)
        if self._insists:
            raise error
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"generate goes on more slowly, without a CUDA graph ({cause}); cuda_graphs=False spares it the attempt",
            RuntimeWarning,
            stacklevel=1,
        )

    def _drop_graph(self) -> None:
        if self._graph is not None:
            self._graph = None
            _release(self._batch)


class _Graph:
    """The decoder's step for one set of rows. It reads and writes tensors of its own, the linear layers' states too."""

    def __init__(
        self, batch: Batch, recorder: Recorder, decoder: Callable[..., Any], arguments: dict[str, Any]
    ) -> None:
        self._batch = batch
        self._length, self._steps_left = batch.length, 0  # Of the room that the rows have.
        self.reserve()
        own_arguments = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        given_states = _states(batch)
        own_states = [x.clone() for x in given_states]
        self._inputs = _tensors(own_arguments) + own_states
        try:
            _set_states(batch, own_states)
            self._replay, self._outputs = recorder.record(lambda: decoder(**own_arguments))
            self._next_states, self._layer_inputs = _states(batch), batch.layer_inputs.copy()
        finally:
            _set_states(batch, given_states)

    def reserve(self) -> None:
        """Makes sure of room for the next step. Whatever else has changed the rows' lengths has given theirs up."""
        if self._steps_left == 0 or self._length != self._batch.length:
            steps = max(_RESERVED_TOKENS // max(len(self._batch.rows), 2), _LEAST_RESERVED_STEPS)
            for row in self._batch.rows:
                row.reserve(steps)
            self._length, self._steps_left = self._batch.length, steps

    def replay(self, arguments: dict[str, Any]) -> Any:
        """States are copied in and out, since forks of the cache share them, and a failed step goes back to them."""
        for own, given in zip(self._inputs, _tensors(arguments) + _states(self._batch), strict=True):
            own.copy_(given)
        self._length, self._steps_left = self._length + 1, self._steps_left - 1
        self._replay()
        self._batch.layer_inputs.update(self._layer_inputs)
        _set_states(self._batch, [x.clone() for x in self._next_states])
        return _copied(self._outputs)


def _release(batch: Batch) -> None:
    for row in batch.rows:
        row.reserve(0)


def _tensors(arguments: dict[str, Any]) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]


def _state_places(batch: Batch) -> list[tuple[dict[StateKey, torch.Tensor], StateKey]]:
    return [(kind, layer) for kind in (batch.states.convolution, batch.states.recurrent) for layer in sorted(kind)]


def _states(batch: Batch) -> list[torch.Tensor]:
    return [kind[layer] for kind, layer in _state_places(batch)]


def _set_states(batch: Batch, states: list[torch.Tensor]) -> None:
    for (kind, layer), state in zip(_state_places(batch), states, strict=True):
        kind[layer] = state


def _copied(outputs: Any) -> Any:
    """The next replay overwrites the graph's own, and `generate` may keep hidden states."""
    if isinstance(outputs, torch.Tensor):
        return outputs.clone()
    if isinstance(outputs, ModelOutput):
        return type(outputs)(**{name: _copied(x) for name, x in outputs.items()})
    return tuple(map(_copied, outputs)) if isinstance(outputs, tuple) else outputs
