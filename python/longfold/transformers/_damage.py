"""What the formats do to each layer's attention over all the text, and the warning of a ruined layer."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch

import longfold as lf
from longfold._errors import QualityWarning
from longfold.transformers._backlog import Backlog
from longfold.transformers._marks import UNKNOWN
from longfold.transformers._recipe import Recipe

# docs/budget.md shows what real models lose on either side of this.
_RUINOUS_ERROR = 0.5

Errors: TypeAlias = list[float | None]  # By layer.


class Finding:
    """The errors of one stretch of a row. Those from a GPU travel to the host while the model goes on."""

    def __init__(self, start: int, token_ids: torch.Tensor | None, errors: Mapping[int, torch.Tensor]) -> None:
        """The stretch begins at column `start`. Without `token_ids`, nobody knows what was measured."""
        self.start, self.token_ids = start, token_ids
        by_device: defaultdict[torch.device, list[int]] = defaultdict(list)
        for layer, error in errors.items():
            by_device[error.device].append(layer)
        self._errors: dict[int, float] = {}
        self._copies = [
            (layers, torch.stack([errors[layer] for layer in layers]).to("cpu", non_blocking=True))
            for layers in by_device.values()
        ]
        self._arrivals = [torch.cuda.current_stream(each).record_event() for each in by_device if each.type == "cuda"]

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._arrivals)

    def errors(self) -> dict[int, float]:
        """By layer. This waits until they have arrived."""
        if copies := self._copies:
            for event in self._arrivals:
                if not event.query():
                    event.synchronize()
            self._errors = {layer: e for layers, x in copies for layer, e in zip(layers, x.tolist(), strict=True)}
            self._copies, self._arrivals = [], []
        return self._errors

    def is_of(self, row: torch.Tensor) -> bool:
        """Whether a row of token ids still has the tokens that were measured."""
        if self.token_ids is None:
            return False
        held = row[self.start :][: len(self.token_ids)]
        return len(held) == len(self.token_ids) and bool(((held == self.token_ids) | (held == UNKNOWN)).all())


@dataclass(frozen=True)
class Damage:
    """What has been measured since a cache was last empty. A change makes a new value."""

    findings: tuple[Finding, ...] = ()  # In the order of the text.
    backlog: Backlog = field(default_factory=Backlog)  # The tokens after those.
    has_compressed: bool = False  # Until then the findings are of what is to come, and nobody is told of them.
    judged: int = 0  # So many of the findings have had their chance to warn.
    scratch: lf.Cache | None = None  # It compresses every page, and holds one stretch at a time.

    @classmethod
    def saved(cls, errors: Errors | None, token_ids: torch.Tensor | None) -> "Damage":
        """What a file has kept of a row with these ids."""
        if errors is None:
            return cls()
        known = {layer: torch.tensor(e, dtype=torch.float64) for layer, e in enumerate(errors) if e is not None}
        return cls((Finding(0, token_ids, known),), has_compressed=True)

    def errors(self, recipe: Recipe) -> Errors:
        """Each layer's worst."""
        errors: Errors = [None] * recipe.geometry.layers
        if self.has_compressed:
            worst = _worst(self.findings)
            for layer in recipe.geometry.paged_layers:
                errors[layer] = worst.get(layer) if layer in recipe.lossy_layers else 0.0
        return errors

    def errors_to_save(self, recipe: Recipe, row: torch.Tensor) -> Errors | None:
        """Without those that were measured on tokens which have since been cropped, or on another row."""
        own = tuple(finding for finding in self.findings if finding.is_of(row))
        return replace(self, findings=own).errors(recipe) if own and self.has_compressed else None

    def truncated(self, length: int, dropped: int) -> "Damage":
        """For a cache that keeps `length` columns. A stretch counts while any of it is left."""
        findings = tuple(finding for finding in self.findings if finding.start < length)
        backlog = self.backlog.without_last(dropped)
        return replace(self, findings=findings, backlog=backlog, judged=min(self.judged, len(findings)))

    def after_warning(self, recipe: Recipe) -> "Damage":
        """Warns of the first findings that show a ruined layer, and of no later ones. It waits for none."""
        earlier, new = self.findings[: self.judged], self.findings[self.judged :]
        if not (new and self.has_compressed and all(finding.has_arrived() for finding in new)):
            return self
        if (ruined := _ruined(new)) and not any(_ruined([finding]) for finding in earlier):
            warnings.warn(_complaint(recipe, ruined), stacklevel=1)
        return replace(self, judged=len(self.findings))


def _worst(findings: Iterable[Finding]) -> dict[int, float]:
    worst: dict[int, float] = {}
    for finding in findings:
        for layer, error in finding.errors().items():
            worst[layer] = max(error, worst.get(layer, 0.0))
    return worst


def _ruined(findings: Iterable[Finding]) -> dict[int, float]:
    return {layer: error for layer, error in _worst(findings).items() if error > _RUINOUS_ERROR}


def _complaint(recipe: Recipe, ruined: dict[int, float]) -> QualityWarning:
    worst = max(ruined, key=ruined.__getitem__)
    others = ", ".join(str(layer) for layer in ruined if layer != worst)
    remedy = (
        "read the text again with a larger memory_budget"
        if recipe.capacity
        else "take a wider format, for such layers alone if need be: keys= and values= take a list with one "
        "for each layer, and memory_budget= chooses them by measurement"
    )
    harm = (
        f"{recipe.formats[worst]} changes the attention output of layer {worst} by {ruined[worst]:.0%}"
        f"{f', and these layers pass {_RUINOUS_ERROR:.0%} too: {others}' if others else ''}. "
        "The model's answers are likely to suffer"
    )
    return QualityWarning(harm, remedy)
