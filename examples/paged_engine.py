"""A continuous-batching loop over Longfold's paged operations, for one attention layer.

Requests share a prefix, read their own prompts in chunks, decode, and make room for the next. The engine owns all the
memory and the tables. Random vectors stand in for a model's, and every output is checked against float64.

    python examples/paged_engine.py [cpu|cuda]
"""

import sys
from dataclasses import dataclass, field

import torch

import longfold as lf

HEADS, KV_HEADS, DIM, PAGE = 8, 2, 128, lf.PagedKernels.PAGE_TOKENS
ROWS, ROW_PAGES, CHUNK = 4, 8, 96  # The batch's rows, a row's most pages, and its most new tokens in a step.
PAGES, SLOTS = 28, 3 * ROWS  # A chunk touches at most three pages, and only those need an exact copy.
PREFIX_PAGES, REQUESTS = 2, 12
MOST_ERROR = 0.25  # Four bits cost Gaussian keys and values about 0.15.


@dataclass
class Request:
    qkv: torch.Tensor  # [tokens, heads + 2 kv_heads, dim]: what a model would give for each of its tokens.
    prompt_tokens: int
    length: int = 0
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, device: str) -> None:
        self.device = device
        self.kernels = kernels = lf.PagedKernels(KV_HEADS, DIM, keys="int4", values="int4", device=device)
        self.pages = torch.empty(PAGES, KV_HEADS, kernels.head_bytes, dtype=torch.uint8, device=device)
        self.exact = torch.empty(SLOTS, KV_HEADS, kernels.exact_head_bytes, dtype=torch.uint8, device=device)
        size = kernels.workspace_bytes(heads=HEADS, rows=ROWS, row_pages=ROW_PAGES, queries=ROWS * CHUNK)
        self.workspace = torch.empty(size, dtype=torch.uint8, device=device)
        self.free_pages, self.free_slots = list(range(PAGES)), list(range(SLOTS))
        self.slots = [-1] * PAGES

    def step(self, running: list[Request]) -> float:
        """A chunk of each prompt that is unread, and a token for each other request. Returns the worst error."""
        counts = [max(min(request.prompt_tokens - request.length, CHUNK), 1) for request in running]
        new = torch.cat([each.qkv[each.length :][:count] for each, count in zip(running, counts, strict=True)])
        for request, count in zip(running, counts, strict=True):
            request.length += count
            while len(request.pages) * PAGE < request.length:
                request.pages.append(self.free_pages.pop())
                self.slots[request.pages[-1]] = self.free_slots.pop()

        table = [request.pages + [-1] * (ROW_PAGES - len(request.pages)) for request in running]
        lengths, starts = [request.length for request in running], [sum(counts[:i]) for i in range(len(counts) + 1)]
        *tables, slots = (
            torch.tensor(x, dtype=torch.int32, device=self.device) for x in (table, lengths, starts, self.slots)
        )
        batch = lf.PagedBatch(self.pages, *tables)._replace(exact_pages=self.exact, exact_slots=slots)
        q, k, v = new.to(self.device).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        out = q.new_empty(q.shape)
        self.kernels.store(batch, k, v)
        self.kernels.attend(batch, q, out, self.workspace, max_queries=max(counts))
        self.kernels.encode(batch)

        for request in running:  # A full page has its codes now.
            self.give_up_slots(request.pages[: request.length // PAGE])
        return max(map(error, running, out.cpu().split(counts)))

    def give_up_slots(self, pages: list[int]) -> None:
        for page in pages:
            if self.slots[page] != -1:
                self.free_slots.append(self.slots[page])
                self.slots[page] = -1

    def retire(self, request: Request) -> None:
        self.give_up_slots(request.pages)
        self.free_pages += request.pages[PREFIX_PAGES:]


def error(request: Request, out: torch.Tensor) -> float:
    """Of the outputs for the newest tokens, against attention in float64."""
    q, k, v = request.qkv[: request.length].double().transpose(0, 1).split([HEADS, KV_HEADS, KV_HEADS])
    is_seen = torch.ones(len(out), request.length, dtype=torch.bool).tril(request.length - len(out))
    want = torch.nn.functional.scaled_dot_product_attention(q[:, -len(out) :], k, v, is_seen, enable_gqa=True)
    return float(((out.transpose(0, 1) - want).norm() / want.norm()).nan_to_num(torch.inf))


def main(device: str = "cpu") -> None:
    torch.manual_seed(0)
    engine, shape = Engine(device), (HEADS + 2 * KV_HEADS, DIM)
    prefix = Request(torch.randn(PREFIX_PAGES * PAGE, *shape).half(), PREFIX_PAGES * PAGE)
    errors = []
    while prefix.length < prefix.prompt_tokens:
        errors.append(engine.step([prefix]))

    waiting, running = [], list[Request]()
    for prompt, answer in torch.randint(5, 120, (REQUESTS, 2)).tolist():
        qkv = torch.cat([prefix.qkv, torch.randn(2 * prompt + answer // 2, *shape).half()])
        waiting.append(Request(qkv, prefix.length + 2 * prompt, prefix.length, list(prefix.pages)))
    while waiting or running:
        while waiting and len(running) < ROWS:
            running.append(waiting.pop())
        errors.append(engine.step(running))
        for request in running:
            if request.length == len(request.qkv):
                engine.retire(request)
        running = [request for request in running if request.length < len(request.qkv)]

    if max(errors) > MOST_ERROR:
        sys.exit(f"an output is {max(errors):.3f} away from float64's")
    print(f"Served {REQUESTS} requests in {len(errors)} steps. The worst error against float64 is {max(errors):.3f}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
