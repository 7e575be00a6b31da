"""The error of a file that cannot be loaded, and the warning of a ruined layer."""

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


class QualityWarning(UserWarning):
    """A format changes a layer's attention so much that the model's answers are likely to suffer.

    `harm` says where and how much, and `remedy` what to ask of `enable` instead.
    """

    __module__ = "longfold.transformers"

    def __init__(self, harm: str, remedy: str) -> None:
        super().__init__(harm, remedy)
        self.harm, self.remedy = harm, remedy

    def __str__(self) -> str:
        return f"{self.harm}; {self.remedy}."
