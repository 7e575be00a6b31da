"""Starts the `longfold` command. Its imports take a while, so Ctrl-C is provided for first."""

import os
import signal
import sys

_EXIT_INTERRUPTED = 128 + signal.SIGINT


def main() -> int:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:  # An import may swallow a KeyboardInterrupt, or raise another error.
        signal.signal(signal.SIGINT, lambda *_: os._exit(_EXIT_INTERRUPTED))
    from longfold import cli

    try:
        signal.signal(signal.SIGINT, handler)
        return cli.main()
    except KeyboardInterrupt:  # While the arguments are parsed.
        return _EXIT_INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
