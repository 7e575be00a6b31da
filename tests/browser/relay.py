"""Runs the test program, and relays its WebGPU calls to a headless browser: relay.py BROWSER PROGRAM [ARGUMENTS]."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

# SwiftShader needs no GPU, and is the same on every machine.
BROWSER_FLAGS = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
SCRIPT = Path(__file__).resolve().with_name("page.js")


def relay(connection: socket.socket, page: Page) -> None:
    """Gathers calls until an empty line asks for an answer. Ends when the program does."""
    calls: list[str] = []
    with connection.makefile("rw", encoding="utf-8") as stream:
        while line := stream.readline():
            if line != "\n":
                calls.append(line)
                continue
            print(page.evaluate("calls => answer(calls)", calls), file=stream, flush=True)
            calls.clear()


def run_program(command: list[str], page: Page) -> int:
    ours, theirs = socket.socketpair()
    variables = os.environ | {"LONGFOLD_RELAY_SOCKET": str(theirs.fileno())}
    with subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()]) as program, ours:
        theirs.close()
        try:
            relay(ours, page)
        except BaseException:
            program.kill()
            raise
    return program.returncode


def main() -> int:
    executable, *command = sys.argv[1:]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=BROWSER_FLAGS)
        print(f"Chromium {browser.version}", flush=True)
        page = browser.new_page()
        page.goto(SCRIPT.as_uri())  # WebGPU needs a secure origin, which any file has and about:blank lacks.
        page.add_script_tag(path=SCRIPT)
        return run_program(command, page)


if __name__ == "__main__":
    sys.exit(main())
