"""A batch of one row as a saved sequence, whose extras hold the rest. docs/files.md lists them."""

import json
import os
from typing import Any

import numpy as np
import torch

import longfold as lf
from longfold import _core
from longfold._arrays import from_native, to_native
from longfold._cache import Path
from longfold._formats import Formats
from longfold.transformers._batch import Batch
from longfold.transformers._fingerprint import fingerprint
from longfold.transformers._recipe import Recipe

_RECORD = "transformers"
_STATES = ("convolution", "recurrent")


def save(batch: Batch, decoder: torch.nn.Module, path: Path) -> None:
    if len(batch.rows) != 1:
        raise ValueError(
            f"save: a file holds one sequence, but the cache has {len(batch.rows)}"
            + ("; pick one with cache.batch_select_indices()" if batch.rows else "")
        )
    record = {
        "model": fingerprint(decoder),
        "token_ids": batch.token_ids[0].tolist(),
        "padding": batch.padding[0],
        "next_rotary_position": batch.next_rotary_position,
        "errors": batch.errors,
    }
    extras: dict[str, object] = {_RECORD: np.frombuffer(json.dumps(record).encode(), np.int8)}
    for kind in _STATES:
        extras |= {f"{kind}.{layer}": to_native(kind, x.cpu()) for layer, x in getattr(batch.states, kind).items()}
    batch.rows[0]._native.save(os.fsencode(path), extras)


def saved_formats(path: Path) -> tuple[Formats, ...]:
    return tuple(Formats(*names) for names in _core.saved_formats(os.fsencode(path)))


def load(recipe: Recipe, pages: lf.Cache, decoder: Any, path: Path) -> Batch:
    sequence, tensors = pages._native.load(os.fsencode(path))
    extras = {name: from_native(tensor, torch.empty(0)) for name, tensor in tensors.items()}
    if _RECORD not in extras:
        raise lf.FileError(f"load: {os.fsdecode(path)} was not saved from a Transformers model", "foreign")
    batch = Batch(recipe, pages)
    batch.rows = [lf.Sequence(sequence)]
    try:
        record = json.loads(extras[_RECORD].numpy().tobytes())
        is_this_model = record["model"] == fingerprint(decoder)
        if is_this_model:
            _fill(batch, record, extras, decoder)
    except (KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise lf.FileError(
            f"load: {os.fsdecode(path)} is damaged: its extras do not fit its pages", "damaged"
        ) from error
    if not is_this_model:
        raise lf.FileError(f"load: {os.fsdecode(path)} was saved from another model", "mismatched")
    return batch


def _fill(batch: Batch, record: dict[str, Any], extras: dict[str, torch.Tensor], decoder: Any) -> None:
    geometry = batch.recipe.geometry
    batch.token_ids = torch.tensor(record["token_ids"], dtype=torch.long).view(1, len(record["token_ids"]))
    batch.padding, batch.next_rotary_position = [int(record["padding"])], int(record["next_rotary_position"])
    batch.errors = record["errors"] and tuple(None if error is None else float(error) for error in record["errors"])
    if batch.errors is not None and len(batch.errors) != geometry.layers:
        raise ValueError(f"{len(batch.errors)} errors for {geometry.layers} layers")
    lengths = {batch.rows[0].length(layer) for layer in range(geometry.layers) if layer not in geometry.linear_layers}
    if lengths != {batch.length - batch.padding[0]} or batch.padding[0] < 0 or not batch.length:
        raise ValueError(f"{batch.length} token ids for layers of {lengths} tokens")
    for layer in geometry.linear_layers:
        device = next(decoder.layers[layer].parameters()).device
        for kind, shape, dtype in zip(_STATES, geometry.state_shapes(), (decoder.dtype, torch.float32), strict=True):
            getattr(batch.states, kind)[layer] = extras[f"{kind}.{layer}"].view(1, *shape).to(device, dtype)
