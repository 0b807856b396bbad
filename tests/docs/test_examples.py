"""The manual's examples run, and its links lead somewhere."""

import ast
import inspect
import re

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import ckptreg
from ckptreg.cli.main import parser_of
from tests.docs import stand_ins
from tests.docs.pages import PAGES, ROOT, Page
from tests.docs.stand_ins import EXAMPLE
from tests.support.other_models import ask_in_this_process

pytestmark = pytest.mark.slow

COMMANDS = [command for page in PAGES for command in page.commands]
# What a synopsis calls a value, where the parser would refuse the word.
PLACEHOLDERS = {"X": "0.1", "N": "2"}
# It needs FSDP1 on several ranks, as tests/interop/test_live_ranks.py has it.
NEEDS_RANKS = "FSDP.state_dict_type"


def needs_a_cluster_or_a_store(command):
    return command.launcher or any(a == "ray" or "://" in a for a in command.arguments)


RUNNABLE = [c for c in COMMANDS if not (c.is_synopsis or needs_a_cluster_or_a_store(c))]


def test_the_examples_are_found():
    """A change in how pages are written must not leave these tests with nothing to do."""
    lines = [line for page in PAGES for line in page.text.splitlines()]
    looks_like = re.compile(
        r"\s*(\$ )?(.* -m )?ckptreg (convert|average|inspect|check|diff|digest|formats|families"
        r"|selftest|completion)\b"
    )
    assert len(COMMANDS) == sum(bool(looks_like.match(line)) and "`" not in line for line in lines)
    assert sum(len(page.blocks("python")) for page in PAGES) == lines.count("```python")
    assert len(RUNNABLE) > len(COMMANDS) / 2


@pytest.mark.parametrize("command", [c for c in COMMANDS if c not in RUNNABLE], ids=str)
def test_a_command_parses(command):
    words = [word.strip("[]") for word in command.arguments]
    arguments = [PLACEHOLDERS.get(word, word) for word in words]
    given = parser_of(arguments[0]).parse(arguments[1:])
    assert given.json == ("--json" in arguments)


@pytest.mark.parametrize("command", [c for c in RUNNABLE if not c.has_output], ids=str)
def test_a_command_runs(command, cli, tmp_path, monkeypatch):
    verb, *arguments = command.arguments
    ask_in_this_process(monkeypatch)
    stand_ins.make_inputs(command.page, command.arguments, tmp_path)
    monkeypatch.chdir(tmp_path)
    with stand_ins.npz_plugin():
        result = cli(*command.arguments)
    assert result.code == 0, result.err
    if verb == "convert" and {"--dry-run", "-n"}.isdisjoint(arguments):
        assert (tmp_path / arguments[1]).exists()


def quoted_from_the_example(block):
    return block in "".join(file.read_text() for file in sorted(EXAMPLE.glob("*.*")))


def test_the_tutorial_shows_the_example_whole():
    blocks = Page.named("plugins.md").blocks("python", "toml")
    shown = {
        line for block in filter(quoted_from_the_example, blocks) for line in block.split("\n")
    }
    for name in "pyproject.toml", "ckptreg_npz.py", "test_npz.py":
        assert not {*(EXAMPLE / name).read_text().split("\n")} - shown


@pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if page.blocks("python")], ids=str)
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    """In order and in one namespace, which starts with what a trainer would have at hand."""
    monkeypatch.chdir(tmp_path)
    for name in "run/step_900", "names.json":
        stand_ins.make(str(page), name, tmp_path)
    names = {"ckptreg": ckptreg, "a": "run/step_900", "b": "run/step_900", **stand_ins.job()}
    names |= {"dcp": dcp, "get_state_dict": get_state_dict, "set_state_dict": set_state_dict}
    for block in page.blocks("python"):
        if NEEDS_RANKS in block:
            assert_calls_fit(block)
        else:
            exec(compile(block, str(page.path), "exec"), names)


def assert_calls_fit(block):
    calls = [node for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Call)]
    ours = [call for call in calls if ast.unparse(call.func).startswith("ckptreg.")]
    assert ours
    for call in ours:
        signature = inspect.signature(getattr(ckptreg, call.func.attr))
        signature.bind(*call.args, **{keyword.arg: keyword.value for keyword in call.keywords})


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_resolve(page):
    for link in page.links:
        file, _, anchor = link.partition("#")
        target = page.path.parent / file if file else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors, link


def test_every_page_is_in_the_index_and_the_navigation():
    index = Page.named("index.md")
    pages = {index.link_to(page) for page in PAGES[1:]}
    assert not pages - {"index.md", *index.links}
    navigation = re.findall(r"^ +- .* (\S+\.md)$", (ROOT / ".mkdocs.yml").read_text(), re.M)
    assert sorted(navigation) == sorted(pages)
