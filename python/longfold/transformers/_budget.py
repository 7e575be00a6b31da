"""Chooses each layer's formats, so that a cache does the least harm within a number of bytes."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from longfold._formats import Formats
from longfold._sizes import format_bytes
from longfold.transformers._recipe import Capacity, Recipe

_PLAIN = ("int8", "int4", "tq4", "tq3", "tq2")
_WITH_BASIS = ("basis-tq4", "basis-tq3", "basis-tq2", "basis-tq1")
_FAST_ON_CUDA = tuple(pair for pair in itertools.product(_PLAIN, _PLAIN) if pair[0] == "int8" or pair[1] != "int8")

Harms = dict[tuple[int, str, str], float]  # By layer, side and format. An exact format has no entry.


@dataclass(frozen=True)
class Budget:
    nbytes: int
    max_tokens: int
    keys_may_have_basis: bool
    head: object  # What turns the decoder's output into logits, if the model has that.


class Planner:
    def __init__(self, budget: Budget, recipe: Recipe, rows: int) -> None:
        """Raises ValueError if no formats fit."""
        self._budget = budget
        self._recipe = replace(recipe, capacity=Capacity(budget.max_tokens, rows))
        geometry, pages = recipe.geometry, recipe.make_pages()
        self._layers = geometry.paged_layers
        self._states_bytes = rows * geometry.state_bytes()
        self.choices: dict[int, dict[Formats, int]] = {}  # The bytes that each takes.
        known: dict[object, dict[Formats, int]] = {}
        for layer in self._layers:
            device = pages.device(layer)
            kind = geometry.heads[layer], device
            if kind not in known:
                known[kind] = self._bytes_of(layer, self._candidates(device.backend))
            self.choices[layer] = known[kind]
        least = self._states_bytes + sum(min(choices.values()) for choices in self.choices.values())
        if least > budget.nbytes:
            raise ValueError(
                f"a memory_budget of {format_bytes(budget.nbytes)} cannot hold {self._load()}; "
                f"the smallest that can is {least} bytes ({format_bytes(least, round_up=True)})"
            )

    def plan_freely(self, harms: Harms) -> Recipe:
        smallest = {layer: min(choices, key=choices.__getitem__) for layer, choices in self.choices.items()}
        return self._improve(smallest, harms, only_upwards=False)

    def plan_evenly(self, harms: Harms) -> Recipe | None:
        """The best pair of formats throughout, with what bytes remain spent on top. None if no pair fits all layers."""
        common = set.intersection(*(set(choices) for choices in self.choices.values()))
        plans = [dict.fromkeys(self._layers, formats) for formats in sorted(common, key=str)]
        plans = [plan for plan in plans if self._room_beside(plan) >= 0]
        best = min(plans, key=lambda plan: sum(sum(_harms_of(harms, *each)) for each in plan.items()), default=None)
        return None if best is None else self._improve(best, harms, only_upwards=True)

    def _improve(self, plan: dict[int, Formats], harms: Harms, *, only_upwards: bool) -> Recipe:
        """Each time, by the change that takes off the most harm for its bytes."""
        names = {layer: list(self.choices[layer]) for layer in plan}
        costs = {layer: np.array(list(self.choices[layer].values())) for layer in plan}
        losses = {layer: np.array([_harms_of(harms, layer, each) for each in names[layer]]) for layer in plan}

        def best_change(layer: int, room: int) -> tuple[float, int, int]:
            now = names[layer].index(plan[layer])
            more, less = costs[layer] - costs[layer][now], losses[layer][now] - losses[layer]
            is_allowed = more <= room
            if only_upwards:  # Between formats of one size the estimates are no better than chance.
                is_allowed &= (more > 0) & (less >= 0).all(axis=1)
            gains = np.where(is_allowed, less.sum(axis=1) / np.maximum(more, 1), 0)
            return gains.max(), layer, int(gains.argmax())

        while True:
            room = self._room_beside(plan)
            gain, layer, index = max(best_change(layer, room) for layer in plan)
            if gain <= 0:
                return replace(self._recipe, formats=tuple(plan.get(i, x) for i, x in enumerate(self._recipe.formats)))
            plan[layer] = names[layer][index]

    def _room_beside(self, plan: dict[int, Formats]) -> int:
        return self._budget.nbytes - self._states_bytes - sum(self.choices[layer][x] for layer, x in plan.items())

    def adopt(self, formats: tuple[Formats, ...]) -> Recipe | None:
        """The recipe with just these formats, if they fit."""
        recipe = replace(self._recipe, formats=formats)
        return recipe if self._max_bytes(recipe) <= self._budget.nbytes else None

    def describe(self, recipe: Recipe) -> str:
        groups = defaultdict(list)
        for layer in self._layers:
            groups[recipe.formats[layer]].append(str(layer))
        most, budget = format_bytes(self._max_bytes(recipe)), format_bytes(self._budget.nbytes)
        lines = [f"Longfold holds {self._load()} in at most {most} of {budget}, with keys/values in:"]
        lines += [
            f"  {formats!s:<20} layer{'s' * (len(each) > 1)} {', '.join(each)}" for formats, each in groups.items()
        ]
        return "\n".join(lines)

    def _load(self) -> str:
        assert self._recipe.capacity is not None
        tokens, rows = self._recipe.capacity.tokens, self._recipe.capacity.rows
        return f"{tokens:,} tokens" if rows == 1 else f"{rows} sequences of {tokens:,} tokens"

    def _max_bytes(self, recipe: Recipe) -> int:
        pages = recipe.make_pages()
        return self._states_bytes + sum(pages.max_bytes(layer) or 0 for layer in self._layers)

    def _candidates(self, backend: str) -> list[Formats]:
        keys = _PLAIN + _WITH_BASIS if self._budget.keys_may_have_basis else _PLAIN
        pairs = _FAST_ON_CUDA if backend == "cuda" else itertools.product(keys, _PLAIN + _WITH_BASIS)
        return [Formats(self._recipe.exact_format, self._recipe.exact_format), *itertools.starmap(Formats, pairs)]

    def _bytes_of(self, layer: int, candidates: list[Formats]) -> dict[Formats, int]:
        pages = self._recipe.variants_of(layer, candidates).make_pages()
        return {formats: pages.max_bytes(index) or 0 for index, formats in enumerate(candidates)}


def _harms_of(harms: Harms, layer: int, formats: Formats) -> tuple[float, float]:
    return harms.get((layer, "keys", formats.keys), 0), harms.get((layer, "values", formats.values), 0)
