"""A batch of one row as a saved sequence, whose extras hold the rest. docs/files.md lists them."""

import json
import os
import pathlib
import tempfile
from dataclasses import replace
from typing import Any, TypeAlias, cast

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
from longfold.transformers._geometry import State
from longfold.transformers._identity import Look, model_digest
from longfold.transformers._mixed import MixedCache, MixedSequence, PartKey
from longfold.transformers._recipe import Recipe
from longfold.transformers._rope import changes_at
from longfold.transformers._states import States

_RECORD = "transformers"
# More than the header of any file of the plug-in takes: so much, and so much for each layer.
_HEADER_BYTES, _HEADER_BYTES_A_LAYER = 1 << 20, 16 << 10

PackedRow: TypeAlias = dict[PartKey, bytes]  # Each of a row's sequences as a file.


def save(contents: Contents, path: Path) -> None:
    if len(contents.rows) != 1:
        raise ValueError(
            f"save: a file holds one sequence, but the cache has {len(contents.rows)}"
            + ("; pick one with cache.batch_select_indices()" if contents.rows else "")
        )
    (first, sequence), *others = sorted(_parts(contents.rows[0]).items())
    record = {
        "model_digest": contents.maker,
        "token_ids": contents.token_ids[0].tolist(),
        "padded_columns": [] if contents.mask is None else (~contents.mask[0]).nonzero()[:, 0].tolist(),
        "position_offset": contents.position_offsets[0],
        "jumps": contents.jumps[0],
        "long_rope": contents.has_long_rope,
        "errors": contents.damage and contents.damage.errors_to_save(contents.recipe, contents.token_ids[0]),
        "parts": [first, *(key for key, _ in others)],
    }
    extras: dict[str, object] = {_RECORD: np.frombuffer(json.dumps(record).encode(), np.int8)}
    extras |= {f"part.{kind}.{chunk}": np.frombuffer(_as_bytes(each), np.int8) for (kind, chunk), each in others}
    for state in contents.recipe.geometry.states:
        x = getattr(contents.states, state.kind).get(state.key, torch.zeros(1, *state.shape, dtype=state.dtype)).cpu()
        x = x.detach() if x.is_floating_point() else x.contiguous().view(torch.int8)
        extras[_name_of(state)] = to_native(state.kind, x, "int8")
    sequence._native.save(os.fsencode(path), extras)


def packed(contents: Contents) -> tuple[Contents, list[PackedRow]]:
    """For `pickle`: all but the pages, and each row's pages. Checkpoints are left out."""
    rows = [{key: _as_bytes(part) for key, part in _parts(row).items()} for row in contents.rows]
    errors = contents.damage.errors(contents.recipe) if contents.damage and contents.damage.has_compressed else None
    damage = contents.damage and replace(Damage.saved(errors, None), judged=int(errors is not None))
    # Copies, since a view would take its whole storage along, with what a crop has cut away.
    mask, states = None if contents.mask is None else contents.mask.clone(), contents.states.select(range(len(rows)))
    contents = replace(contents, token_ids=contents.token_ids.clone(), mask=mask, states=states)
    return replace(contents, pages=cast(Any, None), rows=[], damage=damage, checkpoints=()), rows


def unpacked(contents: Contents, rows: list[PackedRow]) -> Contents:
    pages = contents.recipe.make_pages()
    parts = [{key: _from_bytes(_caches(pages)[key[0]], data) for key, data in row.items()} for row in rows]
    return replace(contents, pages=pages, rows=[_row(pages, each) for each in parts])


def saved_formats(path: Path) -> tuple[Formats, ...]:
    return tuple(Formats(*names) for names in _core.saved_formats(os.fsencode(path)))


