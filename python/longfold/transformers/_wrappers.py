"""Stand-ins for the methods of one model. They are classes, not closures, so that a copied model gets its own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import torch

from longfold.transformers._active import parameter_names

_F = TypeVar("_F", bound=Callable[..., Any])


def uncompiled(function: _F) -> _F:
    """For bookkeeping within a model's forward pass, which torch.compile must run and not trace."""
    return cast(_F, torch.compiler.disable(function))


class MethodWrapper:
    method: ClassVar[str]

    def __init__(self, owner: Any) -> None:
        self.replaced = vars(owner).get(self.method)  # Another library's wrapper, if there is one.
        self.__name__, self.__doc__ = self.method, getattr(owner, self.method).__doc__
        bound = () if isinstance(inspect.getattr_static(type(owner), self.method), staticmethod) else (owner,)
        self.__wrapped__ = self.replaced or functools.partial(getattr(type(owner), self.method), *bound)

    @classmethod
    def is_outermost(cls, owner: Any) -> bool:
        return isinstance(vars(owner).get(cls.method), cls)

    @classmethod
    def is_installed(cls, owner: Any) -> bool:
        """Also under other libraries' wrappers, as far as those tell what they wrap."""
        outermost = vars(owner).get(cls.method)
        return isinstance(inspect.unwrap(outermost, stop=lambda each: isinstance(each, cls)), cls)

    @classmethod
    def install(cls, owner: Any, *arguments: Any) -> None:
        if not cls.is_installed(owner):
            vars(owner)[cls.method] = cls(owner, *arguments)

    @classmethod
    def uninstall(cls, owner: Any) -> None:
        """Under another library's wrapper it stays."""
        if cls.is_outermost(owner) and (replaced := vars(owner).pop(cls.method).replaced) is not None:
            vars(owner)[cls.method] = replaced


class ForwardWrapper(MethodWrapper):
    method = "forward"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.module = module
        self.parameter_names = list(parameter_names(module))

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameter_names, args, strict=False), **kwargs)
