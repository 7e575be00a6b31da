"""Installs large sets of Python packages with uv, which unpacks them several times as fast as pip."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from devtools.process import BUILD, exclusive, run

_FOLDER = BUILD / "downloads" / "uv"
_UV = _FOLDER / "bin" / "uv"


def install(step: str, python: Path, arguments: Sequence[str]) -> None:
    """Into the environment of `python`, which has pip."""
    with exclusive("uv"):
        if not _UV.exists():
            run("installing uv", [python, "-m", "pip", "install", "--quiet", "--upgrade", f"--target={_FOLDER}", "uv"])
    command: list[str | Path] = [_UV, "pip", "install", "--quiet", "--system-certs", "--python", python, *arguments]
    run(step, command, env=_settings_of_pip(python) | os.environ)


def _settings_of_pip(python: Path) -> dict[str, str]:
    """uv reads none of pip's configuration, which may name a mirror and its certificate."""
    names = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL", "cert": "SSL_CERT_FILE"}
    lines = subprocess.check_output([python, "-m", "pip", "config", "list"], text=True).splitlines()
    found = {key: value.strip("'").replace("\\n", " ") for key, _, value in (line.partition("=") for line in lines)}
    keys = {f"{section}.{key}": name for section in ("global", "install", ":env:") for key, name in names.items()}
    return {name: found[key] for key, name in keys.items() if key in found}
