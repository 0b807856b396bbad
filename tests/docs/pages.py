"""The manual, taken apart: its code blocks, command lines, links and headings."""

import os
import re
import shlex
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

ROOT = Path(__file__).parents[2]

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
_INDENTED = re.compile(r"(?<=\n\n)(?: {4}.*\n)+")
_COMMAND = re.compile(r"(?P<prompt>\$ )?(?P<launcher>.* -m )?ckptreg (?P<arguments>.*)")


def anchor_of(heading):
    """Make a heading's anchor as GitHub does."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@dataclass(frozen=True)
class Command:
    page: str
    arguments: tuple[str, ...]
    launcher: str | None
    has_output: bool

    @property
    def is_synopsis(self):
        return any(argument.startswith("[") for argument in self.arguments)

    def __str__(self):
        return f"{self.page}: {' '.join(self.arguments)}"


@dataclass(frozen=True)
class Page:
    path: Path

    @classmethod
    def named(cls, name):
        """Find a page by its file name, in whichever folder it lies."""
        (path,) = ROOT.glob(f"docs/**/{name}")
        return cls(path)

    def link_to(self, other):
        return os.path.relpath(other.path, self.path.parent)

    @cached_property
    def text(self):
        return self.path.read_text()

    @cached_property
    def prose(self):
        return _FENCED.sub("", self.text)

    def blocks(self, *languages):
        found = _FENCED.findall(self.text)
        return [textwrap.dedent(code) for _, language, code in found if language in languages]

    @property
    def commands(self):
        text = "".join([*self.blocks("sh", "console", ""), *_INDENTED.findall(self.prose)])
        matches = (
            _COMMAND.fullmatch(line.strip()) for line in text.replace("\\\n", "").split("\n")
        )
        return [
            Command(
                str(self),
                tuple(shlex.split(m["arguments"], comments=True)),
                m["launcher"],
                bool(m["prompt"]),
            )
            for m in filter(None, matches)
        ]

    @property
    def links(self):
        targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", self.prose))
        return [target for target in targets if "://" not in target]

    @property
    def anchors(self):
        headings = re.findall(r"^#+ (.*)", self.prose, re.M)
        return set(map(anchor_of, headings))

    def __str__(self):
        folder = "formats/" if self.path.parent.name == "formats" else ""
        return folder + self.path.stem


PAGES = [Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]]
