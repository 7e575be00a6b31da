"""`Codec` from Python. The C++ tests measure what the formats lose."""

import numpy as np
import pytest
from array_kinds import KINDS, as_kind, describe, normal, relative_error

import longfold as lf

# The bytes of a vector of 128 and its squared error, as docs/formats.md gives them.
DOCUMENTED = {
    "f16": (256, 4.3e-8),
    "bf16": (256, 2.8e-6),
    "int8": (130, 4.4e-5),
    "int4": (66, 0.0100),
    "tq4": (66, 0.0079),
    "tq3": (50, 0.0317),
    "tq2": (34, 0.114),
    "tq4-qjl": (68, 0.0180),
    "tq3-qjl": (52, 0.0648),
    "tq2-qjl": (36, 0.204),
}


@pytest.mark.parametrize("name", [name for name in lf.FORMATS if not name.startswith("basis-")])
def test_size_and_error_are_as_documented(name):
    size, squared_error = DOCUMENTED[name]
    x = np.random.default_rng(0).standard_normal((20_000, 128), np.float32)
    codec = lf.Codec(name, head_dim=128)
    codes = codec.encode(x)
    assert codec.bytes_per_vector == size
    assert codes.shape == (20_000, size)
    assert relative_error(codec.decode(codes), x) ** 2 == pytest.approx(squared_error, rel=0.02)


@pytest.mark.parametrize("strided", [False, True], ids=["packed", "strided"])
@pytest.mark.parametrize(("kind", "dtype"), KINDS)
def test_every_kind_of_array_gives_the_same_codes(kind, dtype, strided):
    x = normal(5, 3, 80)
    codec = lf.Codec("tq3", 80)
    codes = codec.encode(as_kind(x, kind, dtype, strided))
    decoded = codec.decode(codes)
    library = "torch" if kind == "torch" else "numpy"
    assert (describe(codes), describe(decoded)) == ((library, "uint8"), (library, "float32"))
    np.testing.assert_array_equal(np.asarray(codes), codec.encode(x))
    np.testing.assert_array_equal(np.asarray(decoded), codec.decode(codec.encode(x)))


@pytest.mark.parametrize("leading", [(), (0,), (1,), (2, 0, 3), (2, 3, 4)], ids=str)
def test_leading_axes_are_kept(leading):
    codec = lf.Codec("f16", 16)
    x = normal(*leading, 16)
    codes = codec.encode(x)
    assert codes.shape == (*leading, 32)
    np.testing.assert_array_equal(codec.decode(codes), x, strict=True)


def test_rows_are_independent():
    codec = lf.Codec("tq4-qjl", 64)
    x = normal(4200, 64)
    codes = codec.encode(x)
    np.testing.assert_array_equal(codec.encode(x[::-7]), codes[::-7])
    np.testing.assert_array_equal(codec.decode(codes[::-7]), codec.decode(codes)[::-7])


def test_the_seed_matters_and_repeats():
    first, again, other = (lf.Codec("int4", 64, seed=seed).encode(normal(4, 64)) for seed in (2**64 - 1, 2**64 - 1, 0))
    np.testing.assert_array_equal(first, again)
    assert (first != other).mean() > 0.8


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: lf.Codec("int5", 8), ValueError, "unknown format 'int5'"),
        (lambda _: lf.Codec("basis-tq4", 8), ValueError, "only a Cache can use it"),
        (lambda _: lf.Codec(4, 8), TypeError, "format must be a string"),
        (lambda _: lf.Codec("int4", 12), ValueError, "head_dim must be a multiple of 8"),
        (lambda _: lf.Codec("int4", 8.0), TypeError, "head_dim must be an integer"),
        (lambda _: lf.Codec("int4", 8, seed=-1), ValueError, "seed must not be negative"),
        (lambda codec: codec.encode([0.0] * 8), TypeError, "x must be a NumPy, PyTorch or DLPack array"),
        (lambda codec: codec.encode(np.zeros(8)), TypeError, "not float64"),
        (lambda codec: codec.encode(normal(8, 16)), ValueError, r"x has the shape \[8, 16\]"),
        (lambda codec: codec.encode(normal(2, 8) + np.nan), ValueError, r"x\[0, 0\] is NaN"),
        (lambda codec: codec.encode(normal(2, 8) + 3.4e38), ValueError, "beyond the range of int4"),
        (lambda codec: codec.decode(np.zeros(6, np.int8)), TypeError, "codes must be uint8"),
        (lambda codec: codec.decode(np.zeros(12, np.uint8)), ValueError, r"codes has the shape \[12\]"),
    ],
)
def test_wrong_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(lf.Codec("int4", 8))
