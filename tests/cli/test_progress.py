"""Progress in a batch log, and the last line."""

import re
import shlex
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ckptreg.cli import progress
from ckptreg.engine.stages import begin_stage
from tests.support.corpus import Case

DCP = Case("dcp-fsdp2-world3").entry
TRAINERS = Path(__file__).parents[1] / "trainers/folders"


def test_a_log_gets_plain_lines_even_while_no_byte_moves(capsys, monkeypatch):
    monkeypatch.setattr(progress, "TICK", 0.005)
    monkeypatch.setattr(progress, "FIRST_LINE", 0.01)

    def wait_for(pattern):
        text, deadline = "", time.monotonic() + 10
        while not re.search(pattern, text, re.M):
            assert time.monotonic() < deadline, text
            time.sleep(0.005)
            text += capsys.readouterr().err

    with progress.shown("Opening", verbose=False) as advance:
        wait_for(r"^progress: \[0:00:\d\d\] Opening$")
        advance(10**9, 4 * 10**9)
        begin_stage("Writing")
        wait_for(r"\] Writing, 1.0 GB of 4.0 GB \(25%\), [\d.]+ [MGT]B/s, 0:00:\d\d left$")


def test_verbose_names_each_stage(cli, tmp_path):
    result = cli("convert", DCP, tmp_path / "out", "--verify", "-v", "--json")
    stages = dict.fromkeys(re.findall(r"\] (\w+)", result.err))
    assert [*stages][-6:] == [
        "Planning",
        "Preparing",
        "Comparing",
        "Writing",
        "Verifying",
        "Publishing",
    ]
    assert result.json["dst_fmt"] == "dcp"


@pytest.mark.parametrize("how", ["a.pt", "a.safetensors", '"it\'s/" --to torch', "out --to st"])
def test_the_last_line_has_a_call_that_loads_the_output(cli, tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    written, _, call = cli("convert", DCP, *shlex.split(how)).out.partition(" Load it with ")
    assert re.fullmatch(r"Wrote .* 32 tensors, [\d.]+ kB in 1 file, [\d.]+ s\.", written)
    loaded = eval(call, {"torch": torch, "safetensors": safetensors})
    assert "output.weight" in loaded.get("model", loaded)


@pytest.mark.parametrize(
    ("source", "how", "ending"),
    [
        ("verl/fsdp2", "out -r model=actor", "default_local_dir=out"),
        ("verl/fsdp2", "global_step_2 -r model=actor", "resume_from_path=global_step_2"),
        ("slime/run", "out", "--load out"),
        ("slime/run", "iter_0000001", "whose tracker names this step"),
        ("physicsnemo/run", "out", "load_checkpoint('out', ...)"),
        ("physicsnemo/run", "a.mdlus", "Module.from_checkpoint('a.mdlus')"),
    ],
)
def test_the_last_line_suits_the_kind_of_output(cli, tmp_path, monkeypatch, source, how, ending):
    monkeypatch.chdir(tmp_path)
    assert cli("convert", TRAINERS / source, *how.split()).out.rstrip().endswith(ending)
