"""Measures the harm that each format would do to each layer, in one forward pass over the start of a prompt.

A harm is the squared change of what the layer's attention adds to the residual stream, over the stream's own square.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch

from longfold._cache import Scores
from longfold._device import device_id
from longfold._formats import EXACT_FORMATS, PAGE_TOKENS, Formats, Tiers
from longfold.transformers._active import active_batch
from longfold.transformers._batch import Batch
from longfold.transformers._budget import Harms, Planner
from longfold.transformers._contents import Contents
from longfold.transformers._recipe import Recipe

_SIDES = ("keys", "values")
_PROJECTION = re.compile(r"(self_attn|attn|attention|mixer)\.(o_proj|c_proj|out_proj|dense|output\.dense)")


def for_sample(recipe: Recipe, sample_tokens: int) -> Recipe:
    """The recipe beside the model's tensors, and with tiers that leave half of the sample compressed."""
    hot, prefix = recipe.tiers.hot_tokens, recipe.tiers.exact_prefix
    tiers = Tiers(min(hot + PAGE_TOKENS, sample_tokens * 3 // 8), min(prefix, PAGE_TOKENS))
    devices = tuple(each if device_id(each).startswith("cuda") else "cpu" for each in recipe.devices)
    return replace(recipe, tiers=tiers, devices=devices, capacity=None)


class Probe(Batch):
    """A batch of one row that attends exactly, measures, and stores nothing."""

    def __init__(self, recipe: Recipe, planner: Planner, decoder: Any, token_ids: torch.Tensor | None) -> None:
        """`recipe` is from `for_sample`."""
        super().__init__(Contents(recipe, recipe.make_pages(), damage=None))  # Nothing is left for `Batch` to measure.
        self.harms: Harms = {}
        self._planner = planner
        self._blocks = _blocks_of(decoder, recipe.geometry.layers)
        self._token_ids = None if token_ids is None else token_ids[0].tolist()
        self._make_pages = functools.cache(Recipe.make_pages)
        self._changes: dict[tuple[str, str], torch.Tensor] = {}  # Of the layer under way, by side and format: [queries]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_hook(functools.partial(self._weigh, layer)))
            yield

    def step(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> torch.Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        scale, softcap, sinks = scores
        options: dict[str, Any] = {"scale": scale, "softcap": softcap, "sink_logits": sinks if len(sinks) else None}
        names = {(side, getattr(formats, side)) for formats in self._planner.choices[layer] for side in _SIDES}
        trials = sorted((side, name) for side, name in names if name not in EXACT_FORMATS)
        exact = Formats(self.recipe.exact_format, self.recipe.exact_format)
        variants = [exact, *(replace(exact, **{side: name}) for side, name in trials)]
        pages = self._make_pages(self.recipe.variants_of(layer, variants))

        def added_with(variant: int) -> torch.Tensor:
            sequence = pages.sequence()
            sequence.append(variant, k, v, token_ids=self._token_ids)
            return self._project(layer, sequence.attend(variant, q[len(q) * 3 // 4 :], **options)).float()

        unharmed = added_with(0)
        self._changes = {trial: (added_with(1 + i) - unharmed).square().sum(-1) for i, trial in enumerate(trials)}
        out: torch.Tensor = pages.sequence().step(0, q, k, v, **options)
        pages.check()
        return out[None]

    def _project(self, layer: int, out: torch.Tensor) -> torch.Tensor:
        """Without a projection that takes it, as with a latent, the output counts as it is."""
        block: Any = self._blocks[layer]
        added: torch.Tensor = out.flatten(1)
        projection = next((x for name, x in block.named_modules() if _PROJECTION.fullmatch(name)), None)
        if getattr(projection, "in_features", getattr(projection, "nx", None)) != added.shape[1]:
            return added
        projected: torch.Tensor = cast(Any, projection)(added)
        if hasattr(block, "pre_feedforward_layernorm"):  # As in Gemma, where the name means what it says.
            projected = block.post_attention_layernorm(projected)
        return projected

    def _weigh(self, layer: int, block: Any, inputs: Any, output: Any) -> None:
        if active_batch.get() is not self:  # Another thread's call.
            return
        stream = (output[0] if isinstance(output, tuple) else output)[0].float().square().sum(-1)
        for (side, name), change in self._changes.items():
            self.harms[layer, side, name] = (change / stream[-len(change) :]).nan_to_num().mean().item()
        self._changes = {}


def _blocks_of(decoder: Any, layers: int) -> torch.nn.ModuleList:
    for module in decoder.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == layers:
            return module
    raise ValueError("a memory_budget needs a model with one block for each layer of its cache; name the formats")
