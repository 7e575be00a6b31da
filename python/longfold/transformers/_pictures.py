"""The images and videos that a call gives a multimodal Qwen3.5."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch

from longfold.transformers._checksums import tensor_digest
from longfold.transformers._identity import Look, model_digest
from longfold.transformers._marks import as_marks

_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_ENCODED = "mm_encoder_outputs"


@dataclass(frozen=True)
class _Pictures:
    """Those of one kind, in the order of their columns, row after row."""

    kind: str
    grids: torch.Tensor | None  # [pictures, 3]: frames, height and width in patches.
    parts: list[torch.Tensor]  # Each one's pixels, or what the vision model has made of them.
    tokens: list[int]


def has_vision(base_model: Any) -> bool:
    return hasattr(base_model, "get_rope_index")


def are_given(arguments: dict[str, Any]) -> bool:
    encoded = (arguments.get(_ENCODED) or {}).values()
    return any(x is not None for x in (*map(arguments.get, _PIXELS.values()), *encoded))


def placeholders(base_model: Any, token_ids: torch.Tensor) -> torch.Tensor:
    """Which tokens stand for part of a picture."""
    return token_ids.eq(base_model.config.image_token_id) | token_ids.eq(base_model.config.video_token_id)


def with_marks(base_model: Any, token_ids: torch.Tensor, arguments: dict[str, Any], held: int = 0) -> torch.Tensor:
    """The ids, with each given picture's mark in its columns. Those of the first `held` columns may be left out."""
    marked = token_ids.to(torch.long, copy=True)
    for pictures in _given(base_model, arguments):
        is_picture = token_ids == getattr(base_model.config, f"{pictures.kind}_token_id")
        if is_picture.sum() != sum(pictures.tokens):
            is_picture[:, :held] = False
        if is_picture.sum() != sum(pictures.tokens):
            continue  # Transformers refuses them.
        vision_model, checksums = model_digest(base_model.visual, Look.SAMPLE), []
        for index, part in enumerate(pictures.parts):
            grid = None if pictures.grids is None else pictures.grids[index].tolist()
            digest = hashlib.sha256(f"{vision_model}{grid}".encode() + tensor_digest(part)).digest()
            checksums.append(int.from_bytes(digest[:8], "little", signed=True))
        marks = as_marks(torch.tensor(checksums)).repeat_interleave(torch.tensor(pictures.tokens))
        marked[is_picture] = marks.to(marked.device)
    return marked


def without_held(
    base_model: Any, token_ids: torch.Tensor, arguments: dict[str, Any], held: int
) -> dict[str, Any] | None:
    """The arguments without the pictures of the first `held` columns. None if those end within a picture."""
    arguments = dict(arguments)
    for pictures in _given(base_model, arguments):
        kind = pictures.kind
        columns = (token_ids == getattr(base_model.config, f"{kind}_token_id")).nonzero()[:, 1]
        if len(columns) != sum(pictures.tokens):
            continue
        spans = [(int(each[0]), int(each[-1])) for each in columns.split_with_sizes(pictures.tokens)]
        if any(first < held <= last for first, last in spans):
            return None
        new = [index for index, (first, _) in enumerate(spans) if first >= held]
        parts = [pictures.parts[index] for index in new]
        arguments.pop(f"{kind}_grid_thw", None)
        if new and pictures.grids is not None:
            arguments[f"{kind}_grid_thw"] = pictures.grids[new]
        if arguments.pop(_PIXELS[kind], None) is None:
            encoded = arguments[_ENCODED] = dict(arguments[_ENCODED])
            output = encoded.pop(kind)
            if new:
                encoded[kind] = type(output)(pooler_output=tuple(parts))
        elif new:
            arguments[_PIXELS[kind]] = torch.cat(parts)
    return arguments


def positions(
    base_model: Any, token_ids: torch.Tensor, arguments: dict[str, Any], starts: list[int]
) -> torch.Tensor | None:
    """[3, rows, columns] for new columns whose rows go on at `starts`. None if no picture among them has a grid."""
    grids = {f"{kind}_grid_thw": arguments.get(f"{kind}_grid_thw") for kind in _PIXELS}
    kinds, mask, width = arguments.get("mm_token_type_ids"), arguments.get("attention_mask"), token_ids.shape[1]
    if kinds is None or all(grid is None for grid in grids.values()):
        return None
    mask = None if mask is None else mask[:, -width:]
    from_zero: torch.Tensor = base_model.get_rope_index(
        token_ids, mm_token_type_ids=kinds[:, -width:], attention_mask=mask, **grids
    )[0]
    return from_zero + from_zero.new_tensor(starts)[:, None]


def _given(base_model: Any, arguments: dict[str, Any]) -> list[_Pictures]:
    found = []
    for kind, name in _PIXELS.items():
        pixels, grids = arguments.get(name), arguments.get(f"{kind}_grid_thw")
        if pixels is not None and grids is not None:
            patches, patches_a_token = grids.prod(dim=1).tolist(), base_model.visual.spatial_merge_size**2
            found.append(_Pictures(kind, grids, list(pixels.split(patches)), [n // patches_a_token for n in patches]))
        elif (encoded := (arguments.get(_ENCODED) or {}).get(kind)) is not None:
            parts = list(encoded.pooler_output)
            found.append(_Pictures(kind, grids, parts, list(map(len, parts))))
    return found
