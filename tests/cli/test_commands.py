"""`convert`, `inspect`, `formats` and `families`, as a user types them."""

import os
import pty
import shlex
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from importlib.metadata import version

import pytest

from ckptreg.cli.main import COMMANDS, parser_of
from tests.support import judges
from tests.support.corpus import Case

DCP = Case("dcp-fsdp2-world3").entry
BARE = "-w", "tensors_only=true", "--only", "*.weight"


def test_convert_reports_on_stdout(cli, tmp_path):
    result = cli("convert", DCP, tmp_path / "out", "--layout", "dp=2", "--no-fsync", "--json")
    assert (result.code, result.err) == (0, "")
    assert (result.json["src_fmt"], result.json["dst_fmt"]) == ("dcp", "dcp")
    assert result.json["files"] == {p.name: p.stat().st_size for p in (tmp_path / "out").iterdir()}
    assert judges.load_dcp(tmp_path / "out")["step"] == 3


def test_a_dry_run_lists_the_files_and_writes_nothing(cli, tmp_path):
    result = cli("convert", DCP, tmp_path / "deep/out", "--layout", "dp=5", "--dry-run")
    assert result.code == 0
    assert "__4_0.distcp" in result.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to safetensor", "Did you mean 'safetensors'?"),
        ("--from dpc", "Did you mean 'dcp'?"),
        ("-w modelkey=a", "Did you mean 'model_key'?"),
        ("-r param_name=a", "Did you mean 'param_names'?"),
        ("-w wrappers=kep", "Did you mean 'keep'?"),
        ("-w success=perhaps", "takes true|false"),
        ("-w rope_theta=0", "must be a positive number"),
        ("--to dtensor -w files=*{rank}.pt", "a name such as"),
        ("-w success", "joined by ="),
        ("--layuot dp=2", "Did you mean '--layout'?"),
        ("--overwr", "Did you mean '--overwrite'?"),
        ("--to dcp --to hf", "--to is given twice"),
        ("--to", "expected one argument"),
        ("third", "'third' is one argument too many"),
        ("--jobs many", "invalid int value"),
        ("--executor rya", "Did you mean 'ray'?"),
        ("--layout dp", "as in dp=8,tp=2"),
        ("--layout dp=0", "positive"),
        ("--layout tp=2", "No rule says how 'tp' splits"),
        ("--layout dp=2 --to fsdp-full", "cannot be split over dp"),
        ("--max-memory lots", "not a size"),
        ("--jobs 0", "at least 1"),
        ("--rules absent.toml", "absent.toml"),
    ],
)
def test_a_mistake_gets_one_line_that_helps(cli, tmp_path, arguments, message):
    result = cli("convert", DCP, tmp_path / "out", *arguments.split())
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert not list(tmp_path.iterdir())


def test_help_lists_the_commands_and_their_flags(cli):
    assert "digest" in cli().out == cli("--help").out
    assert "--keep-dtype GLOB" in cli("convert", "--help").out
    assert cli("--version").out == f"{version('ckptreg')}\n"
    assert "Did you mean 'convert'?" in cli("covert", "a", "b").err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_starts_with_examples_that_parse(cli, command):
    text = cli("help", command).out
    assert text == cli(command, "-h").out
    examples = text.partition("\nexamples:\n")[2].partition("\nusage: ")[0]
    lines = [line.partition(">")[0] for line in examples.splitlines() if line.startswith("  ck")]
    assert lines
    for line in lines:
        _, name, *arguments = shlex.split(line)
        parser_of(name).parse(arguments)
    assert "\nwhat is printed:\n" in text


