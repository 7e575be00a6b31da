"""`Rope` and `token_ids` from Python. The C++ tests check what a basis learns."""

import numpy as np
import pytest
from array_kinds import normal, relative_error

import longfold as lf

# A row in bf16 leaves 0.002 of a token, and tq4 a tenth of that. A token without its row loses 0.09.
ALMOST_EXACT = 1e-3

# The large one-offs at every fourth place draw the learned rows, so the others are exact only through their ids.
IDS = np.where(np.arange(192) % 4, np.arange(192) // 64, np.arange(192) + 3)
FREQUENT = IDS < 3
X = normal(200, 2, 16)[IDS] * np.where(FREQUENT, 1, 4).astype(np.float32)[:, None, None]


def turned(x, frequencies, interleaved=False, factor=1):
    pairs = len(frequencies)
    first, second = (
        (np.s_[: 2 * pairs : 2], np.s_[1 : 2 * pairs : 2]) if interleaved else np.s_[:pairs, pairs : 2 * pairs]
    )
    z = factor * (x[..., first] + 1j * x[..., second]) * np.exp(1j * np.outer(range(len(x)), frequencies))[:, None]
    result = x.copy()
    result[..., first], result[..., second] = z.real, z.imag
    return result


def cold_cache(layers=1, **options):
    formats = {"keys": "basis-tq4", "values": "basis-tq4"}
    return lf.Cache(layers, 2, 16, hot_tokens=0, exact_prefix=0, device="cpu", **formats, **options)


def test_each_layer_undoes_its_own_rope():
    given = np.array([0.9, 0.31, 0.07])
    ropes_and_keys = [
        (None, X),
        (lf.Rope(), turned(X, 1e4 ** -(np.arange(8) / 8))),
        (lf.Rope(theta=50, rotary_dim=12, interleaved=True), turned(X, 50 ** -(np.arange(6) / 6), interleaved=True)),
        (lf.Rope(frequencies=given, attention_factor=1.25), turned(X, given, factor=1.25)),
    ]
    sequence = cold_cache(4, rope=[rope for rope, _ in ropes_and_keys]).sequence()
    for layer, (rope, k) in enumerate(ropes_and_keys):
        sequence.append(layer, k, X, token_ids=IDS)
        assert relative_error(sequence.read(layer)[0][FREQUENT], k[FREQUENT]) < ALMOST_EXACT, rope


@pytest.mark.parametrize(
    "store",
    [
        lambda _, s, ids: s.append(0, X, X, token_ids=ids),
        lambda _, s, ids: s.step(0, X, X, X, token_ids=ids),
        lambda cache, s, ids: cache.append(0, [s], X, X, counts=[192], token_ids=ids),
        lambda cache, s, ids: cache.step(0, [s], X, X, X, counts=[192], token_ids=ids),
    ],
    ids=["append", "step", "batch append", "batch step"],
)
def test_token_ids_reach_the_basis(store):
    def error(ids):
        cache = cold_cache()
        sequence = cache.sequence()
        store(cache, sequence, ids)
        return relative_error(sequence.read(0)[1][FREQUENT], X[FREQUENT])

    assert error(IDS) == error(IDS.tolist()) < ALMOST_EXACT < error(None)


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (IDS[:5], ValueError, "token_ids has 5 entries for 192 tokens"),
        ([], ValueError, "token_ids has 0 entries for 192 tokens"),
        (IDS - 1, ValueError, "token_ids holds -1"),
        (IDS / 2, TypeError, "each of token_ids must be an integer, not float"),
        (IDS[None], TypeError, "each of token_ids must be an integer, not list"),
        (7, TypeError, "token_ids must be a sequence of integers"),
    ],
)
def test_wrong_token_ids_are_refused(ids, error, message):
    sequence = cold_cache().sequence()
    with pytest.raises(error, match=message):
        sequence.append(0, X, X, token_ids=ids)
    assert sequence.length() == 0


@pytest.mark.parametrize(
    ("make_rope", "error", "message"),
    [
        (lambda: 1e4, TypeError, r"rope must be a longfold\.Rope, not float"),
        (lambda: [lf.Rope()] * 2, ValueError, "rope has 2 entries for 1 layers"),
        (lambda: lf.Rope(1e4), TypeError, "positional"),
        (lambda: lf.Rope(theta="1e4"), TypeError, "theta must be a number"),
        (lambda: lf.Rope(theta=np.ones(2)), TypeError, "theta must be a number"),
        (lambda: lf.Rope(frequencies="123"), TypeError, "frequencies must be a flat sequence of numbers"),
        (lambda: lf.Rope(rotary_dim=8.0), TypeError, "rotary_dim must be an integer"),
        (lambda: lf.Rope(frequencies=[]), ValueError, "frequencies is empty"),
        (lambda: lf.Rope(rotary_dim=18), ValueError, "head size of 16, not 18"),
        (lambda: lf.Rope(attention_factor=0), ValueError, "attention_factor must be positive"),
    ],
)
def test_a_wrong_rope_is_refused(make_rope, error, message):
    with pytest.raises(error, match=message):
        cold_cache(rope=make_rope())


def test_a_rope_is_a_value():
    assert {lf.Rope(frequencies=np.array([1, 0.5]))} == {lf.Rope(frequencies=[1, 0.5])}
