"""The vLLM plug-in's exact pool under a random scheduler. It needs no vLLM.

A token is a number that stands for all the text up to it. The layers move these numbers as the paged operations move
keys, so a stale, lost or foreign token is found at once.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from longfold.vllm._pool import ExactPool, PoolPlan, SlotTables, Workspace
from longfold.vllm._slots import NO_SLOT, ExactSlots, Reach

PAGE, LAYERS, PAGES, REQUESTS, STEP_TOKENS = 64, 2, 70, 4, 400
CPU = torch.device("cpu")


@dataclass
class Request:
    name: str
    text: np.ndarray
    prompt: int
    length: int  # Of the tokens that were accepted.
    hit: int
    pages: list[int]
    doubtful: int = 0  # Rejected drafts that the scheduler has not heard of yet.
    is_new: bool = True
    freed: set[int] = field(default_factory=set)


class Engine:
    def __init__(self, seed, drafts, ahead, window):
        self.random = np.random.default_rng(seed)
        self.drafts, self.ahead, self.window = drafts, ahead, window
        plan = PoolPlan(LAYERS, PAGE * 8, 0, STEP_TOKENS, Reach(ahead=ahead))
        pool = ExactPool(plan, REQUESTS, CPU)
        self.exact = [pool.view(layer, 1, PAGE * 8)[:, 0].numpy().view(np.int64) for layer in range(LAYERS)]
        self.codes = np.zeros((LAYERS, PAGES, PAGE), np.int64)
        self.slots, self.tables = ExactSlots(pool.slots, plan.reach, 1), SlotTables(pool, PAGES, CPU)
        self.tables.clear(1)
        self.free, self.users, self.cached = list(range(1, PAGES)), Counter(), {}
        self.running, self.seen = [], Counter()

    def admit(self):
        """Texts begin in one of a few ways."""
        shared, prompt = self.random.integers(0, 500), int(self.random.integers(1, 700))
        text = np.arange(prompt + 150) + (self.random.integers(5, 1 << 30) << 12)
        text[:shared] = np.arange(len(text))[:shared] + (self.random.integers(1, 4) << 12)
        pages = []
        while (len(pages) + 1) * PAGE < prompt and (page := self.cached.get(text[len(pages) * PAGE + PAGE - 1])):
            pages.append(self.use(page))
        self.seen["hits"] += bool(pages)
        self.seen["requests"] += 1
        hit = len(pages) * PAGE
        self.running.append(Request(str(self.seen["requests"]), text, prompt, hit, hit, pages))

    def use(self, page):
        self.users[page] += 1
        self.free = [other for other in self.free if other != page]
        return page

    def release(self, request, indices):
        for index in set(indices) - request.freed:
            request.freed.add(index)
            self.users[request.pages[index]] -= 1
            if self.users[request.pages[index]] == 0:
                self.free.insert(self.random.integers(len(self.free) + 1), request.pages[index])

    def step(self):
        for request in list(self.running):
            if request.length > len(request.text) - 10 or self.random.random() < 0.03:  # Or cancelled, or preempted.
                self.release(request, range(len(request.pages)))
                self.slots.finish(request.name)
                self.running.remove(request)
        while len(self.running) < REQUESTS:
            self.admit()
        batch, budget = [], STEP_TOKENS
        for request in self.running:
            unread = request.prompt - request.length
            count = min(unread, budget, self.random.integers(1, STEP_TOKENS)) if unread > 0 else 1 + self.drafts
            if 0 < count <= budget and (request.is_new or self.random.random() < 0.8):  # Some sit a step out.
                self.schedule(request, count)
                batch.append((request, count))
                budget -= count
        self.tables.apply(self.slots.end_step())
        self.run(batch)

    def schedule(self, request, count):
        if self.window:
            self.release(request, range((request.length - self.window) // PAGE))
        begin, new = request.length + request.doubtful, []
        while (len(request.pages) + len(new)) * PAGE < begin + count + self.ahead:
            new.append(self.use(self.free[0]))
        self.cached = {token: page for token, page in self.cached.items() if page not in new}
        request.pages += new
        if request.is_new:
            self.slots.start(request.name, list(request.pages))
        else:
            self.slots.extend(request.name, new)
        request.is_new = False
        self.slots.write(request.name, begin, begin + count)

    def run(self, batch):
        rows = []
        for request, count in batch:
            accepted = count if request.length < request.prompt else self.random.integers(1, count + 1)
            tokens = np.concatenate([request.text[: request.length + accepted], np.full(count - accepted, -1)])
            rows.append((request, request.length, tokens))
            request.length, request.doubtful = request.length + accepted, count - accepted
        for layer in range(LAYERS):
            self.layer(layer, rows, self.tables.with_passing.numpy(), True)
        # A draft model goes on after the other layers have run.
        ahead = [(request, len(tokens), np.append(tokens, [-2] * self.ahead)) for request, _, tokens in rows]
        self.layer(0, ahead, self.tables.lasting.numpy(), False)
        for request, _, _ in rows:
            for index in set(range(request.length // PAGE)) - request.freed:
                self.cached.setdefault(request.text[index * PAGE + PAGE - 1], request.pages[index])

    def layer(self, layer, rows, slots, sees_its_chunk):
        codes, exact = self.codes[layer], self.exact[layer]
        for request, begin, tokens in rows:
            for start in range(begin // PAGE * PAGE, len(tokens) if begin < len(tokens) else 0, PAGE):
                page, first = request.pages[start // PAGE], max(begin - start, 0)
                assert slots[page] != NO_SLOT
                new = tokens[start + first : start + PAGE] * (layer + 1)
                exact[slots[page], first : first + len(new)] = new
                if start + PAGE <= len(tokens):
                    codes[page] = exact[slots[page]]
        for request, begin, tokens in rows:
            for index in set(range(-(-len(tokens) // PAGE))) - request.freed:
                page, wanted = request.pages[index], tokens[index * PAGE :][:PAGE] * (layer + 1)
                found = codes[page] if slots[page] == NO_SLOT else exact[slots[page]]
                assert np.array_equal(found[: len(wanted)], wanted)
                self.seen["reads of codes"] += slots[page] == NO_SLOT
                is_newest = (index + 1) * PAGE > len(tokens) + self.drafts - 128
                if (
                    index == 0 or is_newest or (sees_its_chunk and index >= begin // PAGE)
                ) and index * PAGE >= request.hit:
                    assert slots[page] != NO_SLOT


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("drafts", "ahead", "window"), [(0, 0, None), (0, 0, 100), (5, 0, None), (7, 7, 200)])
def test_every_query_sees_its_own_tokens(seed, drafts, ahead, window):
    engine = Engine(seed, drafts, ahead, window)
    for _ in range(1000):
        engine.step()
    assert engine.seen["hits"] > 20
    assert engine.seen["reads of codes"] > 300


def write(slots, request, pages, begin, end):
    slots.start(request, pages)
    slots.write(request, begin, end)
    return slots.end_step().slots


def test_first_pages_outlast_the_others():
    slots = ExactSlots(Reach().slots(1, 64), Reach(), 1)
    first = write(slots, "a", [1, 2, 3], 0, 192)
    slots.finish("a")
    assert write(slots, "b", [4, 5, 6], 0, 192).keys() == {2, 3, 4, 5, 6}
    slots.finish("b")
    assert first[1] not in write(slots, "c", [1, 7, 8], 64, 192).values()


def test_a_page_that_the_engine_copies_into_loses_its_slot():
    slots = ExactSlots(9, Reach(), 1)
    write(slots, "a", [1, 2], 0, 128)
    slots.finish("a")
    slots.forget([1, 2])
    changes = write(slots, "b", [1, 2], 64, 70)
    assert changes[1] == NO_SLOT != changes[2]


def test_a_stream_of_input_keeps_its_partly_filled_page():
    slots = ExactSlots(9, Reach(), 1)
    write(slots, "a", [1, 2], 0, 100)
    assert write(slots, "a", [1, 2, 3], 100, 150).keys() == {3}


def test_a_plan_is_shared_only_within_a_pass():
    workspace = Workspace(0, CPU)
    calls = [(0, "a"), (1, "a"), (2, "b"), (3, "a"), (4, "a"), (0, "a"), (0, "a"), (1, "a")]
    assert [index for index, call in enumerate(calls) if workspace.follows(*call)] == [1, 4, 7]


def test_the_default_number_of_requests():
    llama_8b = PoolPlan(layers=32, unit_bytes=256 << 10, workspace_bytes=0, step_tokens=8192, reach=Reach())
    for gib, share in ((60, 0.1), (24, 0.1), (2, 1 / 3)):
        requests = llama_8b.requests_within(gib << 30, 1024)
        assert llama_8b.pool_bytes(requests) <= share * (gib << 30) < llama_8b.pool_bytes(requests + 1)
    assert llama_8b.requests_within(6 << 30, 1024) == 32
    assert llama_8b.requests_within(60 << 30, 16) == 16