@pytest.mark.parametrize("columns", [50, 80, 200])
@pytest.mark.parametrize("command", ["formats", "families", "formats hf"])
def test_a_table_fits_the_terminal(cli, monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", "1000")
    words = cli(*command.split()).out
    monkeypatch.setenv("COLUMNS", str(columns))
    text = cli(*command.split()).out
    assert max(map(len, text.splitlines())) <= columns
    assert sorted("".join(text.split())) == sorted("".join(words.split()))


def test_quiet_leaves_only_warnings(cli, tmp_path):
    result = cli("convert", DCP, tmp_path / "out.safetensors", "-q")
    assert (result.code, result.out, result.err) == (0, "", "")
    result = cli("-q", "convert", DCP, tmp_path / "m.gguf", *BARE)
    assert (result.code, result.out) == (0, "")
    assert result.err.startswith("warning: gguf cannot hold the optimizer")
    assert "--drop optimizer accepts that loss" in result.err


def test_what_follows_two_dashes_is_a_path(cli):
    assert "--help does not exist" in cli("inspect", "--", "--help").err
    assert cli("inspect", DCP, "--tensors", "--").code == 0


def test_a_command_imports_little_that_it_does_not_use(tmp_path):
    program = """if True:
        import sys
        from ckptreg.cli.main import main
        assert main(["--help"]) == 0 and "attrs" not in sys.modules
        assert main(["digest", sys.argv[1]]) == 0
        assert not [name for name in sys.modules if name.startswith("ckptreg_plugins.families")]
        assert main(["inspect", sys.argv[1]]) == 0
        larger = ("trainers.deepspeed", "trainers.megatron", "trainers.metaseq", "formats.per_rank")
        unused = {f"ckptreg_plugins.{p}.{part}" for p in larger for part in ("reader", "writer")}
        unused |= {"ckptreg.cli.convert", "ckptreg.cli.habits", "torch", "rich", "shtab"}
        assert not unused & sys.modules.keys()
        assert main(["convert", *sys.argv[1:]]) == 0
        assert not {"torch", "ckptreg.transforms.like"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program, DCP, tmp_path / "out.pt"], check=True)


def test_a_plain_copy_imports_neither_numpy_nor_other_trainers(tmp_path):
    program = """if True:
        import sys
        from ckptreg.cli.main import main
        assert main(["convert", *sys.argv[1:]]) == 0
        unused = {f"ckptreg_plugins.{name}" for name in ("formats.orbax", "trainers.verl")}
        assert not {*unused, "numpy", "ckptreg.models.family"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", program, DCP, tmp_path / "a.pt"], check=True)


def test_settings_that_no_file_records_are_said_to_be(cli, tmp_path):
    result = cli("convert", DCP, tmp_path / "out", "-w", "rope_theta=5", "--dry-run")
    assert (result.code, "this conversion only" in result.err) == (0, True)


def test_a_refusals_kind_is_a_documented_one(cli, tmp_path):
    (tmp_path / ".metadata").write_bytes(b"\x80\x04(")
    assert cli("inspect", tmp_path, "--json").json["kind"] == "DamagedError"


def test_inspect(cli):
    summary = cli("inspect", DCP, "--shards", "--json").json
    assert (summary["format"], summary["layout"]) == ("dcp", {"dp": 3})
    assert summary["optimizer"]["slots"] == ["step", "exp_avg", "exp_avg_sq"]
    assert (summary["optimizer"]["step"], summary["bytes_by_dtype"]["int64"]) == (3, 8)
    shards = summary["tensors"]["model/tok_embeddings.weight"]["shards"]
    assert [(shard["rank"], shard["offsets"][0]) for shard in shards] == [(0, 0), (1, 4), (2, 8)]
    text = cli("inspect", DCP, "--shards").out
    assert "because it has .metadata" in text
    assert "rank 2" in text


def test_formats(cli):
    assert {"dcp", "fsdp-full", "safetensors"} <= cli("formats", "--json").json["formats"].keys()
    assert cli("formats", "--json").json["broken"] == []
    assert "-w max_shard_size=" in cli("formats", "safetensors").out
    assert "Did you mean 'fsdp-full'?" in cli("formats", "fsdp_ful").err


def test_a_terminal_gets_a_progress_bar(tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "ckptreg", "convert", DCP, tmp_path / "out"]
    process = subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as output, suppress(OSError):  # how a terminal ends
        while drawn := output.read(1 << 16):
            shown += drawn
    assert process.wait() == 0
    assert b"Publishing" in shown
    assert b"kB" in shown
    assert b"0:00:00" in shown


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--version"],
        ["convert", "--help"],
        ["formats"],
        ["completion", "bash"],
        ["inspect", DCP, "--shards", "--json"],
        ["inspect", "absent", "--json"],
        ["check", DCP],
        ["digest", DCP],
        ["diff", DCP, DCP],
        ["convert", DCP, "out"],
    ],
    ids=lambda arguments: "-".join(word for word in arguments if isinstance(word, str)),
)
def test_a_full_stdout_is_one_line(arguments, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("/dev/full", "w") as full, redirect_stdout(full):
        result = cli(*arguments)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert ("Cannot write to stdout" in result.err) == ("absent" not in arguments)
    assert ("out itself is complete" in result.err) == (tmp_path / "out").exists()


@pytest.mark.parametrize("redirection", [">/dev/full", ">&-", ">/dev/full 2>&1"])
def test_the_process_exits_with_2_if_it_cannot_print(redirection):
    command = ["sh", "-c", f'"$0" -m ckptreg --help {redirection}', sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, "2>" not in redirection)


def test_a_name_that_stdout_cannot_encode_is_escaped(cli, tmp_path):
    with open(tmp_path / "log", "w", encoding="ascii") as log, redirect_stdout(log):
        assert cli("convert", DCP, tmp_path / "é", "--dry-run").code == 0
    assert "\\xe9" in (tmp_path / "log").read_text()


def test_families(cli):
    def names(*arguments):
        return {each["name"] for each in cli("families", *arguments, "--json").json["families"]}

    assert {"llama", "qwen3-moe", "opt"} <= names()
    assert names("Mistral") == {"llama"}
    assert names("qwen3_5") == {"qwen3.5"}
    assert names("metaseq") == {"opt"}
    assert "deepseek_v3" in cli("families").out
    assert "self_attention.linear_kv_up_proj.weight" in cli("families", "deepseek-v3").out
    assert "Did you mean 'qwen3-moe'?" in cli("families", "qwen3moe").err


def test_diff_names_the_flags_that_compare_an_export(cli, tmp_path):
    source, out = Case("dcp-fsdp2-world3").entry, tmp_path / "out.safetensors"
    assert cli("convert", source, out, "--dtype", "fp16", "--drop", "optimizer").code == 0
    said = cli("diff", source, out).err
    assert "--ignore-dtype" in said
    assert "--only model" in said
    result = cli("diff", source, out, "--only", "model", "--ignore-dtype", "--atol", "0.01")
    assert (result.code, result.err) == (0, "")
