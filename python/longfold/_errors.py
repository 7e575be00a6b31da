"""The error of a file that cannot be loaded."""

from typing import Literal, TypeAlias

Cause: TypeAlias = Literal["foreign", "cut", "damaged", "newer", "mismatched"]


class FileError(ValueError):
    """A file that cannot be loaded, and the `cause`. What the operating system refuses is an `OSError` instead."""

    __module__ = "longfold"

    def __init__(self, message: str, cause: Cause) -> None:
        super().__init__(message, cause)
        self.cause = cause

    def __str__(self) -> str:
        return str(self.args[0])
