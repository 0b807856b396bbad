"""Each command's `--json`, which scripts parse. A key may be added, and none may change."""

import re
import shutil

import pytest

from ckptreg.cli.main import COMMANDS
from tests.docs.pages import Page
from tests.support.corpus import Case

NULL = type(None)
NOTE = {"kind": str, "message": str}
FAULT = {"kind": str, "message": str, "tensors": list}
OPTION = {"name": str, "values": str, "default": object, "help": str}
REPORT = {
    "src": str | NULL,
    "src_fmt": str | NULL,
    "dst": str,
    "dst_fmt": str,
    "layout": {str: int},
    "tensors": int,
    "aliases": dict,
    "files": {str: int},
    "replaced": list,
    "notes": [NOTE],
    "dry_run": bool,
    "estimate": NULL,
    "seconds": float,
    "warnings": list,
    "nbytes": int,
    "world_size": int,
}
ESTIMATE = dict.fromkeys(["read_bytes", "write_bytes", "files", "tasks", "peak_memory"], int)
SHARD = {"rank": int, "offsets": list, "sizes": list}

# A list has items of one form, and `{str: form}` has any keys. Neither may be empty here.
PINNED = {
    "convert mega out --layout tp=2": REPORT,
    "convert mega out -n": REPORT | {"estimate": ESTIMATE},
    "average mega mega --out out": REPORT,
    "inspect mega --shards": {
        "path": str,
        "format": str,
        "reason": str,
        "model_type": str | NULL,
        "parameters": int,
        "step": int,
        "resume": {"possible": bool, "found": [str], "missing": [str], "unread": list},
        "layout": {str: int},
        "model": {"key": str, "tensors": int, "elements": int, "aliases": dict},
        "architecture": {"name": str, "convention": str},
        "bytes_by_dtype": {str: int},
        "optimizer": {"keys": str, "parameters": int, "groups": int, "slots": [str], "step": int},
        "extra": {str: object},
        "rank_state": list,
        "foreign": [str],
        "side_files": list,
        "left_out": list,
        "tensors": {str: {"dtype": str, "shape": list, "shards": [SHARD]}},
    },
    "check damaged": {
        "ok": bool,
        "path": str,
        "format": str | NULL,
        "faults": [FAULT],
        "notes": list,
        "tensors": int,
        "nbytes": int,
        "warnings": list,
    },
    "diff mega dcp": {
        "equal": bool,
        "differences": [
            {"key": str, "kind": str, "message": str}
            | {"count": int | NULL, "largest": float | NULL, "relative": float | NULL}
        ],
        "faults": list,
        "warnings": list,
        "tensors": int,
        "nbytes": int,
    },
    "digest dcp": {
        "whole": str,
        "by_part": {str: str},
        "by_tensor": {str: str},
        "faults": list,
        "warnings": list,
    },
    "formats dcp": {
        "formats": {
            str: {
                "name": str,
                "distribution": str,
                "summary": str,
                "read_options": [OPTION],
                "write_options": [OPTION],
                "abilities": {str: object},
            }
        },
        "broken": list,
    },
    "families llama": {
        "families": [
            {"name": str, "summary": str, "distribution": str}
            | {"model_types": [str], "blocks": [str], "conventions": {str: [str]}}
        ]
    },
    "selftest safetensors --examples 1": {
        "ok": bool,
        "pairs": [{"source": str, "target": str, "ok": bool}],
        "limits": dict,
        "failures": list,
        "seconds": float,
    },
    "completion bash": {"shell": str, "script": str},
    "inspect absent": {"error": str, "kind": str},
}


def assert_form(value, form, keys):
    """Compare `value` with its form, and collect the names of its fixed keys."""
    if isinstance(form, list):
        assert type(value) is list
        pairs = [(item, form[0]) for item in value]
    elif isinstance(form, dict) and str in form:
        pairs = [(item, form[str]) for item in value.values()]
    elif isinstance(form, dict):
        assert value.keys() == form.keys()
        keys.update(form)
        pairs = [(value[key], form[key]) for key in form]
    else:
        assert isinstance(value, form)
        return
    assert pairs
    for pair in pairs:
        assert_form(*pair, keys)


@pytest.mark.parametrize("line", PINNED)
def test_the_output_has_its_pinned_and_documented_form(cli, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Case("megatron-legacy-tp2-pp2").entry, "mega")
    shutil.copytree(Case("dcp-fsdp2-world3").entry, "dcp")
    shutil.copytree("dcp", "damaged")
    file = tmp_path / "damaged/__1_0.distcp"
    file.write_bytes(bytes(file.stat().st_size))
    assert_form(cli(*line.split(), "--json").json, PINNED[line], keys := set())
    assert keys <= set(re.findall(r"`(\w+)`", Page.named("json.md").text))


def test_every_command_is_pinned():
    assert {line.split()[0] for line in PINNED} == COMMANDS.keys()
