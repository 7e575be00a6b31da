"""A batch of one row as a saved sequence, whose extras hold the rest. docs/files.md lists them."""

import itertools
import json
import math
import os
import pathlib
import re
import tempfile
from contextlib import suppress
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
from longfold.transformers._geometry import Geometry, State
from longfold.transformers._hooks import Hooks
from longfold.transformers._identity import Look, model_digest
from longfold.transformers._mixed import MixedCache, MixedSequence, PartKey
from longfold.transformers._recipe import Recipe
from longfold.transformers._rope import changes_at
from longfold.transformers._states import States

_RECORD = "transformers"
# Each is more than any file of the plug-in takes: so much, and so much for each layer or token.
_HEADER_BYTES, _HEADER_BYTES_A_LAYER = 256 << 10, 12 << 10
_RECORD_BYTES, _RECORD_BYTES_A_TOKEN = 10 << 20, 64  # The first has room for over half a million columns of padding.
# The record's members that grow with the text. As Python's objects, hostile ones could take 40 times their size.
_LONG_LIST = re.compile(rb'"(token_ids|padded_columns|jumps)"\s*+:\s*+\[([-0-9,\s\[\]]*)\]')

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
        "hooks": contents.hooks.digest,
        "picture_maker": contents.picture_maker if contents.has_marks else None,
        "token_ids": contents.token_ids[0].tolist(),
        "padded_columns": [] if contents.mask is None else (~contents.mask[0]).nonzero()[:, 0].tolist(),
        "position_offset": contents.position_offsets[0],
        "jumps": contents.jumps[0],
        "long_rope": contents.has_long_rope,
        "errors": contents.damage and contents.damage.errors_to_save(contents.recipe, contents.token_ids[0]),
        "parts": [first, *(key for key, _ in others)],
    }
    text = json.dumps(record).encode()
    if len(text) > _most_record_bytes(contents.counts[0]):
        raise ValueError(f"save: a file has no room for {contents.padding[0]:,} columns of padding")
    extras: dict[str, object] = {_RECORD: np.frombuffer(text, np.int8)}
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
    hooks = Hooks.saved(contents.hooks.digest) if contents.length else Hooks()
    return replace(contents, pages=cast(Any, None), rows=[], hooks=hooks, damage=damage, checkpoints=()), rows


def unpacked(contents: Contents, rows: list[PackedRow]) -> Contents:
    pages = contents.recipe.make_pages()
    parts = [{key: _from_bytes(_caches(pages)[key[0]], data) for key, data in row.items()} for row in rows]
    return replace(contents, pages=pages, rows=[_row(pages, each) for each in parts])


def saved_formats(path: Path) -> tuple[Formats, ...]:
    return tuple(Formats(*names) for names in _core.saved_formats(os.fsencode(path)))


