"""Measures the harm that each format would do to each layer, in one forward pass over the start of a prompt.

A harm is the squared change of what the layer's attention adds to the residual stream, over the stream's own square.
On real models, plans made from that are as good as plans from gradients of the predictions.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

import longfold as lf
from longfold._cache import Scores
from longfold._formats import PAGE_TOKENS, Formats, Tiers
from longfold.transformers._attention import active_batch
from longfold.transformers._batch import Batch
from longfold.transformers._budget import Harms, Planner
from longfold.transformers._damage import SAMPLE_TOKENS
from longfold.transformers._recipe import EXACT_FORMATS, Recipe

_SIDES = ("keys", "values")


def sample_of(prompt: torch.Tensor, decoder: Any) -> torch.Tensor:
    """From [tokens, ...] to [1, sample, ...]. A short prompt is repeated, so that some of it is compressed."""
    tokens = min(SAMPLE_TOKENS, decoder.config.max_position_embeddings)
    return prompt[torch.arange(tokens) % len(prompt)][None]


class Probe(Batch):
    """A batch of one row that attends exactly, measures, and stores nothing."""

    def __init__(self, recipe: Recipe, planner: Planner, decoder: Any, token_ids: torch.Tensor | None) -> None:
        recipe = replace(recipe, capacity=None)
        super().__init__(recipe, recipe.make_pages())
        self.errors = ()  # Nothing is left for `Batch` to measure.
        self.harms: Harms = {}
        self._planner = planner
        self._blocks = decoder.h if decoder.config.model_type == "gpt2" else decoder.layers
        self._token_ids = None if token_ids is None else token_ids[0].tolist()
        self._make_pages = functools.cache(Recipe.make_pages)
        self._changes: dict[tuple[str, str], torch.Tensor] = {}  # Of the layer under way, by side and format: [queries]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks, torch.no_grad():
            for layer, block in enumerate(self._blocks):
                hooks.enter_context(block.register_forward_hook(functools.partial(self._weigh, layer)))
            yield

    def step(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> torch.Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        options: dict[str, Any] = {"scale": scores[0], "softcap": scores[1], "sink_logits": scores[2] or None}
        names = {(side, getattr(formats, side)) for formats in self._planner.choices[layer] for side in _SIDES}
        trials = sorted((side, name) for side, name in names if name not in EXACT_FORMATS)
        exact = Formats(self.recipe.exact_format, self.recipe.exact_format)
        pages = self._trial_pages(layer, [exact, *(replace(exact, **{side: name}) for side, name in trials)], q)

        def added_with(variant: int) -> torch.Tensor:
            sequence = pages.sequence()
            sequence.append(variant, k, v, token_ids=self._token_ids)
            return self._project(layer, sequence.attend(variant, q[-math.ceil(len(q) / 4) :], **options)).float()

        unharmed = added_with(0)
        self._changes = {trial: (added_with(1 + i) - unharmed).square().sum(-1) for i, trial in enumerate(trials)}
        out: torch.Tensor = pages.sequence().step(0, q, k, v, **options)
        pages.check()
        return out[None]

    def _trial_pages(self, layer: int, variants: list[Formats], q: torch.Tensor) -> lf.Cache:
        """Beside the tensors, and with tiers that leave half of the sample compressed."""
        tiers = self.recipe.tiers
        tiers = Tiers(min(tiers.hot_tokens + PAGE_TOKENS, len(q) * 3 // 8), min(tiers.exact_prefix, PAGE_TOKENS))
        recipe = self.recipe.variants_of(layer, variants)
        return self._make_pages(replace(recipe, tiers=tiers, devices=(str(q.device),) * len(variants)))

    def _project(self, layer: int, out: torch.Tensor) -> torch.Tensor:
        block = self._blocks[layer]
        added: torch.Tensor = (block.attn.c_proj if hasattr(block, "attn") else block.self_attn.o_proj)(out.flatten(1))
        if hasattr(block, "pre_feedforward_layernorm"):  # As in Gemma, where the name means what it says.
            added = block.post_attention_layernorm(added)
        return added

    def _weigh(self, layer: int, block: Any, inputs: Any, output: Any) -> None:
        if active_batch.get() is not self:  # Another thread's call.
            return
        stream = (output[0] if isinstance(output, tuple) else output)[0].float().square().sum(-1)
        for (side, name), change in self._changes.items():
            self.harms[layer, side, name] = (change / stream[-len(change) :]).nan_to_num().mean().item()
        self._changes = {}
