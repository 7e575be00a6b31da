"""Times a model's `generate` with Transformers' caches and with Longfold's.

The contenders take short turns, so that a busy moment of the machine slows them all alike. Each is made to continue the
same text, whatever it predicts, so that their predictions can be compared.
"""

import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache

from longfold._bench.workload import WrongResultError
from longfold._evaluation.comparison import kl_divergence
from longfold.transformers import enable
from longfold.transformers._calls import Advance, cache_arguments

TURNS = 12
_TOKENS_A_TURN = 5  # The first is not timed: it also pays for starting `generate`.
NEW_TOKENS = 1 + TURNS * _TOKENS_A_TURN

_WARM_UP_TOKENS = 256
_MOST_READINGS = 7
_READING_SECONDS = 10  # Once the contenders have read the prompt for this long, they do not read it again.


@dataclass(frozen=True)
class GenerationTiming:
    name: str
    tokens: int  # Of the prompt.
    first_token_seconds: float
    tokens_per_second: float
    kl_divergence: float  # The mean of KL(DynamicCache ‖ this cache), in nats.


class _Contender:
    def __init__(self, name: str, model: Any, make_cache: Callable[[], Cache], *, is_exact: bool) -> None:
        self.name = name
        self.is_exact = is_exact
        self.logits: list[torch.Tensor] = []  # Of each token since the prompt.
        self.first_token_seconds: list[float] = []
        self.token_seconds: list[float] = []
        self._model = model
        self._make_cache = make_cache
        self._cache: Cache | None = None

    def warm_up(self, text: Sequence[int], prompt_tokens: int) -> None:
        self._start()
        self._generate(text, prompt_tokens, _TOKENS_A_TURN)

    def read_prompt(self, text: Sequence[int], prompt_tokens: int) -> None:
        self._start()
        self.first_token_seconds += self._generate(text, prompt_tokens, 1)

    def take_turn(self, text: Sequence[int], prompt_tokens: int) -> None:
        self.token_seconds += self._generate(text, prompt_tokens + len(self.logits), _TOKENS_A_TURN)[1:]

    def _start(self) -> None:
        self._cache, self.logits = self._make_cache(), []

    @torch.inference_mode()
    def _generate(self, text: Sequence[int], given: int, new: int) -> list[float]:
        """Continue the first `given` tokens of `text`, and return the seconds that each new one took."""
        assert self._cache is not None
        input_ids = torch.tensor([text[:given]])
        options = {"attention_mask": torch.ones_like(input_ids), **cache_arguments(self._model, self._cache)}

        def dictate(row: int, so_far: torch.Tensor) -> list[int]:
            clock.append(time.perf_counter())
            return [text[len(so_far)]]

        clock = [time.perf_counter()]
        output = self._model.generate(
            input_ids,
            max_new_tokens=new,
            prefix_allowed_tokens_fn=dictate,
            eos_token_id=None,
            do_sample=False,
            num_beams=1,
            cache_implementation=None,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        self.logits += [logits[0] for logits in output.logits]
        return [end - start for start, end in itertools.pairwise(clock)]


def time_generate(
    model: PreTrainedModel, text: Sequence[int], formats: Sequence[str], device: str, advance: Advance
) -> tuple[list[GenerationTiming], list[GenerationTiming]]:
    """Longfold's timings and Transformers'. All of `text` but its last `NEW_TOKENS` is the prompt.

    `advance` is told of each of the `TURNS`, and of the reading of the prompt before them.
    """
    prompt_tokens = len(text) - NEW_TOKENS
    # `enable` changes a model, so Longfold gets a twin on the same weights.
    twin = copy.deepcopy(model, {id(x): x for x in itertools.chain(model.parameters(), model.buffers())})
    ours = [
        _Contender(name, twin, partial(enable, twin, name, device=device), is_exact=name == "f16") for name in formats
    ]
    peers = [
        _Contender("DynamicCache", model, partial(DynamicCache, config=model.config), is_exact=True),
        _Contender("StaticCache", model, partial(StaticCache, model.config, max_cache_len=len(text)), is_exact=True),
    ]
    contenders = peers + ours
    for contender in contenders:
        contender.warm_up(text, min(prompt_tokens, _WARM_UP_TOKENS))

    until = time.perf_counter() + _READING_SECONDS
    for order in _orders(contenders, _MOST_READINGS):
        for contender in order:
            contender.read_prompt(text, prompt_tokens)
        if time.perf_counter() > until:
            break
    advance(1)
    for order in _orders(contenders, TURNS):
        for contender in order:
            contender.take_turn(text, prompt_tokens)
        advance(1)

    def timing(contender: _Contender) -> GenerationTiming:
        return GenerationTiming(
            contender.name,
            prompt_tokens,
            first_token_seconds=statistics.median(contender.first_token_seconds),
            tokens_per_second=1 / statistics.median(contender.token_seconds),
            kl_divergence=_checked_divergence(contender, peers[0], 1e-3 if model.dtype == torch.float32 else 5e-2),
        )

    return list(map(timing, ours)), list(map(timing, peers))


def _orders(contenders: list[_Contender], rounds: int) -> Iterator[list[_Contender]]:
    """Another contender opens each round."""
    for index in range(rounds):
        first = index % len(contenders)
        yield contenders[first:] + contenders[:first]


def _checked_divergence(contender: _Contender, reference: _Contender, bound: float) -> float:
    """A format that loses something is held to `bound` at the first token, which sees the whole prompt exact."""
    divergences = list(map(kl_divergence, reference.logits, contender.logits))
    mean = statistics.fmean(divergences)
    checked = mean if contender.is_exact else divergences[0]
    if not checked <= bound:
        raise WrongResultError(
            f"the predictions with {contender.name} are {checked:.2g} nats from those with {reference.name}, "
            f"beyond the bound of {bound:g}"
        )
    return mean
