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


def type_name(text: str) -> str:
    """Longfold's name for a type, which may be given by PyTorch's."""
    return {long: short for short, long in WEIGHT_TYPES.items()}.get(text.removeprefix("torch."), text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that runs a model over documents."""
    parser.add_argument("--encoding", help="of the text files (default: told from their bytes)")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name or a folder (default: %(default)s)")
    parser.add_argument(
        "--dtype",
        type=type_name,
        choices=["auto", *WEIGHT_TYPES],
        default="auto",
        help="of the model's weights (default: the checkpoint's own where that is fast, and otherwise f32)",
    )
    add_device_argument(parser, "of the cache, and for cuda of the model too")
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


def add_device_argument(parser: argparse.ArgumentParser, meaning: str = "of the cache") -> None:
    parser.add_argument(
        "--device", default="auto", help=f"{meaning}: auto, or a device from `longfold devices` (default: %(default)s)"
    )


def check_device(device: str) -> None:
    """Raise now, not after the weights have loaded, if `device` is unknown or absent."""
    lf.Cache(layers=1, kv_heads=1, head_dim=64, device=device)
