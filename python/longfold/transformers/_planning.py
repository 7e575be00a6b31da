"""Settles the formats of a memory budget on the start of a prompt: estimates first, then a trial of the whole model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from longfold._formats import Formats
from longfold.transformers._batch import Batch
from longfold.transformers._budget import Planner
from longfold.transformers._contents import Contents
from longfold.transformers._probe import Probe, for_sample
from longfold.transformers._recipe import Recipe

Reader = Callable[[Batch, torch.Tensor], torch.Tensor]  # Runs the decoder, and gives its last hidden states.

SAMPLE_TOKENS = 512
TRIAL_TOKENS = 1024
# The estimates suit some models and mislead on others, and a trial is noisy, so uneven formats must win it clearly.
_CLEAR_WIN = 0.8


@torch.no_grad()
def plan(planner: Planner, recipe: Recipe, decoder: Any, head: Any, prompt: torch.Tensor, read: Reader) -> Recipe:
    """`prompt` is one row of ids or embeddings, without padding. `head` gives logits, if the model has one."""
    tokens = min(max(len(prompt), SAMPLE_TOKENS), TRIAL_TOKENS, decoder.config.max_position_embeddings)
    text = prompt[torch.arange(tokens) % len(prompt)][None]  # A short prompt is repeated, to have pages to compress.
    sample = text[:, :SAMPLE_TOKENS]
    probe = Probe(for_sample(recipe, sample.shape[1]), planner, decoder, sample if sample.ndim == 2 else None)
    with probe.watching():
        read(probe, sample)
    uneven, even = planner.plan_freely(probe.harms), planner.plan_evenly(probe.harms)
    if even is None or even == uneven:
        return uneven

    def second_half_with(candidate: Recipe) -> torch.Tensor:
        trial = for_sample(candidate, tokens)
        trial = replace(trial, tiers=replace(trial.tiers, hot_tokens=min(recipe.tiers.hot_tokens, tokens // 8)))
        batch = Batch(Contents(trial, trial.make_pages(), damage=None))  # A trial warns of nothing.
        first, second = text.tensor_split(2, dim=1)
        read(batch, first)
        return torch.cat([read(batch, chunk)[0] for chunk in second.chunk(4, dim=1)])

    uncompressed = Formats(recipe.exact_format, recipe.exact_format)
    exact = second_half_with(replace(recipe, formats=(uncompressed,) * recipe.geometry.layers))
    uneven_loss, even_loss = (_divergence(head, exact, second_half_with(each)) for each in (uneven, even))
    return uneven if uneven_loss < _CLEAR_WIN * even_loss else even


def _divergence(head: Any, exact: torch.Tensor, found: torch.Tensor) -> float:
    if head is None:
        return float((found.float() - exact.float()).square().sum())
    total = 0.0
    for states in zip(exact.split(64), found.split(64), strict=True):  # Logits are large.
        p, q = (head(x).double().log_softmax(dim=-1) for x in states)
        total += float((p.exp() * (p - q)).sum())
    return total
