"""Random histories of append, step, fork and truncate, against plain arrays of the tokens that were given."""

from dataclasses import dataclass

import numpy as np
from array_kinds import normal, relative_error
from float64_attention import attention
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import longfold as lf

DIM = 32
KERNEL_BOUND = 2e-3
INT8_LOSS = 0.02  # Of one token.

counts = st.integers(1, 150) | st.sampled_from([1, 63, 64, 65])
choices = st.integers(0, 1000)


@dataclass
class Branch:
    sequence: lf.Sequence
    given: np.ndarray  # [keys and values, tokens, 1, DIM]

    @property
    def length(self):
        return self.given.shape[1]


class Histories(RuleBasedStateMachine):
    @initialize(
        name=st.sampled_from(["f16", "int8"]),
        hot_tokens=st.sampled_from([0, 5, 70]),
        exact_prefix=st.sampled_from([0, 4, 70]),
        window=st.sampled_from([None, 1, 40]),
    )
    def start(self, name, hot_tokens, exact_prefix, window):
        tiers = {"hot_tokens": hot_tokens, "exact_prefix": exact_prefix}
        self.cache = lf.Cache(1, 1, DIM, keys=name, values=name, window=window, device="cpu", **tiers)
        self.window = window
        self.loss = 0 if name == "f16" else INT8_LOSS
        self.branches = [Branch(self.cache.sequence(), normal(2, 0, 1, DIM))]
        self.chunks = 0

    def pick(self, choice):
        return self.branches[choice % len(self.branches)]

    def extend(self, branch, count):
        self.chunks += 1
        chunk = normal(2, count, 1, DIM, seed=self.chunks)
        branch.given = np.concatenate([branch.given, chunk], axis=1)
        return chunk

    @rule(choice=choices, count=counts)
    def append(self, choice, count):
        branch = self.pick(choice)
        branch.sequence.append(0, *self.extend(branch, count))

    @rule(choice=choices, count=counts)
    def step(self, choice, count):
        branch = self.pick(choice)
        q, chunk = normal(count, 2, DIM), self.extend(branch, count)
        seen = np.concatenate([branch.sequence.read(0), chunk], axis=1)
        want = attention(q, *seen, window=self.window)[0]
        assert relative_error(branch.sequence.step(0, q, *chunk), want) <= KERNEL_BOUND

    @rule(choice=choices)
    def fork(self, choice):
        branch = self.pick(choice)
        self.branches.append(Branch(branch.sequence.fork(), branch.given))

    @precondition(lambda self: len(self.branches) > 1)
    @rule(choice=choices)
    def drop(self, choice):
        del self.branches[choice % len(self.branches)]

    @rule(choice=choices, count=counts)
    def truncate(self, choice, count):
        branch = self.pick(choice)
        length = max(branch.length - count, 0)
        dropped = branch.length - len(branch.sequence.read(0)[0])
        is_refused = length > 0 and dropped > 0 and length + 1 - self.window < dropped
        try:
            branch.sequence.truncate(length)
        except ValueError:
            assert is_refused
        else:
            assert not is_refused
            branch.given = branch.given[:, :length]

    @invariant()
    def each_branch_holds_its_own_tokens(self):
        for branch in self.branches:
            assert branch.sequence.length() == branch.length
            stored = np.stack(branch.sequence.read(0))
            assert stored.shape[1] >= min(branch.length, (self.window or np.inf) - 1)
            given = branch.given[:, branch.length - stored.shape[1] :]
            assert np.all(np.linalg.norm(stored - given, axis=-1) <= self.loss * np.linalg.norm(given, axis=-1))

    def teardown(self):
        if hasattr(self, "cache"):
            self.branches.clear()
            assert self.cache.nbytes == 0


TestHistories = Histories.TestCase
TestHistories.settings = settings(
    max_examples=60, stateful_step_count=25, deadline=None, derandomize=True, database=None
)
