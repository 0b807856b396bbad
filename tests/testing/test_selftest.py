"""`ckptreg selftest`, on plugins that are sound, faulty or limited."""

import shlex
import subprocess
import sys

import pytest
from attrs import evolve

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.testing.selftest import Suite
from ckptreg.testing.subjects import (
    HUBS,
    limit_of,
    pairs,
    testable_formats as formats_with_no_limit,
)
from tests.testing import faulty
from tests.testing.pairs import LIMITED, REGROUPING


class ReadOnly:
    @kit.hookimpl
    def ckptreg_readers(self):
        return [faulty.RowsReader()]


class LacksAPackage(faulty.RowsReader):
    def read(self, location, options):
        with kit.needs_extra("Reading rows", "rowlib>=2"):
            import rowlib  # noqa: F401


class TakesOnlyLlama(faulty.RowsWriter):
    def fit(self, checkpoint, target):
        if "lm_head.weight" not in checkpoint.model:
            raise kit.UnsupportedError("This is no language model.")
        return checkpoint


class TakesNothing(faulty.RowsWriter):
    def fit(self, checkpoint, target):
        raise kit.OptionError("This is no diffusion model.")


@pytest.fixture
def install(request):
    return lambda plugin: request.addfinalizer(ckptreg.register(plugin))


def test_a_loss_is_shown_with_its_smallest_example_and_a_command_that_repeats_it(cli, install):
    install(faulty.Plugin(faulty.LosesAnEntry("lr_scheduler")))
    result = cli("selftest", "rows", "--examples", 1)
    assert result.code == 1
    shown = result.out.partition("FAILED rows to rows: keeps_the_training_state\n")[2]
    _, difference, title, model, extra, output, repeat = shown.partition("\n\n")[0].splitlines()
    assert "extra/lr_scheduler is missing" in difference
    assert title == "  Smallest example:"
    assert model.startswith("    model: {'weight': float32[2] ")
    assert extra.startswith("    extra: {'lr_scheduler': ")
    assert output.startswith("    <rows at one rank")
    assert ["3", "rows", "ok", "ok", "X"] in [line.split() for line in result.out.splitlines()]

    again = cli(*shlex.split(repeat.partition("Repeat with: ckptreg ")[2]), "--json").json
    assert list(again) == ["ok", "pairs", "limits", "failures", "seconds"]
    assert {"source": "rows", "target": "rows", "ok": False} in again["pairs"]
    assert list(again["failures"][0]) == ["source", "target", "check", "error", "example", "repeat"]
    assert again["failures"][0]["check"] == "keeps_the_training_state"


def test_a_generated_failure_is_shrunk(install):
    install(faulty.Plugin(faulty.ChangesADtype()))
    suite = Suite.of(["rows"], 100, all_pairs=False)
    (failure,) = evolve(suite, checks=[c for c in suite.checks if c.name == "round_trip"]).run(
        lambda check: None
    )
    model, output = failure.example.splitlines()
    assert model.startswith("model: {'w': bfloat16[2] ")
    assert output.startswith("<rows at one rank")


@pytest.mark.parametrize(
    ("plugin", "reason"),
    [
        (ReadOnly(), "rows: It is read-only."),
        (faulty.Plugin(LacksAPackage()), "pip install 'rowlib>=2'"),
        (faulty.Plugin(TakesNothing()), "a real model of its own kind: This is no diffusion model"),
    ],
)
def test_a_format_that_cannot_be_tested_is_no_success(cli, install, plugin, reason):
    install(plugin)
    result = cli("selftest", "rows")
    assert result.code == 2
    assert reason in result.err
    assert "rows" not in formats_with_no_limit()


def test_a_format_that_needs_a_real_model_gets_a_llama(cli, install):
    install(faulty.Plugin(TakesOnlyLlama()))
    result = cli("selftest", "rows", "peft", "--json")
    assert (result.code, len(result.json["pairs"])) == (0, 1 + 2 * len(HUBS))
    assert "only a small Llama: This is no language model" in result.json["limits"]["rows"]
    assert "LoRA adapter" in result.json["limits"]["peft"]


def test_no_bundled_format_escapes_the_suite_by_refusing():
    limits = {name: limit for name in ckptreg.formats() if (limit := limit_of(name))}
    assert list(limits) == LIMITED
    assert [name for name, limit in limits.items() if limit.takes_a_llama] == REGROUPING


def test_pairs_grow_linearly_and_give_each_format_both_directions():
    names = [f"f{number}" for number in range(30)]
    found = pairs(names, ["f0", "f1"])
    assert len(found) <= 5 * len(names)
    assert all({(name, "f0"), ("f0", name)} <= set(found) for name in names[1:])


@pytest.mark.slow
def test_it_needs_no_pytest_and_leaves_no_files(tmp_path):
    code = (
        "import sys; sys.modules['pytest'] = None; from ckptreg.cli.main import main; "
        "sys.exit(main(['selftest', 'safetensors', '--examples', '1']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "5 of 5 pairs passed" in done.stdout
    assert not list(tmp_path.iterdir())
