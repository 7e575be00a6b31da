"""A reader of saved sequences, written from docs/files.md and docs/formats.md with none of the library's code."""

import json

import ml_dtypes
import numpy as np
import xxhash
from safetensors import safe_open


def read_file(path):
    """The description and the tensors, whose checksums must hold."""
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    assert (metadata["format"], metadata["format_version"]) in [("longfold", "1"), ("longfold", "2")]
    assert xxhash.xxh3_64_hexdigest(metadata["sequence"].encode()) == metadata["sequence_checksum"]
    description = json.loads(metadata["sequence"])
    assert description["checksums"] == checksums_of(tensors)
    return description, tensors


def checksums_of(tensors):
    return {name: xxhash.xxh3_64_hexdigest(x.tobytes()) for name, x in tensors.items()}


def rotation(flips):
    dim = len(flips)
    n = dim & -dim
    block, within = np.divmod(np.arange(dim), n)
    angle = 2 * np.pi * np.outer(block, block) / (dim // n)
    signs = [[(-1) ** int(u & v).bit_count() for v in within] for u in within]
    mixing = (np.cos(angle) + np.sin(angle)) * signs / np.sqrt(dim)
    matrix = np.eye(dim)
    for turn in range(3):
        matrix = mixing @ np.diag(1 - 2 * (np.array(flips) >> turn & 1)) @ matrix
    return matrix


def decode_rows(rows, stages, means=0):
    if not stages:
        return 0
    stage, dim = stages[0], len(stages[0]["flips"])
    size = dim * stage["bits"] // 8
    bits = np.unpackbits(rows[..., :size], axis=-1, bitorder="little").reshape(*rows.shape[:-1], dim, stage["bits"])
    grid = np.array(stage["levels"]) - stage["levels"][-1] / 2
    scale = rows[..., size : size + 2].copy().view(ml_dtypes.bfloat16).astype(float)
    rotated = (
        scale * grid[bits @ 2 ** np.arange(stage["bits"])] + means + decode_rows(rows[..., size + 2 :], stages[1:])
    )
    return rotated @ rotation(stage["flips"])


def gains_of(packed, stages):
    """[pages, heads, dim], from [pages, heads, bytes]."""
    bits, step, highest = (4, 1, 9) if sum(stage["bits"] for stage in stages) >= 3 else (2, 3, 2)
    codes = np.unpackbits(packed, axis=-1, bitorder="little").reshape(*packed.shape[:2], -1, bits) @ 2 ** np.arange(
        bits
    )
    return 2.0 ** (step * np.where(codes > highest, codes - 2**bits, codes))


def turn_basis_rows(rows, rope, positions):
    if rope is None:
        return rows
    turning = rope["rotary_dim"] or 2 * len(rope["frequencies"]) or rows.shape[-1]
    frequencies = rope["frequencies"] or rope["theta"] ** (-np.arange(0, turning, 2) / turning)
    pairs = (rows[..., 0:turning:2] + 1j * rows[..., 1:turning:2]) * np.exp(1j * np.outer(positions, frequencies))[
        :, None
    ]
    parts = np.stack([pairs.real, pairs.imag], axis=-1 if rope["interleaved"] else -2)
    return np.concatenate([parts.reshape(*rows.shape[:-1], turning), rows[..., turning:]], axis=-1)


def decode_side(description, tensors, layer, side):
    """[tokens, heads, dim] in float64."""
    options, extent, stem = description["options"]["layers"][layer], description["layers"][layer], f"layers.{layer}"
    tiers = {tier: tensors[f"{stem}.{tier}.{side}"] for tier in ("prefix", "cold", "hot") if extent[tier]}
    if "cold" in tiers and (stages := description["codecs"][side].get(options[side])):
        means = tensors.get(f"{stem}.cold.{side}.means")
        means = 0 if means is None else means.astype(float).repeat(tensors[f"{stem}.cold.page_tokens"], axis=0)
        tiers["cold"] = decode_rows(tiers["cold"], stages, means)
        if (packed := tensors.get(f"{stem}.cold.{side}.gains")) is not None:
            tiers["cold"] *= gains_of(packed, stages).repeat(tensors[f"{stem}.cold.page_tokens"], axis=0)
        if options[side].startswith("basis-"):
            basis = tensors[f"{stem}.basis.{side}"].astype(float)
            rows = basis[np.arange(len(basis)), tensors[f"{stem}.cold.{side}.basis_rows"]]
            positions = extent["first_position"] + extent["prefix"] + np.arange(extent["cold"])
            tiers["cold"] += turn_basis_rows(rows, options["rope"] if side == "keys" else None, positions)
    return np.concatenate([x.astype(float) for x in tiers.values()])
