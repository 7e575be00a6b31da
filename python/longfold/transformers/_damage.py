"""Measures what the formats do to each layer's attention, once, just before the first tokens are compressed."""

import warnings
from typing import TypeAlias

import torch

import longfold as lf
from longfold._cache import Scores
from longfold._formats import PAGE_TOKENS
from longfold.transformers._recipe import Recipe

SAMPLE_TOKENS = 512
_QUERIES = 16
# docs/budget.md shows what real models lose on either side of this.
_RUINOUS_ERROR = 0.4

Errors: TypeAlias = tuple[float | None, ...]  # By layer.


class QualityWarning(UserWarning):
    """A format changes a layer's attention so much that the model's answers are likely to suffer."""

    __module__ = "longfold.transformers"


class Measurement:
    """Of one forward pass. It takes the longest row, whose stored tokens are all still exact."""

    def __init__(
        self, recipe: Recipe, row: int, sequence: lf.Sequence, new_tokens: int, token_ids: torch.Tensor
    ) -> None:
        """`token_ids` are those of the row's stored and new tokens."""
        self._recipe, self._row, self._sequence, self._new_tokens = recipe, row, sequence, new_tokens
        self._errors: list[float | None] = [None] * recipe.geometry.layers
        self.token_ids = sample_of(recipe, token_ids)  # The errors depend on these tokens alone.

    def take(self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scores: Scores) -> None:
        """Before the layer stores them. Each is [rows, heads, columns, dim]."""
        if not self._recipe.compresses_what_it_sees(layer):
            self._errors[layer] = 0.0
            return
        held = self._sequence.length(layer)
        end = len(self.token_ids)
        end = max(end - end % PAGE_TOKENS, held + 1)
        q, k, v = (x[self._row, :, -self._new_tokens :][:, : end - held].transpose(0, 1) for x in (q, k, v))
        if held:
            stored = map(torch.from_numpy, self._sequence.read(layer))
            k, v = (torch.cat([old.to(new), new]) for old, new in zip(stored, (k, v), strict=True))
        scale, softcap, sink_logits = scores
        self._errors[layer] = self._sequence.cache.measure_error(
            layer,
            q[-_QUERIES:],
            k,
            v,
            token_ids=self.token_ids[end - len(k) : end].tolist() if self.token_ids.min() >= 0 else None,
            scale=scale,
            softcap=softcap,
            sink_logits=sink_logits if len(sink_logits) else None,
        )

    def finish(self) -> Errors:
        warn_of_ruin(self._recipe, tuple(self._errors))
        return tuple(self._errors)


def sample_of(recipe: Recipe, token_ids: torch.Tensor) -> torch.Tensor:
    """The start of a row that a measurement may read."""
    return token_ids[: max(SAMPLE_TOKENS, recipe.first_compression)].clone()


def warn_of_ruin(recipe: Recipe, errors: Errors) -> None:
    """Names the worst layer, if it is ruined."""
    ruined = {layer: error for layer, error in enumerate(errors) if error and error > _RUINOUS_ERROR}
    if not ruined:
        return
    worst = max(ruined, key=ruined.__getitem__)
    others = ", ".join(str(layer) for layer in ruined if layer != worst)
    remedy = (
        "read the text again with a larger memory_budget"
        if recipe.capacity
        else "take a wider format, for such layers alone if need be: keys= and values= take a list with one "
        "for each layer, and memory_budget= chooses them by measurement"
    )
    warnings.warn(
        f"{recipe.formats[worst]} changes the attention output of layer {worst} by {ruined[worst]:.0%}"
        f"{f', and these layers pass {_RUINOUS_ERROR:.0%} too: {others}' if others else ''}. "
        f"The model's answers are likely to suffer; {remedy}.",
        QualityWarning,
        stacklevel=1,
    )
