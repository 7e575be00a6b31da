"""The images and videos that a call gives a multimodal model."""

import hashlib
import inspect
import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin

from longfold.transformers._active import parameter_names
from longfold.transformers._checksums import tensor_digest
from longfold.transformers._hooks import hooks_digest
from longfold.transformers._identity import Look, model_digest
from longfold.transformers._marks import UNKNOWN, as_marks

_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_ENCODED = "mm_encoder_outputs"


@dataclass(frozen=True)
class _Pictures:
    """Those of one kind, in the order of their columns, row after row."""

    kind: str
    parts: list[torch.Tensor]  # Each one's pixels, or what the vision model has made of them.
    tokens: list[int]


def vision_of(model: Any, decoder: Any) -> "Vision | None":
    """`model` is a multimodal model, with or without a head."""
    base = model.base_model
    is_multimodal = base is not decoder and getattr(getattr(base, "config", None), "text_config", None) is not None
    return Vision(base, decoder) if is_multimodal else None


class Vision:
    """The part of a multimodal model that makes its decoder's embeddings."""

    def __init__(self, base: Any, decoder: Any) -> None:
        self._base, self._decoder = base, decoder
        ids = {kind: getattr(base.config, f"{kind}_token_id", None) for kind in (*_PIXELS, "audio")}
        self._ids = {kind: token for kind, token in ids.items() if isinstance(token, int)}
        encoders = {kind: getattr(base, f"get_{kind}_features", None) for kind in _PIXELS if kind in self._ids}
        is_served = _ENCODED in parameter_names(base)
        self._inputs = {
            kind: tuple(inspect.signature(each).parameters) for kind, each in encoders.items() if each and is_served
        }
        self.has_axes = hasattr(base, "get_rope_index")  # Whether pictures have positions on several axes.
        self._layout = tuple(inspect.signature(base.get_rope_index).parameters) if self.has_axes else ()
        names = (name for names in self._inputs.values() for name in names)
        # Those that the marks cover.
        self.input_names = (*names, *self._layout, _ENCODED) if self._inputs else ()

    def has_pictures(self, arguments: dict[str, Any]) -> bool:
        encoded = (arguments.get(_ENCODED) or {}).values()
        pixels = [arguments.get(name) for names in self._inputs.values() for name in names[:1]]
        return any(x is not None for x in (*pixels, *encoded))

    def placeholders(self, token_ids: torch.Tensor) -> torch.Tensor:
        """Which tokens stand for part of a picture or a sound."""
        return torch.isin(token_ids, token_ids.new_tensor(list(self._ids.values())))

    def maker(self, look: Look) -> str:
        """The digest of the parts that encode pictures. Under hooks that cannot be compared, no two are the same."""
        parts = [x for x in self._base.children() if x is not self._decoder and next(x.parameters(), None) is not None]
        parts = [x for x in parts if all(y is not self._decoder for y in x.modules())]
        digests = [each for x in parts for each in (model_digest(x, look), hooks_digest(x))]
        return hashlib.sha256(os.urandom(16) if None in digests else repr(digests).encode()).hexdigest()

    def with_marks(
        self, token_ids: torch.Tensor, arguments: dict[str, Any], held: int = 0
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """The ids with each given picture's mark in its columns. Those of the first `held` columns may be left out.

        Only the vision model can tell how many tokens some pictures have. The arguments then come back with those
        pictures encoded.
        """
        marked, given, sizes = token_ids.to(torch.long, copy=True), arguments, self._sizes(arguments)
        if any(each.tokens == [] for each in sizes):
            arguments = self._encoded(arguments)
        for pictures in self._sizes(arguments):
            is_picture = token_ids == self._ids[pictures.kind]
            if is_picture.sum() != sum(pictures.tokens):
                is_picture[:, :held] = False
            if is_picture.sum() != sum(pictures.tokens):  # The model refuses them, or has its own way to place them.
                marked[token_ids == self._ids[pictures.kind]] = UNKNOWN
                continue
            marks = as_marks(torch.tensor(self._checksums(pictures, given)))
            marked[is_picture] = marks.repeat_interleave(torch.tensor(pictures.tokens)).to(marked.device)
        return marked, arguments

    def marked_in_forward(self, token_ids: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
        """The arguments may be changed as `with_marks` says, so that no picture is encoded twice."""
        if not self.has_pictures(arguments):
            return token_ids
        marked, encoded = self.with_marks(token_ids, dict(arguments))
        arguments.clear()
        arguments.update(encoded)
        return marked

    def spans(self, token_ids: torch.Tensor, arguments: dict[str, Any]) -> dict[str, list[tuple[int, int]]]:
        """By kind, each picture's first and last column. A kind is left out unless all its pictures are given."""
        found = {}
        for pictures in self._sizes(arguments):
            columns = (token_ids == self._ids[pictures.kind]).nonzero()[:, 1]
            if len(columns) == sum(pictures.tokens):
                found[pictures.kind] = [(int(x[0]), int(x[-1])) for x in columns.split_with_sizes(pictures.tokens)]
        return found

    def without_held(self, token_ids: torch.Tensor, arguments: dict[str, Any], held: int) -> dict[str, Any]:
        """The arguments without the pictures of the first `held` columns, which do not end within one."""
        arguments, spans = dict(arguments), self.spans(token_ids, arguments)
        for pictures in self._sizes(arguments):
            kind, count = pictures.kind, len(pictures.parts)
            new = [index for index, (first, _) in enumerate(spans.get(kind, ())) if first >= held]
            if kind not in spans or len(new) == count:
                continue
            for name in (f"{kind}_grid_thw", *(["second_per_grid_ts"] if kind == "video" else [])):
                if (each := arguments.pop(name, None)) is not None and new:
                    arguments[name] = torch.as_tensor(each)[new]
            if arguments.pop(_PIXELS[kind], None) is not None:
                arguments |= {_PIXELS[kind]: torch.cat([pictures.parts[index] for index in new])} if new else {}
                continue
            encoded = arguments[_ENCODED] = dict(arguments[_ENCODED])
            output = encoded.pop(kind)
            if new:
                kept = {"pooler_output": _picked(output.pooler_output, new)}
                if (deep := getattr(output, "deepstack_features", None)) is not None:
                    kept["deepstack_features"] = [_picked(each, new) for each in deep]
                encoded[kind] = type(output)(**kept)
        return arguments

    def positions(self, token_ids: torch.Tensor, arguments: dict[str, Any], starts: list[int]) -> torch.Tensor | None:
        """[axes, rows, columns] for new columns whose rows go on at `starts`. None if no picture has axes."""
        layout = {name: arguments[name] for name in self._layout[1:] if arguments.get(name) is not None}
        if "mm_token_type_ids" not in layout or not layout.keys() - {"mm_token_type_ids", "attention_mask"}:
            return None
        for name in layout.keys() & {"mm_token_type_ids", "attention_mask"}:
            layout[name] = layout[name][:, -token_ids.shape[1] :]
        from_zero: torch.Tensor = self._base.get_rope_index(token_ids, **layout)[0]
        return from_zero + from_zero.new_tensor(starts)[:, None]

    def positions_in_forward(self, arguments: dict[str, Any], starts: list[int]) -> torch.Tensor | None:
        """The model would take them from its latest call, whatever the cache."""
        if not self.has_axes or arguments.get("input_ids") is None or not self.has_pictures(arguments):
            return None
        if arguments.get("mm_token_type_ids") is None:
            raise ValueError("the pictures' positions need mm_token_type_ids, which the processor returns")
        return self.positions(arguments["input_ids"], arguments, starts)

    def _sizes(self, arguments: dict[str, Any]) -> list[_Pictures]:
        """Pictures whose sizes are unknown until they are encoded have no `tokens`."""
        found, merge = [], getattr(getattr(self._base, "visual", None), "spatial_merge_size", 0)
        for kind, names in self._inputs.items():
            pixels, grids = arguments.get(names[0]), arguments.get(f"{kind}_grid_thw")
            is_in_patches = self.has_axes and names == (_PIXELS[kind], f"{kind}_grid_thw", "kwargs") and merge
            if pixels is not None and grids is not None and is_in_patches and kind == "image":
                patches = grids.prod(dim=1).tolist()
                found.append(_Pictures(kind, list(pixels.split(patches)), [count // merge**2 for count in patches]))
            elif pixels is not None:
                found.append(_Pictures(kind, [], []))
            elif (encoded := (arguments.get(_ENCODED) or {}).get(kind)) is not None:
                parts = list(encoded.pooler_output)
                found.append(_Pictures(kind, parts, [part.numel() // part.shape[-1] for part in parts]))
        return found

    @torch.no_grad()
    def _encoded(self, arguments: dict[str, Any]) -> dict[str, Any]:
        own = arguments | {_ENCODED: dict(arguments.get(_ENCODED) or {})}
        encode: Any = GenerationMixin._prepare_multimodal_encoder_kwargs_for_generation
        encoded: dict[str, Any] = encode(self._base, own)
        return {name: arguments[name] for name in self._layout if name in arguments} | encoded

    def _checksums(self, pictures: _Pictures, given: dict[str, Any]) -> list[int]:
        """Of each picture's own inputs where those can be told apart, since its features vary with the others'."""
        count, inputs = len(pictures.parts), [given.get(name) for name in self._inputs[pictures.kind]]
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        by_picture = [x for x in tensors if len(x) == count]
        has_own_pixels = bool(tensors) and len(by_picture) == len(tensors)
        common = repr([self.maker(Look.SCAN), [x for x in inputs if not isinstance(x, torch.Tensor)]]).encode()
        checksums = []
        for index, part in enumerate(pictures.parts):
            own = [x[index] for x in by_picture] + ([] if has_own_pixels else [part])
            digest = hashlib.sha256(common + b"".join(str(x.shape).encode() + tensor_digest(x) for x in own)).digest()
            checksums.append(int.from_bytes(digest[:8], "little", signed=True))
        return checksums


def _picked(parts: Any, indices: list[int]) -> Any:
    return parts[indices] if isinstance(parts, torch.Tensor) else tuple(parts[index] for index in indices)