def load(recipe: Recipe, pages: lf.Cache, decoder: Any, path: Path) -> Contents:
    name = os.fsdecode(path)
    _require_modest_extras(recipe.geometry, pages, path)
    sequence, tensors = _caches(pages)[0]._native.load(os.fsencode(path))
    extras = {key: from_native(tensor, torch.empty(0)) for key, tensor in tensors.items()}
    if _RECORD not in extras:
        raise _foreign(path)
    try:
        record = _parsed(extras[_RECORD].numpy().data, recipe.geometry)
        maker = model_digest(decoder, Look.WHOLE)
        known = maker, maker.partition("-")[0]  # A file of format 1 has at most the first part.
        if record["model_digest"] in known if "model_digest" in record else record["model"] == fingerprint(decoder):
            row = _saved_row(recipe.geometry, pages, lf.Sequence(sequence), record, extras)
            return _filled(Contents(recipe, pages, [row], maker=maker), record, extras, decoder)
    except torch.OutOfMemoryError:
        raise
    except (LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise lf.FileError(f"load: {name} is damaged: its extras do not fit its pages", "damaged") from error
    raise lf.FileError(f"load: {name} was saved from another model, or under other weights or adapters", "mismatched")


def _foreign(path: Path) -> lf.FileError:
    return lf.FileError(f"load: {os.fsdecode(path)} was not saved from a Transformers model", "foreign")


def _most_header_bytes(geometry: Geometry) -> int:
    return _HEADER_BYTES + geometry.layers * _HEADER_BYTES_A_LAYER


def _most_record_bytes(tokens: int) -> int:
    return _RECORD_BYTES + tokens * _RECORD_BYTES_A_TOKEN


def _require_modest_extras(geometry: Geometry, pages: Any, path: Path) -> None:
    """The loader makes an array of every extra, however many or large. Only the header tells that beforehand."""
    if not (own := pathlib.Path(os.fsdecode(path))).is_file():  # A pipe would block. The loader says what is wrong.
        return
    with own.open("rb") as file, suppress(ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        is_short = (length := int.from_bytes(file.read(8), "little")) <= _most_header_bytes(geometry)
        if is_short and _has_modest_extras(geometry, pages, json.loads(file.read(length))):
            return
    if (layers := len(saved_formats(path))) != geometry.layers:  # That call names any fault of the header.
        difference = f"the number of layers is {layers} in the file and {geometry.layers} in the cache"
        raise lf.FileError(f"load: {os.fsdecode(path)} was saved from another model: {difference}", "mismatched")
    raise _foreign(path)


def _has_modest_extras(geometry: Geometry, pages: Any, header: dict[str, Any]) -> bool:
    """Parts hold pages, and may be of any size. The loader holds the header to its word before it reads an extra."""
    layers = json.loads(header["__metadata__"]["sequence"])["layers"]
    tokens = max(int(x["first_position"] + x["prefix"] + x["cold"] + x["hot"]) for x in layers)
    offsets = {name: header[name]["data_offsets"] for name in header if name.startswith("extras.")}
    sizes = {name: int(end - begin) for name, (begin, end) in offsets.items()}
    most = _most_record_bytes(tokens) + sum(8 * math.prod(state.shape) for state in geometry.states)
    if isinstance(pages, MixedCache):  # Twice, since the record also has the tokens that only the parts hold.
        most += 2 * sum(size for name, size in sizes.items() if name.startswith("extras.part."))
    return sum(sizes.values()) <= most


def _parsed(text: memoryview, geometry: Geometry) -> dict[str, Any]:
    """The record, with its long lists as flat int64 tensors."""
    lists, rest, end = {}, [], 0
    for match in itertools.islice(_LONG_LIST.finditer(text), 3):
        numbers = match[2].translate(None, b"[] \t\r\n")
        if not re.fullmatch(rb"(?:-?[0-9]{1,19}+(?:,(?!$)|$))*+", numbers):
            raise ValueError("a list holds something else than integers")
        lists[match[1].decode()] = torch.from_numpy(np.fromstring(numbers, np.int64, sep=","))
        rest += [text[end : match.start(2)]]
        end = match.end(2)
    rest.append(text[end:])
    if sum(map(len, rest)) > _most_header_bytes(geometry):
        raise ValueError("the record is too long")
    record: dict[str, Any] = json.loads(b"".join(rest)) | lists
    return record


def _saved_row(
    geometry: Geometry, pages: Any, own: lf.Sequence, record: dict[str, Any], extras: dict[str, torch.Tensor]
) -> lf.Sequence:
    first, *others = keys = [(int(kind), int(chunk)) for kind, chunk in record.get("parts", [(0, 0)])]
    if len(set(keys)) != len(keys) or len(keys) > (pages.most_parts if isinstance(pages, MixedCache) else 1):
        raise ValueError("it has too many parts, or one twice")
    parts = {first: own}
    for kind, chunk in others:
        data = extras[f"part.{kind}.{chunk}"].numpy()
        if int.from_bytes(data.reshape(-1)[:8].tobytes(), "little") > _most_header_bytes(geometry):
            raise ValueError("the header of a part is too long")
        parts[kind, chunk] = _from_bytes(_caches(pages)[kind], data)
    return _row(pages, parts)


def _filled(contents: Contents, record: dict[str, Any], extras: dict[str, torch.Tensor], decoder: Any) -> Contents:
    geometry, row, length = contents.recipe.geometry, contents.rows[0], len(record["token_ids"])
    token_ids = record["token_ids"].view(1, length)
    mask = torch.ones_like(token_ids, dtype=torch.bool)
    leading = int(record.get("padding", 0))  # A file of format 1 has only left padding, and counts it in its offsets.
    mask[0, slice(leading) if "padding" in record else record["padded_columns"]] = False
    count = int(mask.count_nonzero())
    errors = record["errors"] and [None if error is None else float(error) for error in record["errors"]]
    if errors is not None and len(errors) != geometry.layers:
        raise ValueError(f"{len(errors)} errors for {geometry.layers} layers")
    if (lengths := set(map(row.length, geometry.paged_layers))) != {count} or not length:
        raise ValueError(f"{length} token ids for layers of {lengths} tokens")
    if "model_digest" in record:
        offset, measured_ids = int(record["position_offset"]) + leading, token_ids[0]
    else:  # The first release wrote a position only for a multimodal model, and kept the errors of cropped tokens.
        offset, measured_ids = (int(record["next_rotary_position"]) or count) - count, None
    jumps = record["jumps"].view(-1, 2) if "jumps" in record else torch.empty(0, 2)
    if len(jumps) > count:
        raise ValueError(f"{len(jumps)} jumps for {count} tokens")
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
        jumps=[tuple((index - leading, before + leading) for index, before in jumps.tolist())],
        token_ids=token_ids,
        states=states,
        picture_maker=record.get("picture_maker"),
        hooks=Hooks.saved(record.get("hooks", "")),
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