def load(recipe: Recipe, pages: lf.Cache, decoder: Any, path: Path) -> Contents:
    foreign = f"load: {os.fsdecode(path)} was not saved from a Transformers model"
    layers = recipe.geometry.layers
    is_too_long = _header_bytes(path) > _HEADER_BYTES + layers * _HEADER_BYTES_A_LAYER
    if is_too_long and len(saved_formats(path)) == layers:  # The loader names any other fault itself.
        raise lf.FileError(foreign, "foreign")  # Arrays for its half a million extras could take most of a gigabyte.
    sequence, tensors = _caches(pages)[0]._native.load(os.fsencode(path))
    extras = {name: from_native(tensor, torch.empty(0)) for name, tensor in tensors.items()}
    if _RECORD not in extras:
        raise lf.FileError(foreign, "foreign")
    maker = model_digest(decoder, Look.WHOLE)
    try:
        record = json.loads(extras[_RECORD].numpy().tobytes())
        known = maker, maker.partition("-")[0]  # A file of format 1 has at most the first part.
        if record["model_digest"] in known if "model_digest" in record else record["model"] == fingerprint(decoder):
            first, *others = ((int(kind), int(chunk)) for kind, chunk in record.get("parts", [(0, 0)]))
            parts = {first: lf.Sequence(sequence)}
            for kind, chunk in others:
                if (kind, chunk) in parts:
                    raise ValueError("a part is named twice")
                parts[kind, chunk] = _from_bytes(_caches(pages)[kind], extras[f"part.{kind}.{chunk}"].numpy())
            return _filled(Contents(recipe, pages, [_row(pages, parts)], maker=maker), record, extras, decoder)
    except (LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise lf.FileError(
            f"load: {os.fsdecode(path)} is damaged: its extras do not fit its pages", "damaged"
        ) from error
    raise lf.FileError(
        f"load: {os.fsdecode(path)} was saved from another model, or under other weights or adapters", "mismatched"
    )


def _header_bytes(path: Path) -> int:
    own = pathlib.Path(os.fsdecode(path))
    if not own.is_file():  # Opening a pipe would wait. The loader says what is wrong.
        return 0
    with own.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def _filled(contents: Contents, record: dict[str, Any], extras: dict[str, torch.Tensor], decoder: Any) -> Contents:
    geometry, row, length = contents.recipe.geometry, contents.rows[0], len(record["token_ids"])
    token_ids = torch.tensor(record["token_ids"], dtype=torch.long).view(1, length)
    mask = torch.ones_like(token_ids, dtype=torch.bool)
    leading = int(record.get("padding", 0))  # A file of format 1 has only left padding, and counts it in its offsets.
    mask[0, slice(leading) if "padding" in record else record["padded_columns"]] = False
    count = int(mask.sum())
    errors = record["errors"] and [None if error is None else float(error) for error in record["errors"]]
    if errors is not None and len(errors) != geometry.layers:
        raise ValueError(f"{len(errors)} errors for {geometry.layers} layers")
    if (lengths := set(map(row.length, geometry.paged_layers))) != {count} or not length:
        raise ValueError(f"{length} token ids for layers of {lengths} tokens")
    if "model_digest" in record:
        offset, measured_ids = int(record["position_offset"]) + leading, token_ids[0]
    else:  # The first release wrote a position only for a multimodal model, and kept the errors of cropped tokens.
        offset, measured_ids = (int(record["next_rotary_position"]) or count) - count, None
    states = States()
    for state in geometry.states:
        x = extras[_name_of(state)]
        x = x if state.dtype.is_floating_point else x.view(state.dtype)
        getattr(states, state.kind)[state.key] = x.view(1, *state.shape).to(state.device, state.dtype)
    return replace(
        contents,
        padding=[length - count],
        mask=mask if count < length else None,
        position_offsets=[offset],
        jumps=[tuple((int(index) - leading, int(before) + leading) for index, before in record.get("jumps", ()))],
        token_ids=token_ids,
        states=states,
        has_long_rope=bool(record.get("long_rope", count + offset > changes_at(decoder))),
        damage=Damage.saved(errors, measured_ids),
    )


def _name_of(state: State) -> str:
    layer, index = state.key
    return f"{state.kind}.{layer}.{index}" if index else f"{state.kind}.{layer}"


def _caches(pages: Any) -> list[lf.Cache]:
    return pages.caches if isinstance(pages, MixedCache) else [pages]


def _parts(row: Any) -> dict[PartKey, lf.Sequence]:
    return row.parts if isinstance(row, MixedSequence) else {(0, 0): row}


def _row(pages: Any, parts: dict[PartKey, lf.Sequence]) -> lf.Sequence:
    return cast(lf.Sequence, MixedSequence(pages, parts)) if isinstance(pages, MixedCache) else parts[0, 0]


def _as_bytes(sequence: lf.Sequence) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        sequence.save(path := pathlib.Path(folder, "part"))
        return path.read_bytes()


def _from_bytes(pages: lf.Cache, data: Any) -> lf.Sequence:
    with tempfile.TemporaryDirectory() as folder:
        (path := pathlib.Path(folder, "part")).write_bytes(data)
        return pages.load(path)
