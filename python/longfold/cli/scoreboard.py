"""The table of caches that `longfold eval` and the demo print."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from longfold._evaluation.settings import LayerFormats, Peer
from longfold._sizes import format_bytes
from longfold.cli.output import CommandError, print_table, progress

if TYPE_CHECKING:
    from longfold._evaluation.comparison import Comparison

DEFAULT_FORMATS = "f16,int8,int4,tq4,tq3"

Row = dict[str, Any]  # As --json prints it.

_SHOW: dict[str, Callable[[Any], str]] = {
    "cache_bytes": format_bytes,
    "bytes_per_token": "{:,.0f}".format,
    "decode_tokens_per_second": "{:.1f}".format,
    "perplexity": "{:,.3f}".format,
    "kl_divergence": lambda nats: f"{nats:.2e}" if nats else "0",
    "top1_agreement": "{:.1%}".format,
    "needle_retrieval": "{:.0%}".format,
}


def parse_formats(text: str) -> list[LayerFormats]:
    return [LayerFormats.parse(name) for name in text.split(",")]


def score_caches(
    comparison: "Comparison", formats: Mapping[str, LayerFormats], peers: Sequence[Peer], device: str
) -> list[Row]:
    with progress("Scoring Transformers' cache", comparison.tokens_fed) as advance:
        rows = [{"cache": "transformers", **asdict(comparison.score_transformers(advance))}]
    for name, each in formats.items():
        with progress(f"Scoring {name}", comparison.tokens_fed) as advance:
            rows.append({"cache": name, **asdict(comparison.score_longfold(each, device, advance))})
    for peer in peers:
        if package := peer.missing_package():
            rows.append({"cache": str(peer), "missing": package})
            continue
        with progress(f"Scoring {peer}", comparison.tokens_fed) as advance:
            try:
                rows.append({"cache": str(peer), **asdict(comparison.score_peer(peer, advance))})
            except (ImportError, RuntimeError, ValueError) as error:  # quanto, for one, compiles C++ as it starts.
                first_line = str(error).partition("\n")[0]
                raise CommandError(f"the peer {peer} failed: {first_line}") from error
    return rows


def describe(setting: Mapping[str, Any]) -> str:
    return "{model} in {dtype}, {tokens:,} tokens".format_map(setting)


def print_scores(rows: Sequence[Row], setting: Mapping[str, Any], columns: Mapping[str, str]) -> None:
    """`columns` maps fields to their headings."""
    caption = [
        f"The last {setting['scored_tokens']:,} tokens are scored, against Transformers' own cache.",
        f"At least {int(100 * setting['cold_share'])}% of each one's context is in the cold tier.",
    ]
    if needles := setting.get("needles"):
        caption.append(f"Needles: of {needles} facts planted in the cold tier, the share retrieved exactly.")
    if missing := dict.fromkeys(row["missing"] for row in rows if "missing" in row):
        caption.append(f"For the missing peers: pip install {' '.join(missing)}")
    print_table(
        ("Cache", *columns.values()),
        [_cells(row, columns) for row in rows],
        title=describe(setting),
        caption="\n".join(caption),
    )


def _cells(row: Row, fields: Iterable[str]) -> list[str]:
    cells = ["-" if row.get(field) is None else _SHOW[field](row[field]) for field in fields]
    return [row["cache"], "missing" if "missing" in row else cells[0], *cells[1:]]
