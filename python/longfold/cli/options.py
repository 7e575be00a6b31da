"""Arguments that several commands share."""

import argparse
from collections.abc import Callable
from typing import TypeVar

import longfold as lf
from longfold._formats import Tiers
from longfold._sizes import parse_bytes

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHT_TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}  # PyTorch's names for Longfold's.

_T = TypeVar("_T")


def parsed_by(parse: Callable[[str], _T]) -> Callable[[str], _T]:
    """An argparse type that shows the message of `parse`'s ValueError, which argparse would drop."""

    def convert(text: str) -> _T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def at_least(minimum: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {minimum}, not {text!r}")
        return int(text)

    return convert


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that runs a model over a text file."""
    parser.add_argument("--encoding", help="of FILE (default: UTF-8, UTF-16, UTF-32 or cp1252, told from its bytes)")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    parser.add_argument(
        "--dtype",
        type=lambda name: WEIGHT_TYPES.get(name, name),
        choices=list(WEIGHT_TYPES.values()),
        default="float32",
        help="of the model's weights; also as f32, bf16 and f16 (default: %(default)s)",
    )
    add_device_argument(parser)
    parser.add_argument(
        "--hot-tokens",
        type=at_least(0),
        default=Tiers.hot_tokens,
        metavar="N",
        help="keep the newest N tokens exact (default: %(default)s)",
    )
    parser.add_argument(
        "--exact-prefix",
        type=at_least(0),
        default=Tiers.exact_prefix,
        metavar="N",
        help="keep the first N tokens exact, and the rest of their 64-token page (default: %(default)s)",
    )


def add_budget_argument(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument("--memory-budget", type=parsed_by(parse_bytes), metavar="SIZE", help=f"{meaning}, as in 200MB")


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="auto, or a device from `longfold devices` (default: %(default)s)"
    )


def check_device(device: str) -> None:
    """Raise now, not after the weights have loaded, if `device` is unknown or absent."""
    lf.Cache(layers=1, kv_heads=1, head_dim=64, device=device)
