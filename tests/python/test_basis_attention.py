"""`basis_attention` from Python: its arrays, its options and its errors."""

import numpy as np
import pytest
from array_kinds import PlainDLPack, as_kind, describe, normal, relative_error
from float64_attention import attention
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf

RNG = np.random.default_rng(0)
Q, BASES = normal(9, 4, 16, seed=1), normal(2, 5, 2, 16, seed=2).astype(np.float16)
RESIDUALS = RNG.integers(-128, 128, (2, 40, 2, 16), np.int8)
K_SCALES = RNG.uniform(0.01, 0.03, (40, 2)).astype(np.float32)
INDEX = np.stack([RNG.integers(0, 5, 70), RNG.integers(0, 40, 70), RNG.permutation(70)], axis=1)


def attend(q=Q, index=INDEX, k_residuals=RESIDUALS[0], **options):
    return lf.basis_attention(q, BASES[0], k_residuals, BASES[1], RESIDUALS[1], index, **options)


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_every_option_matches_float64(device):
    b, j, p = INDEX[np.argsort(INDEX[:, 2])].T
    k = BASES[0, b] + K_SCALES[j, :, None].astype(np.float64) * RESIDUALS[0, j]
    turned = (k[..., :8] + 1j * k[..., 8:]) * 1.2 * np.exp(1j * p[:, None, None] * 500.0 ** (-np.arange(8) / 8))
    keys, values = np.concatenate([turned.real, turned.imag], axis=2), BASES[1, b] + RESIDUALS[1, j] / 127
    options = {"query_position": 50, "window": 30, "scale": 0.2, "softcap": 5.0, "sink_logits": np.arange(4.0)}
    rope = lf.Rope(theta=500, attention_factor=1.2)
    got = attend(k_scales=K_SCALES, rope=rope, return_lse=True, device=device, **options)
    for result, want in zip(got, attention(Q, keys, values, **options), strict=True):
        assert relative_error(result, want) <= KERNEL_BOUNDS["float32"]


def test_the_index_may_be_of_any_kind_and_the_result_follows_the_query():
    q = as_kind(Q, "torch", "bfloat16", strided=True)
    want = attend(causal=False)
    for index in (INDEX.tolist(), np.asfortranarray(INDEX, np.uint32), PlainDLPack(INDEX)):
        got = attend(q, index, causal=False)
        assert describe(got) == ("torch", "bfloat16")
        assert relative_error(got, want) <= KERNEL_BOUNDS["bfloat16"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"index": [[0, 0, 0], [0, 40, 1]]}, ValueError, r"index\[1\] has the residual row 40"),
        ({"index": INDEX.T}, ValueError, r"index must be \[tokens, 3\], not \[3, 70\]"),
        ({"index": INDEX / 2}, TypeError, "index must hold integers"),
        ({"k_residuals": BASES[0]}, ValueError, "k_residuals must be int8"),
        ({"v_scales": K_SCALES[:3]}, ValueError, "v_scales has the shape"),
        ({"rope": 1e4}, TypeError, "rope must be a longfold.Rope"),
    ],
)
def test_errors_name_their_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        attend(**arguments)
