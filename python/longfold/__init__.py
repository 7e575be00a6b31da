"""Long-context attention over compressed KV caches, and the gated delta rule, on CPUs and GPUs."""

import importlib
from typing import TYPE_CHECKING

# Not deferred: the library notes which process loaded it, to tell later that it has been forked.
from longfold import _core

__version__ = _core.__version__

if TYPE_CHECKING:
    from longfold._api import *  # noqa: F403
else:
    # The rest needs NumPy, which is slow to import, and the command must be ready for Ctrl-C before that.
    def __getattr__(name: str) -> object:
        if "__all__" not in globals() and (name == "__all__" or not name.startswith("_")):
            api = importlib.import_module("longfold._api")
            globals().update({each: getattr(api, each) for each in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module 'longfold' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
