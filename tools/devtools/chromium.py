"""Running tests/browser in headless Chromium."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from devtools import builds, environment
from devtools.process import ROOT, DevError, run

_TESTS = Path("tests") / "browser"
_PROGRAM = "longfold_browser_tests"


def run_tests(arguments: Sequence[str]) -> None:
    browser = _find_browser()
    builds.build_release(_PROGRAM)
    relay = ROOT / _TESTS / "relay.py"
    run("the browser tests", [environment.PYTHON, relay, browser, builds.RELEASE_TREE / _TESTS / _PROGRAM, *arguments])


def _find_browser() -> str:
    names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else ["chromium", "chromium-browser", "google-chrome"]
    for name in names:
        if path := shutil.which(name):
            return path
    raise DevError(f"no {names[0]} found; install it (on Debian, `apt-get install chromium`) or name one in CHROMIUM")
