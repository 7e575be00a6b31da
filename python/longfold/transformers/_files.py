"""A batch of one row as a saved sequence, whose extras hold the rest. docs/files.md lists them."""

import json
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import longfold as lf
from longfold import _core
from longfold._arrays import from_native, to_native
from longfold._cache import Path
from longfold._formats import Formats
from longfold.transformers._contents import Contents
from longfold.transformers._damage import Damage
from longfold.transformers._fingerprint import fingerprint
from longfold.transformers._identity import Look, model_digest
from longfold.transformers._recipe import Recipe
from longfold.transformers._rope import changes_at
from longfold.transformers._states import LinearStates

_RECORD = "transformers"
_STATES = ("convolution", "recurrent")


def save(contents: Contents, maker: str, path: Path) -> None:
    if len(contents.rows) != 1:
        raise ValueError(
            f"save: a file holds one sequence, but the cache has {len(contents.rows)}"
            + ("; pick one with cache.batch_select_indices()" if contents.rows else "")
        )
    record = {
        "model_digest": maker,
        "token_ids": contents.token_ids[0].tolist(),
        "padding": contents.padding[0],
        "position_offset": contents.position_offsets[0],
        "jumps": contents.jumps[0],
        "long_rope": contents.has_long_rope,
        "errors": contents.damage and contents.damage.errors_to_save(contents.recipe, contents.token_ids[0]),
    }
    extras: dict[str, object] = {_RECORD: np.frombuffer(json.dumps(record).encode(), np.int8)}
    for kind in _STATES:
        extras |= {f"{kind}.{layer}": to_native(kind, x.cpu()) for layer, x in getattr(contents.states, kind).items()}
    contents.rows[0]._native.save(os.fsencode(path), extras)


def saved_formats(path: Path) -> tuple[Formats, ...]:
    return tuple(Formats(*names) for names in _core.saved_formats(os.fsencode(path)))


def load(recipe: Recipe, pages: lf.Cache, decoder: Any, path: Path) -> Contents:
    sequence, tensors = pages._native.load(os.fsencode(path))
    extras = {name: from_native(tensor, torch.empty(0)) for name, tensor in tensors.items()}
    if _RECORD not in extras:
        raise lf.FileError(f"load: {os.fsdecode(path)} was not saved from a Transformers model", "foreign")
    maker = model_digest(decoder, Look.WHOLE)
    try:
        record = json.loads(extras[_RECORD].numpy().tobytes())
        if record["model_digest"] == maker if "model_digest" in record else record["model"] == fingerprint(decoder):
            return _filled(Contents(recipe, pages, [lf.Sequence(sequence)], maker=maker), record, extras, decoder)
    except (KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise lf.FileError(
            f"load: {os.fsdecode(path)} is damaged: its extras do not fit its pages", "damaged"
        ) from error
    raise lf.FileError(
        f"load: {os.fsdecode(path)} was saved from another model, or under other weights or adapters", "mismatched"
    )


def _filled(contents: Contents, record: dict[str, Any], extras: dict[str, torch.Tensor], decoder: Any) -> Contents:
    geometry, row = contents.recipe.geometry, contents.rows[0]
    length, padding = len(record["token_ids"]), int(record["padding"])
    token_ids = torch.tensor(record["token_ids"], dtype=torch.long).view(1, length)
    errors = record["errors"] and [None if error is None else float(error) for error in record["errors"]]
    if errors is not None and len(errors) != geometry.layers:
        raise ValueError(f"{len(errors)} errors for {geometry.layers} layers")
    lengths = {row.length(layer) for layer in range(geometry.layers) if layer not in geometry.linear_layers}
    if lengths != {length - padding} or padding < 0 or not length:
        raise ValueError(f"{length} token ids for layers of {lengths} tokens")
    if "model_digest" in record:
        offset, measured_ids = int(record["position_offset"]), token_ids[0]
    else:  # The first release wrote a position only for a multimodal model, and kept the errors of cropped tokens.
        offset, measured_ids = (int(record["next_rotary_position"]) or length - padding) - length, None
    states = LinearStates()
    for layer in geometry.linear_layers:
        device = next(decoder.layers[layer].parameters()).device
        for kind, shape, dtype in zip(_STATES, geometry.state_shapes(), (decoder.dtype, torch.float32), strict=True):
            getattr(states, kind)[layer] = extras[f"{kind}.{layer}"].view(1, *shape).to(device, dtype)
    return replace(
        contents,
        padding=[padding],
        position_offsets=[offset],
        jumps=[tuple((int(column), int(before)) for column, before in record.get("jumps", ()))],
        token_ids=token_ids,
        states=states,
        has_long_rope=bool(record.get("long_rope", length + offset > changes_at(decoder))),
        damage=Damage.saved(errors, measured_ids),
    )
