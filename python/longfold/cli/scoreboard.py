"""The table of caches that `longfold eval` and the demo print."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from longfold._evaluation.settings import Formats, Peer
from longfold.cli.output import CommandError, format_bytes, print_table, progress

if TYPE_CHECKING:
    from longfold._evaluation.comparison import Comparison

DEFAULT_FORMATS = "f16,int8,int4,tq4,tq3"

Row = dict[str, Any]  # As --json prints it.


def parse_formats(text: str) -> list[Formats]:
    return [Formats.parse(name) for name in text.split(",")]


def score_caches(
    comparison: "Comparison", scored_tokens: int, formats: Sequence[Formats], peers: Sequence[Peer], device: str
) -> list[Row]:
    with progress("Scoring Transformers' cache", scored_tokens) as advance:
        rows = [{"cache": "transformers", **asdict(comparison.score_transformers(advance))}]
    for pair in formats:
        with progress(f"Scoring {pair}", scored_tokens) as advance:
            rows.append({"cache": str(pair), **asdict(comparison.score_longfold(pair, device, advance))})
    for peer in peers:
        if package := peer.missing_package():
            rows.append({"cache": str(peer), "missing": package})
            continue
        with progress(f"Scoring {peer}", scored_tokens) as advance:
            try:
                rows.append({"cache": str(peer), **asdict(comparison.score_peer(peer, advance))})
            except (ImportError, RuntimeError, ValueError) as error:  # quanto, for one, compiles C++ as it starts.
                first_line = str(error).partition("\n")[0]
                raise CommandError(f"the peer {peer} failed: {first_line}") from error
    return rows


def print_scores(rows: Sequence[Row], *, model: str, dtype: str, tokens: int, scored_tokens: int) -> None:
    missing = dict.fromkeys(row["missing"] for row in rows if "missing" in row)
    print_table(
        ("Cache", "Bytes", "Decode tokens/s", "KL divergence", "Top-1 agreement"),
        map(_cells, rows),
        title=f"{model} in {dtype}, {tokens:,} tokens",
        caption=f"The last {scored_tokens:,} tokens are scored, against Transformers' own cache."
        + (f"\nFor the missing peers: pip install {' '.join(missing)}" if missing else ""),
    )


def _cells(row: Row) -> tuple[str, ...]:
    if "missing" in row:
        return row["cache"], "missing", "-", "-", "-"
    speed = row["decode_tokens_per_second"]
    return (
        row["cache"],
        format_bytes(row["cache_bytes"]),
        "-" if speed is None else f"{speed:.1f}",
        f"{row['kl_divergence']:.2e}" if row["kl_divergence"] else "0",
        f"{row['top1_agreement']:.1%}",
    )
