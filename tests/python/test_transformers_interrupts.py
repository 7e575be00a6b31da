"""An interrupt leaves the plug-in's cache as it was before a step or after it, and threads take turns on a cache."""

import copy
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from plug_in_support import assert_same_generation, assert_same_logits, exact_cache, generate
from tiny_models import random_tokens, tiny_model

import longfold as lf
from longfold._turns import Turns

PACKAGE = str(Path(lf.__file__).parent)
TOKENS = random_tokens(2, 50)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def run_traced(call, interrupt_at=None, *, by_instruction=False):
    """The places in Longfold that `call` passes, in order, and the interrupt that was raised at one of them."""
    places = []

    def trace(frame, event, _):
        # Python ignores what is raised as it closes a generator expression, and those change nothing.
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name == "<genexpr>":
            return None
        frame.f_trace_opcodes = by_instruction
        if event in ("call", "line", "opcode"):
            places.append((frame.f_code, frame.f_lasti))
            if len(places) - 1 == interrupt_at:
                raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    with torch.no_grad():  # An interrupt may skip PyTorch's own clean-up.
        sys.settrace(trace)
        try:
            call()
        except KeyboardInterrupt as interrupt:
            return places, interrupt  # Its traceback keeps every frame alive, as in a notebook.
        finally:
            sys.settrace(earlier)
    return places, None


def first_and_last_visits(places):
    """The first visit to every line, and also the last to those that change a cache."""
    first = {place: index for index, place in reversed(list(enumerate(places)))}
    last = {
        place: index for index, place in enumerate(places) if Path(place[0].co_filename).stem in ("_batch", "_cache")
    }
    return sorted({*first.values(), *last.values()})


def assert_whole(model, cache, lengths):
    """Its pages hold what it says, and its turn is over. Returns a longer text, and its last logits."""
    length, contents = cache.get_seq_length(), cache._batch.contents
    assert length in lengths
    assert [row.length(1) for row in contents.rows] == [length] * len(contents.rows)
    tokens = torch.cat([contents.token_ids, TOKENS[:1, -2:].expand(len(contents.rows), -1)], dim=1)
    assert not cache._turns.is_mine
    return tokens, model(tokens[:, length:], past_key_values=cache).logits


def two_beams(model, cache):
    generate(model, TOKENS[:, :22], cache, max_new_tokens=2, num_beams=2)


CALLS = {
    "a token": ("llama", lambda model, cache: model(TOKENS[:, 20:21], past_key_values=cache), {20, 21}),
    "a chunk": ("qwen3.5", lambda model, cache: model(TOKENS[:, 20:40], past_key_values=cache), {20, 40}),
    "a crop": ("llama", lambda model, cache: cache.crop(-5), {20, 15}),
    "a selection": ("qwen3.5", lambda model, cache: cache.batch_select_indices(torch.tensor([1])), {20}),
    "beams": ("llama", two_beams, {20, 22}),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_each_line(name):
    architecture, call, lengths = CALLS[name]
    model = tiny_model(architecture)
    start, expected, seen = exact_cache(model), {}, set()
    model(TOKENS[:, :20], past_key_values=start)
    call(model, copy.deepcopy(start))  # A first call takes other paths.
    for index in first_and_last_visits(run_traced(partial(call, model, copy.deepcopy(start)))[0]):
        cache = copy.deepcopy(start)
        _, interrupt = run_traced(partial(call, model, cache), index)
        assert interrupt is not None
        seen.add(cache.get_seq_length())
        tokens, logits = assert_whole(model, cache, lengths)
        if (key := str(tokens.tolist())) not in expected:
            expected[key] = model(tokens).logits[:, -2:]
        assert_same_logits(logits, expected[key])
    assert seen == lengths


def test_a_second_interrupt_while_the_first_is_cleaned_up(monkeypatch):
    model = tiny_model()
    cache = exact_cache(model)
    model(TOKENS[:, :20], past_key_values=cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, model.model.norm.register_forward_pre_hook(interrupt):
        patch.setattr(lf.Sequence, "truncate", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(TOKENS[:, 21:22], past_key_values=cache)
    assert_same_logits(model(TOKENS[:, 20:], past_key_values=cache).logits, model(TOKENS).logits[:, 20:])


def test_an_interrupt_at_each_instruction_of_a_turn_ends_it():
    turns = Turns()
    for index in itertools.count():
        _, interrupt = run_traced(lambda: turns.take(int), index, by_instruction=True)
        assert not turns.is_mine
        if interrupt is None:
            break
    assert index > 20


def test_threads_take_turns_on_one_cache():
    model, prompts = tiny_model(), [torch.cat([TOKENS[:1], random_tokens(1, 5, seed)], dim=1) for seed in range(8)]
    expected, cache = [generate(model, prompt, max_new_tokens=4) for prompt in prompts], exact_cache(model)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: time.sleep(0.001)), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: generate(model, prompt, cache, max_new_tokens=4), prompts))
    for pair in zip(found, expected, strict=True):
        assert_same_generation(*pair)
