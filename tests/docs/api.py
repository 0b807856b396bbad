"""The manual's API reference, made from signatures and docstrings.

Signatures are taken from the source, because `inspect` spells them differently in each Python.
"""

import ast
import inspect
import re
import sys
import textwrap
from functools import cache
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name

import attrs

from tests.docs.pages import ROOT, Page, anchor_of
from tests.docs.tables import MARK
from tests.toolkit.test_surface import FIRST_RELEASE

# Each module, what examples call it, and the page that explains it.
MODULES = {
    "ckptreg": ("ckptreg", "library.md"),
    "ckptreg.transforms": ("transforms", "transforms.md"),
    "ckptreg.testing": ("testing", "testing.md"),
    "ckptreg.testing.strategies": ("strategies", "testing.md"),
    "ckptreg.toolkit": ("kit", "toolkit.md"),
    "ckptreg.toolkit.trees": ("kit.trees", "toolkit.md"),
    "ckptreg.toolkit.stages": ("kit.stages", "toolkit.md"),
}
# A class's member is public if one of these pages names it, or public_surface.txt does.
PLUGIN_PAGES = "toolkit", "contract", "adding-a-family", "adding-a-trainer", "testing"
# Those pages list the members of these classes without the class's name.
OWN_TABLES = (
    *("Abilities", "Architecture", "Convention", "Envelope", "Family", "FormatConformance", "Op"),
    *("Part", "Plan", "Reader", "Target", "Trainer", "TrainerReader", "TrainerWriter", "Writer"),
)
# Users receive these, and never call their constructors.
NOT_CONSTRUCTED = "Cut", "DType", "Location", "RankFiles", "RankGrid", "Report", "Target", "Tensor"

INTRODUCTION = """# Python API

This page lists the signature and the docstring of every public name. Each section links to the
page that shows those names in use. The headings assume these imports:

```python
import ckptreg
from ckptreg import testing, toolkit as kit, transforms
from ckptreg.testing import strategies
```

<!-- fmt:off -->
"""


def exports():
    """Yield each module's name, and its public objects by their names."""
    for name in MODULES:
        module = resolve_name(name)
        yield name, {each: getattr(module, each) for each in sorted(module.__all__, key=str.lower)}


def is_defined(value):
    """Whether it has a definition with a docstring, as constants and type aliases do not."""
    return inspect.isfunction(value) or isinstance(value, type)


@cache
def _definitions(module):
    tree = ast.parse(Path(sys.modules[module].__file__).read_text())
    return {getattr(node, "name", None): node for node in tree.body}


def definition(value):
    return _definitions(value.__module__)[value.__name__]


def _call(name, arguments, result=""):
    line = f"{name}({', '.join(arguments)}){result}"
    if len(line) <= 96:
        return line
    return "".join([f"{name}(\n", *(f"    {each},\n" for each in arguments), f"){result}"])


def _arguments(node, skip=("self", "cls", "draw")):
    def spell(argument, default=None, stars=""):
        return stars + ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    found = [spell(a, d) for a, d in zip(positional, defaults, strict=True) if a.arg not in skip]
    if given.vararg or given.kwonlyargs:
        found.append(spell(given.vararg, stars="*") if given.vararg else "*")
    found += map(spell, given.kwonlyargs, given.kw_defaults)
    return found + ([spell(given.kwarg, stars="**")] if given.kwarg else [])


def _result(node):
    return f" -> {ast.unparse(node.returns)}" if node.returns else ""


def _constructor(kind):
    """Spell a class's arguments without their types, which its list of members has."""
    own = attrs.has(kind) or inspect.isfunction(vars(kind).get("__init__"))
    if kind.__name__ in NOT_CONSTRUCTED or not (own or hasattr(kind, "_fields")):
        return None
    found = []
    for each in inspect.signature(kind).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(a.startswith("*") for a in found):
            found.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        is_plain = type(each.default) in (type(None), bool, int, float, str) or each.default == ()
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        found.append(stars + each.name + default)
    return _call(kind.__name__, found)


def _members(node):
    """Yield the name, the spelling and the docstring of each method and field of a class."""
    for member, following in pairwise([*node.body, None]):
        text = getattr(following, "value", None) if isinstance(following, ast.Expr) else None
        docstring = text.value if isinstance(text, ast.Constant) else ""
        match member:
            case ast.FunctionDef(name=name):
                if any("property" in ast.unparse(each) for each in member.decorator_list):
                    spelling = name + _result(member).replace(" ->", ":", 1)
                else:
                    spelling = f"{name}({', '.join(_arguments(member))}){_result(member)}"
                yield name, spelling, ast.get_docstring(member) or ""
            case ast.AnnAssign(target=ast.Name(id=name)):
                yield name, f"{name}: {ast.unparse(member.annotation)}", docstring
            case ast.Assign(targets=[ast.Name(id=name)]):
                yield name, name, docstring


def _public_members():
    """Return `Class.member` for each pair of names that the manual or the pinned surface has."""
    surface = (ROOT / "tests/public_surface.txt").read_text()
    found = set(re.findall(r"^\w+\.\w+", surface, re.M))
    for page in PLUGIN_PAGES:
        for line in Page.named(f"{page}.md").prose.splitlines():
            names = [part for name in re.findall(r"`([\w.]+)", line) for part in name.split(".")]
            found |= {f"{kind}.{name}" for kind in (*names, *OWN_TABLES) for name in names}
    return found


def _entry(name, value, public):
    if not is_defined(value):
        if inspect.ismodule(value):
            return [inspect.getdoc(value)]
        return ["docs/reference/toolkit.md describes it."]
    node = definition(value)
    is_class = isinstance(node, ast.ClassDef)
    signature = _constructor(value) if is_class else _call(name, _arguments(node), _result(node))
    parts = [signature and f"```py\n{signature}\n```", ast.get_docstring(node)]
    if is_class:
        lines = {
            member: f"- `{spelling}`" + (f": {' '.join(text.split())}" if text else "")
            for member, spelling, text in _members(node)
            if member[0] != "_" and f"{name}.{member}" in public
        }
        wrapped = (_fill(line) for line in lines.values())
        parts.append("\n".join(wrapped))
    return list(filter(None, parts))


def _fill(item):
    """Wrap a list item's prose, but not the code that leads it."""
    code, separator, text = item.partition("`: ")
    indent = " " * 4
    rest = textwrap.fill(
        text, 120, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )
    return f"{code}`:\n{rest}" if separator else item


def reference(page):
    parts, seen, public = [MARK, INTRODUCTION.strip()], {}, _public_members()
    for module, values in exports():
        prefix, guide = MODULES[module]
        parts += [f"## {module}", f"docs/{guide} explains these names."]
        for name, value in values.items():
            if f"{module}.{name}" in MODULES:
                continue
            heading = f"{prefix}.{name}"
            parts.append(f"### `{heading}`")
            if (first := seen.setdefault(id(value), heading)) == heading:
                parts += _entry(name, value, public)
            else:
                parts.append(f"The same as [`{first}`](#{anchor_of(first)}).")
            if module == "ckptreg.toolkit" and name not in FIRST_RELEASE.split():
                parts.append("*Needs `CKPTREG_API = 2`.*")

    def link(found):
        return f"[{found[1]}]({page.link_to(Page.named(found[1]))})"

    return re.sub(r"docs/(?:[\w-]+/)*([\w-]+\.md)", link, "\n\n".join(parts) + "\n")
