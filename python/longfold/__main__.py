"""Starts the `longfold` command. Its imports take a while, so Ctrl-C is provided for first."""

import gc
import os
import signal
import sys

_EXIT_INTERRUPTED = 128 + signal.SIGINT
# At Python's default, importing PyTorch and Transformers goes through their million objects again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:  # An import may swallow a KeyboardInterrupt, or raise another error.
        signal.signal(signal.SIGINT, lambda *_: os._exit(_EXIT_INTERRUPTED))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from longfold import cli

    try:
        signal.signal(signal.SIGINT, handler)
        return cli.main()
    except KeyboardInterrupt:  # While the arguments are parsed.
        return _EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
