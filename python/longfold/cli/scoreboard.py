"""The table of caches that `longfold eval` and the demo print."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from longfold._evaluation.scores import Score, summarize
from longfold._evaluation.settings import LayerFormats, Peer, Trial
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
    "perplexity": "{:#.4g}".format,
    "kl_divergence": lambda nats: f"{nats:.2e}" if nats else "0",
    "top1_agreement": "{:.1%}".format,
    "needle_retrieval": "{:.0%}".format,
}


def parse_formats(text: str) -> list[LayerFormats]:
    return [LayerFormats.parse(name) for name in text.split(",")]


def score_caches(
    comparisons: Iterable["Comparison"], trials: Mapping[str, Trial], peers: Sequence[Peer], device: str
) -> list[Row]:
    """`comparisons` has one for each text. Each is let go before the next is taken, since it holds much memory."""
    missing = {str(peer): package for peer in peers if (package := peer.missing_package())}
    scores: dict[str, list[Score]] = {name: [] for name in ("transformers", *trials, *map(str, peers))}
    for comparison in comparisons:
        with progress("Scoring Transformers' cache", comparison.tokens_fed()) as advance:
            scores["transformers"].append(comparison.score_transformers(advance))
        for name, trial in trials.items():
            with progress(f"Scoring {name}", comparison.tokens_fed(trial)) as advance:
                scores[name].append(comparison.score_longfold(trial, device, advance))
        for peer in dict.fromkeys(peer for peer in peers if str(peer) not in missing):
            with progress(f"Scoring {peer}", comparison.tokens_fed()) as advance:
                try:
                    scores[str(peer)].append(comparison.score_peer(peer, advance))
                except (ImportError, RuntimeError, ValueError) as error:  # quanto, for one, compiles C++ as it starts.
                    first_line = str(error).partition("\n")[0]
                    raise CommandError(f"the peer {peer} failed: {first_line}") from error
        del comparison
    return [{"cache": name, **(summarize(own) if own else {"missing": missing[name]})} for name, own in scores.items()]


def describe(setting: Mapping[str, Any]) -> str:
    count = len(setting.get("texts", ()))
    texts = f"{count} texts of up to " if count > 1 else ""
    return f"{setting['model']} in {setting['dtype']}, {texts}{setting['tokens']:,} tokens"


def print_scores(rows: Sequence[Row], setting: Mapping[str, Any], columns: Mapping[str, str]) -> None:
    """`columns` maps fields to their headings."""
    caption = [
        f"The last {setting['scored_tokens']:,} tokens of each text are scored, against Transformers' own cache.",
        "The ± of a KL divergence is about how far its 95% interval reaches.",
        f"At least {int(100 * setting['cold_share'])}% of each scored token's context is compressed.",
    ]
    if needles := setting.get("needles"):
        caption.append(f"Needles is the share that the model repeats of {needles} facts in the compressed text.")
    if missing := dict.fromkeys(row["missing"] for row in rows if "missing" in row):
        caption.append(f"For the missing peers: pip install {' '.join(missing)}")
    print_table(
        ("Cache", *columns.values()),
        [_cells(row, columns) for row in rows],
        title=describe(setting),
        caption="\n".join(caption),
    )


def _cells(row: Row, fields: Iterable[str]) -> list[str]:
    cells = {field: "-" if row.get(field) is None else _SHOW[field](row[field]) for field in fields}
    if row.get("kl_interval") and row["kl_divergence"] > 0:
        low, high = row["kl_interval"]
        cells["kl_divergence"] += f"±{(high - low) / 2 / row['kl_divergence']:.0%}".rjust(5)
    first, *others = cells.values()
    return [row["cache"], "missing" if "missing" in row else first, *others]
