"""Which pages have an exact copy. It is worked out on the host from what the scheduler has sent, once a step.

A slot belongs to a physical page, not to a request. Every write to a page goes through its slot if it has one, so a
copy is never stale: whoever is given the page next writes it from its first token on. A page is encoded in each step
that writes its last token, so its codes follow a rejected draft too, and a full page may lose its slot at any time.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from longfold._formats import PAGE_TOKENS

NO_SLOT = -1
NEWEST_TOKENS = 128  # As in a `Cache` with default options.


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Reach(NamedTuple):
    """The tokens around the end of a request that are kept exact."""

    behind: int = NEWEST_TOKENS  # At least as many as rejected drafts can take back.
    ahead: int = 0  # What a draft model writes past the end.

    def slots(self, requests: int, step_tokens: int) -> int:
        """The most slots that so many requests can hold at once, with slot 0, which is nobody's."""
        first_and_newest = 1 + _pages_for(self.behind + self.ahead - 1) + 1
        # A chunk that is longer than the reach also holds the partly filled page in which it begins.
        long_chunks = min(requests, step_tokens // (self.behind + 1))
        return 1 + requests * first_and_newest + long_chunks


class Changes(NamedTuple):
    """What a step changes."""

    slots: dict[int, int]  # By page: its new slot, or `NO_SLOT`.
    passing: list[int]  # Pages without a slot that this step writes whole.


@dataclass(slots=True)
class _Request:
    pages: list[int]
    newest: range | None = None  # Indices into `pages`.
    held: set[int] = field(default_factory=set)


class ExactSlots:
    """The slots of the layers that share one block table.

    A request holds its first page and its newest ones. A page that nobody holds keeps its slot until another page needs
    it, so that a prefix hit finds it. Pages below `null_pages` stand for no page, and are left alone.
    """

    def __init__(self, slots: int, reach: Reach, null_pages: int) -> None:
        self._reach = reach
        self._null_pages = null_pages
        self._requests: dict[str, _Request] = {}
        self._holders = Counter[int]()
        self._slot_of: dict[int, int] = {}
        self._free = list(range(slots - 1, 0, -1))
        # Pages with a slot and no holder, oldest first. The dictionaries are ordered sets.
        self._aged: dict[int, None] = {}  # Only the first queries of this step's chunk still gain from these.
        self._idle: dict[int, None] = {}
        self._idle_first: dict[int, None] = {}  # Attention dwells on first pages, so they are the last to go.
        self._completed: list[int] = []  # Held for this step only.
        self._changes = Changes({}, [])

    def start(self, request: str, pages: list[int]) -> None:
        """A request that is known already, as a stream of input is, goes on with these pages."""
        known = self._requests.get(request)
        self._requests[request] = _Request(pages, held=known.held if known else set())

    def extend(self, request: str, pages: list[int]) -> None:
        self._requests[request].pages += pages

    def finish(self, request: str) -> None:
        """Also for a request that was preempted, or never started."""
        if known := self._requests.pop(request, None):
            for page in known.held:
                self._let_go(page, self._idle_first if page == known.pages[0] else self._idle)

    def forget(self, pages: Iterable[int]) -> None:
        """For pages whose codes the engine has overwritten by a copy."""
        for page in pages:
            if page in self._slot_of:
                self._free.append(self._take_slot(page))

    def write(self, request: str, begin: int, end: int) -> None:
        """The step writes these positions. While drafts are being checked, both may be too high."""
        known = self._requests[request]
        pages, (behind, ahead) = known.pages, self._reach
        newest = range(max(end - behind, 0) // PAGE_TOKENS, min(_pages_for(end + ahead), len(pages)))
        if newest == known.newest:
            return
        wanted = {pages[index] for index in (0, *newest) if pages[index] >= self._null_pages}
        for page in known.held - wanted:
            if page == pages[begin // PAGE_TOKENS]:
                self._completed.append(page)
            else:
                self._let_go(page, self._aged)
        for page in wanted - known.held:
            self._holders[page] += 1
            self._wake(page)
        known.newest, known.held = newest, wanted

        # Only a page that is written from its first token on can be given a slot.
        for page in pages[_pages_for(begin) : newest.stop]:
            if page not in self._holders:
                self.forget([page])
                self._changes.passing.append(page)
            elif page not in self._slot_of:
                self._slot_of[page] = self._changes.slots[page] = self._spare_slot()

    def end_step(self) -> Changes:
        """Returns the changes since the last call. What only this step needed is given up in the next one's."""
        changes, self._changes = self._changes, Changes({}, [])
        for page in self._completed:
            self._let_go(page, self._aged)
        self._completed.clear()
        self.forget(list(self._aged))
        return changes

    def _let_go(self, page: int, queue: dict[int, None]) -> None:
        self._holders[page] -= 1
        if self._holders[page] == 0:
            del self._holders[page]
            if page in self._slot_of:
                queue[page] = None

    def _wake(self, page: int) -> None:
        for queue in (self._aged, self._idle, self._idle_first):
            queue.pop(page, None)

    def _take_slot(self, page: int) -> int:
        self._wake(page)
        self._changes.slots[page] = NO_SLOT
        return self._slot_of.pop(page)

    def _spare_slot(self) -> int:
        if self._free:
            return self._free.pop()
        for queue in (self._idle, self._aged, self._idle_first):
            if queue:
                return self._take_slot(next(iter(queue)))
        raise RuntimeError(
            f"{len(self._requests)} requests are running, which is more than the exact pool was made for"
        )
