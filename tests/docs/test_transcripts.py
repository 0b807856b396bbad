"""The output that the manual shows is real. `python -m tests.docs.generate` writes it anew.

A page's `console` blocks run in order in one folder. A path that no earlier command has made gets
a stand-in. A Python block that begins with `# sample.py` runs first.
"""

import contextlib
import io
import os
import re
import shlex
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from ckptreg.cli.main import main
from tests.docs import stand_ins
from tests.docs.pages import PAGES
from tests.support.other_models import ask_in_this_process

pytestmark = pytest.mark.slow

_BLOCK = re.compile(r"(?<=^```console\n).*?(?=^```$)", re.M | re.S)
_PROMPT = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.M)
_SECONDS = re.compile(r"\d+(\.\d+)?(?= s\b)")
_PROGRESS = re.compile(r"^(progress|testing): .*\n", re.M)  # only a slow machine prints it


def output_of(line, page, folder):
    """Run one command, which may end in `| head -N` or `| tail -N`."""
    line, _, cut = line.replace("\\\n", "").partition(" | ")
    program, *arguments = shlex.split(line, comments=True)
    if program == "ls":
        return "  ".join(sorted(os.listdir(arguments[-1]))) + "\n"
    assert program == "ckptreg", f"{page} has a command that the tests cannot run: {line}"
    stand_ins.make_inputs(str(page), arguments, folder)
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        main(arguments)
    text = _PROGRESS.sub("", printed.getvalue()).replace(f"{folder}/", "")
    lines = text.splitlines(keepends=True)
    if cut:
        end, count = cut.split(" -")
        lines = lines[: int(count)] if end == "head" else lines[-int(count) :]
    return "".join(lines)


def with_real_output(page, folder):
    def rerun(block):
        lines = _PROMPT.findall(block[0])
        return "".join(f"$ {line}\n{output_of(line, page, folder)}" for line in lines)

    with contextlib.chdir(folder), mock.patch.dict(os.environ, COLUMNS="110"):
        for block in page.blocks("python"):
            if block.startswith("# sample.py"):
                exec(block, {"__name__": "__main__"})
        with stand_ins.npz_plugin() if "npz" in page.text else contextlib.nullcontext():
            return _BLOCK.sub(rerun, page.text)


@pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if page.blocks("console")], ids=str)
def test_a_page_shows_what_its_commands_print(page, tmp_path, monkeypatch):
    ask_in_this_process(monkeypatch)
    assert _SECONDS.sub("0", with_real_output(page, tmp_path)) == _SECONDS.sub("0", page.text)


def rewrite(page):
    """Fill in a page's output, unless only the timings would change."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as scratch:
        ask_in_this_process(patch)
        text = with_real_output(page, Path(scratch).resolve())
    if _SECONDS.sub("0", text) != _SECONDS.sub("0", page.text):
        page.path.write_text(text)
