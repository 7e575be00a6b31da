"""The last line of `longfold eval`: the smallest format that is safe for a model."""

from collections.abc import Sequence

from longfold.cli.output import stdout
from longfold.cli.scoreboard import Row

IN_CHUNKS = " in chunks"  # After a format's name, in the row for a prompt that is read through it.

_SAFE_DIVERGENCE = 0.01  # In nats. It raises the perplexity of the model's own text by 1%.
_SAFE_NEEDLE_LOSS = 1 / 16  # A needle that the model barely finds comes and goes with any rounding.


def smallest_safe(rows: Sequence[Row], formats: Sequence[str]) -> Row | None:
    """Of the rows with these names. The first row is that of Transformers' own cache."""
    by_name = {row["cache"]: row for row in rows}
    safe = [
        by_name[name]
        for name in formats
        if _is_safe(by_name[name], rows[0]) and _is_safe(by_name.get(name + IN_CHUNKS, rows[0]), rows[0])
    ]
    return min(safe, key=lambda row: (row["bytes_per_token"], row["kl_divergence"]), default=None)


def print_verdict(safest: Row | None, exact: Row) -> None:
    meaning = f"Safe means a KL divergence under {_SAFE_DIVERGENCE} on each text and over its whole interval"
    needles = "" if exact["needle_retrieval"] is None else ", and at most one needle in 16 lost"
    stdout.print(f"{meaning}{needles}.", style="dim", soft_wrap=True)
    if safest is None:
        verdict = "None of these formats is safe for this model. Try wider ones, as with --formats f16,int8,int8/int4."
    else:
        share = safest["bytes_per_token"] / exact["bytes_per_token"]
        verdict = (
            f"The smallest of these formats that is safe for this model is {safest['cache']}, "
            f"in {share:.0%} of the bytes of Transformers' cache."
        )
    stdout.print(verdict, style="bold", soft_wrap=True)


def _is_safe(row: Row, exact: Row) -> bool:
    worst: float = max(*row["kl_by_text"], *(row["kl_interval"] or [0]))
    lost: float = (exact["needle_retrieval"] or 0) - (row["needle_retrieval"] or 0)
    return worst < _SAFE_DIVERGENCE and lost <= _SAFE_NEEDLE_LOSS
