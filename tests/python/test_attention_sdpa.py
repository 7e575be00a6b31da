"""`attention` against PyTorch's scaled_dot_product_attention in float64, on drawn shapes, strides and options."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from kernel_bounds import KERNEL_BOUNDS

import longfold as lf

torch = pytest.importorskip("torch")
pytest.importorskip("ml_dtypes", reason="NumPy needs it for bfloat16, and PyTorch has no negative strides")

FLOATS = list(KERNEL_BOUNDS)
LAYOUTS = ["".join(axes) + "d" for letters in ("bhs", "hs") for axes in permutations(letters)]
# An output of a few elements can cancel to nearly nothing, and then its own norm is no measure of the rounding in it.
SMALLEST_NORM = 0.05

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow])


@dataclass(frozen=True)
class Kernel:
    """What selects a shader. The pairs are inclusive ranges, and `rows` is that of queries times heads per KV head."""

    q: str
    k: str
    v: str
    mask: str | None
    key_dim: tuple[int, int]
    value_dim: tuple[int, int]
    rows: tuple[int, int]


ANY_KERNEL = st.builds(
    Kernel,
    q=st.sampled_from(FLOATS),
    k=st.sampled_from([*FLOATS, "int8"]),
    v=st.sampled_from([*FLOATS, "int8"]),
    mask=st.sampled_from([None, "bool", *FLOATS]),
    key_dim=st.sampled_from([(1, 40), (64, 64), (65, 140), (570, 576)]),
    value_dim=st.sampled_from([(1, 40), (64, 64), (65, 140), (570, 576)]),
    rows=st.sampled_from([(1, 8), (9, 150)]),
)
# A software GPU takes seconds to compile each. Together they have every type, row tiling and alignment.
FEW_KERNELS = {
    "f32-decode": Kernel("float32", "float32", "float32", "float32", (17, 23), (1, 7), (1, 4)),
    "f16-prefill": Kernel("float16", "float16", "float16", "bool", (32, 32), (16, 16), (17, 100)),
    "bf16": Kernel("bfloat16", "bfloat16", "bfloat16", "bfloat16", (9, 15), (8, 8), (5, 8)),
    "int8": Kernel("float32", "int8", "int8", None, (16, 16), (9, 15), (9, 16)),
    "mixed": Kernel("float32", "float16", "bfloat16", "float16", (1, 7), (17, 23), (17, 100)),
}


@st.composite
def views(draw, array):
    """A view of the same shape, with its axes in any order in memory, and each packed, spread or reversed.

    NaN lies in the gaps of a float array. Its elements are those of `array`, unless an axis is broadcast.
    """
    if draw(st.booleans()):
        return np.ascontiguousarray(array)
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -2])) for _ in array.shape]
    margins = [draw(st.sampled_from([0, 0, 1])) for _ in array.shape]
    order = draw(st.permutations(range(array.ndim)))
    broadcast = draw(st.sampled_from([None, None, None, *range(array.ndim)]))
    note(f"view of {array.shape}: {steps=} {margins=} {order=} {broadcast=}")
    extents = [size * abs(step) + margin for size, step, margin in zip(array.shape, steps, margins, strict=True)]
    memory = np.full([extents[axis] for axis in order], 1 if array.dtype.kind in "bi" else np.nan, array.dtype)
    view = memory.transpose(np.argsort(order))[tuple(slice(margin, None) for margin in margins)]
    view = view[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view if broadcast is None else np.broadcast_to(view[(slice(None),) * broadcast + (slice(1),)], array.shape)


def elements(rng, shape, dtype):
    return (rng.integers(-128, 128, shape) if dtype == "int8" else rng.standard_normal(shape)).astype(dtype)


@st.composite
def masks(draw, rng, shape, dtype):
    shape = [draw(st.sampled_from([size, 1])) for size in shape][draw(st.integers(0, 3)) :]
    visible = rng.random(shape) < draw(st.sampled_from([0.7, 1.0, 0.05]))
    return draw(views(visible if dtype == "bool" else np.where(visible, rng.normal(size=shape), -np.inf).astype(dtype)))


@st.composite
def problems(draw, kernel):
    """q, k and v, and the options."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    layout = draw(st.sampled_from(LAYOUTS))
    batch = draw(st.integers(1, 3)) if "b" in layout else 1
    fewest_rows, most_rows = kernel.rows
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, min(most_rows, 7)))
    heads = kv_heads * group
    least_queries = -(-fewest_rows // group)
    queries = draw(st.integers(least_queries, max(least_queries, most_rows // group)))
    key_dim, value_dim = draw(st.integers(*kernel.key_dim)), draw(st.integers(*kernel.value_dim))
    most_keys = 1100 if key_dim + value_dim < 200 else 150
    keys = draw(st.integers(1, 150) | st.sampled_from([63, 64, 65, 128, 129]) | st.integers(130, most_keys))

    def operand(dtype, **sizes):
        return draw(views(elements(rng, [(sizes | {"b": batch})[axis] for axis in layout], dtype)))

    def channels(count, dim, low, high):
        shape = draw(st.sampled_from([(count, dim), (count * dim,), (dim,), (count, 1), (1,)]))
        return draw(views(rng.uniform(low, high, shape).astype(np.float32)))

    q = operand(kernel.q, h=heads, s=queries, d=key_dim)
    k = operand(kernel.k, h=kv_heads, s=keys, d=key_dim)
    v = operand(kernel.v, h=kv_heads, s=keys, d=value_dim)
    optional = {
        "causal": st.just(True),
        "scale": st.sampled_from([0.0, -0.125, 0.03, 0.25]),
        "window": st.integers(1, keys + 1),
        "softcap": st.sampled_from([0.5, 5.0, 50.0]),
        "sink_logits": st.lists(st.floats(-5, 8) | st.just(-np.inf), min_size=heads, max_size=heads),
        "kv_lengths": st.lists(st.integers(0, keys), min_size=batch, max_size=batch),
    }
    options = {"layout": layout} | draw(st.fixed_dictionaries({}, optional=optional))
    if kernel.mask:
        options["mask"] = draw(masks(rng, (batch, heads, queries, keys), kernel.mask))
    for side, count, dim in (("q", heads, key_dim), ("k", kv_heads, key_dim), ("v", kv_heads, value_dim)):
        if draw(st.booleans()):
            options[f"{side}_bias"] = channels(count, dim, -1, 1)
        if getattr(kernel, side) == "int8":
            options[f"{side}_scale"] = channels(count, dim, 0.005, 0.02)
        elif side != "q" and draw(st.booleans()):
            options[f"{side}_scale"] = channels(count, dim, -1.5, 1.5)
    return q, k, v, options


def as_bhsd(array, layout):
    """In float64. A log-sum-exp has no last axis, and neither has its `layout`."""
    if "b" not in layout:
        array, layout = array[None], "b" + layout
    order = [layout.index(axis) for axis in "bhsd" if axis in layout]
    return torch.from_numpy(array.astype(np.float64).transpose(order).copy())


def scaled_and_biased(x, side, options):
    def per_channel(name, default):
        values = torch.from_numpy(np.array(options.get(name, default), np.float64))
        heads, dim = x.shape[1], x.shape[3]
        return (values.reshape(heads, dim) if values.shape == (heads * dim,) else values.expand(heads, dim))[:, None]

    return x * per_channel(f"{side}_scale", 1) + per_channel(f"{side}_bias", 0)


def additive_mask(shape, options):
    batch, _, queries, keys = shape
    lengths = torch.tensor(options.get("kv_lengths", [keys] * batch)).reshape(batch, 1, 1, 1)
    age = lengths - queries + torch.arange(queries)[:, None] - torch.arange(keys)
    visible = (torch.arange(keys) < lengths) & (age < options.get("window", np.inf))
    if options.get("causal"):
        visible &= age >= 0
    given = options.get("mask", np.zeros(1))
    added = torch.from_numpy(np.where(given, 0, -np.inf) if given.dtype == bool else np.array(given, np.float64))
    return torch.where(visible, added, -np.inf).expand(shape)


def sdpa(q, k, v, options):
    """The output and log-sum-exp. SDPA gets the softcap in its mask, and the sink logits as one more key of zeros."""
    q, k, v = (
        scaled_and_biased(as_bhsd(x, options["layout"]), side, options) for side, x in {"q": q, "k": k, "v": v}.items()
    )
    batch, heads, queries, dim = q.shape
    scores = q @ k.repeat_interleave(heads // k.shape[1], dim=1).mT * options.get("scale", dim**-0.5)
    mask = additive_mask(scores.shape, options)
    if softcap := options.get("softcap"):
        mask = mask + softcap * torch.tanh(scores / softcap) - scores
    sinks = torch.tensor(options.get("sink_logits", [-np.inf] * heads), dtype=torch.float64)
    sinks = sinks.reshape(heads, 1, 1).expand(batch, heads, queries, 1)
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
    out = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, torch.cat([mask, sinks], dim=3), scale=options.get("scale"), enable_gqa=True
    )
    return out, torch.cat([scores + mask, sinks], dim=3).logsumexp(dim=3)


def assert_agrees(data, kernel, device):
    q, k, v, options = data.draw(problems(kernel))
    out, lse = lf.attention(q, k, v, **options, return_lse=True, device=device)
    assert (out.dtype, lse.dtype) == (q.dtype, np.float32)
    out, lse = as_bhsd(out, options["layout"]), as_bhsd(lse, options["layout"][:-1])
    want_out, want_lse = sdpa(q, k, v, options)
    assert out.shape == want_out.shape
    assert (out - want_out).norm() <= KERNEL_BOUNDS[kernel.q] * max(want_out.norm(), SMALLEST_NORM)
    assert not out[want_lse.isneginf()].any()
    torch.testing.assert_close(lse, want_lse, rtol=KERNEL_BOUNDS["float32"], atol=KERNEL_BOUNDS["float32"])


@settings(seeded, max_examples=400)
@given(st.data(), ANY_KERNEL)
def test_the_cpu_agrees(data, kernel):
    assert_agrees(data, kernel, "cpu")


@pytest.mark.parametrize("kernel", FEW_KERNELS.values(), ids=FEW_KERNELS)
@settings(seeded, max_examples=40)
@given(st.data())
def test_webgpu_agrees(kernel, data):
    assert_agrees(data, kernel, "webgpu")


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_is_causal_is_causal_over_as_many_keys_as_queries(device):
    """PyTorch lines the first query up with the first key."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(2, 2, tokens, 16, generator=generator) for tokens in (70, 100, 100))
    want = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)
    out = lf.attention(q, k, v, causal=True, kv_lengths=[70, 70], device=device)
    assert (out - want).norm() <= KERNEL_BOUNDS["float32"] * want.norm()
