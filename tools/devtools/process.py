"""Running the steps of a command: one at a time, only when stale, and with one clear line when they fail."""

import fcntl
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"


class DevError(Exception):
    """A failure whose message says all that the user needs, so that it is shown without a traceback."""


def announce(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run(
    step: str,
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    output: Literal["stdout", "stderr", "on_failure"] = "stdout",
) -> None:
    """Runs a command in the repository's root. Set-up steps keep off stdout, which belongs to the user's command."""
    stdout = {"stdout": None, "stderr": sys.stderr.fileno(), "on_failure": subprocess.PIPE}[output]
    stderr = subprocess.STDOUT if output == "on_failure" else None
    try:
        result = subprocess.run(command, cwd=ROOT, env=env, stdout=stdout, stderr=stderr, check=False)
    except OSError as error:
        raise DevError(f"{step} failed: cannot run {command[0]}: {error.strerror}") from error
    if result.returncode != 0:
        if result.stdout:
            sys.stderr.write(result.stdout.decode(errors="replace"))
        raise DevError(f"{step} failed")


@contextmanager
def exclusive(name: str) -> Iterator[None]:
    """Keeps two `./dev` commands from changing the same thing at once: neither pip nor ninja guards against that."""
    BUILD.mkdir(exist_ok=True)
    with (BUILD / f".{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            announce(f"Waiting for another ./dev to finish with {name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@dataclass(frozen=True)
class Receipt:
    """Remembers the inputs with which a slow step last succeeded."""

    path: Path
    inputs: Sequence[str]

    def is_current(self) -> bool:
        return self.path.exists() and self.path.read_text().splitlines() == list(self.inputs)

    def write(self) -> None:
        self.path.write_text("\n".join(self.inputs))
