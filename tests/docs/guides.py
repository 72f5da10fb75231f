"""Reads a page of the manual as its reader follows it: saves its files, and runs its commands.

A `python` or `yaml` block whose first line is a comment with a file's name is that file. In a `console` block, a line
that starts with `$ ` is a command, and the lines below it are part of what it prints. `sh` blocks are not run, since
they need a GPU or a cluster, or only show a command's form.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.runs import ROOT

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_FILE_NAME = re.compile(r"# (\S+\.(?:py|yaml))\n")
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
_NUMBER = re.compile(r"\d[\d,.]*(?:e[+-]\d+)?")


@dataclass
class File:
    name: str
    text: str


@dataclass
class Command:
    line: str
    shown: list[str]

    def run(self, folder):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(
            ["bash", "-o", "pipefail", "-c", self.line],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )


def steps_of(page):
    for language, text in _BLOCK.findall((ROOT / "docs" / page).read_text()):
        named = _FILE_NAME.match(text)
        if named:
            yield File(named[1], text)
        elif language == "console":
            _, *parts = _COMMAND.split(text)
            for line, shown in zip(parts[::2], parts[1::2], strict=True):
                yield Command(line, shown.splitlines())


def _wording(text):
    """Figures differ between machines, and the page may break a long line."""
    return " ".join(_NUMBER.sub("#", text).split())


def follow(page, folder):
    for step in steps_of(page):
        if isinstance(step, File):
            Path(folder, step.name).write_text(step.text)
            continue
        done = step.run(folder)
        fails = any(line.startswith("Error") for line in step.shown)
        assert (done.returncode != 0) == fails, f"{step.line}\n{done.stdout}"
        if "generate" in step.line:  # a sample is another on each machine
            continue
        rest = _wording(done.stdout)
        for piece in (piece for line in step.shown for piece in _wording(line).split("...")):
            assert piece.strip() in rest, f"{step.line} does not print {piece!r} there:\n{done.stdout}"
            rest = rest.partition(piece.strip())[2] if piece.strip() else rest
