"""Suffixes and other names choose formats and axes, and never displace somebody's own."""

import subprocess
from types import ModuleType

import pytest

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import OptionError
from ckptreg.tensor import as_dtype
from tests.support.corpus import Case

DCP = Case("dcp-fsdp2-world3").entry


@pytest.fixture
def add_writer():
    undo = []

    def add(name, suffixes=(), axes=frozenset()):
        class Writer(kit.Writer):
            abilities = kit.Abilities(axes=axes)

            def plan(self, checkpoint, target):
                return kit.Plan([kit.PlannedFile("data", [b"mine"])])

        Writer.name, Writer.suffixes = name, suffixes
        plugin = ModuleType(f"acme{len(undo)}")
        plugin.ckptreg_writers = kit.hookimpl(lambda: [Writer()])
        undo.append(ckptreg.register(plugin))

    yield add
    for remove in undo:
        remove()


@pytest.fixture
def plan(tmp_path):
    return lambda name="out", **how: ckptreg.convert(DCP, tmp_path / name, dry_run=True, **how)


def test_a_suffix_chooses_the_format_unless_one_is_named(plan, tmp_path):
    assert plan("a.safetensors").dst_fmt == "safetensors"
    assert plan("a.safetensors", dst_fmt="dcp").dst_fmt == plan("a.v2").dst_fmt == "dcp"
    in_memory = ckptreg.Checkpoint(ckptreg.read(DCP).model)
    assert ckptreg.write(in_memory, tmp_path / "a.safetensors").dst_fmt == "safetensors"
    assert ckptreg.diff(DCP, tmp_path / "a.safetensors", only="model").equal
    with pytest.raises(OptionError, match="named like safetensors, and the template is dcp"):
        plan("b.safetensors", like=DCP)


def test_a_suffix_of_two_formats_needs_a_choice(plan, add_writer):
    add_writer("mine", (".mine", ".pt", ".gguf"))
    assert plan("a.mine").dst_fmt == plan("a.gguf").dst_fmt == "mine"
    with pytest.raises(OptionError, match="named like fsdp-full and mine"):
        plan("a.pt")


def test_a_plugin_keeps_a_name_that_is_also_anothers_other_name(plan, add_writer):
    assert plan(dst_fmt="Torch").dst_fmt == "fsdp-full"
    add_writer("torch")
    add_writer("DCP")
    assert [plan(dst_fmt=name).dst_fmt for name in ("Torch", "DCP", "dcp")] == [
        "torch",
        "DCP",
        "dcp",
    ]
    with pytest.raises(OptionError, match="can only be written"):
        ckptreg.read(DCP, "torch")


def test_an_axis_keeps_its_name_where_that_has_a_meaning(plan, add_writer):
    assert plan(layout={"Data_Parallel": 2, "DDP": 2}).layout == {"dp": 2, "replicate": 2}
    assert plan(layout="dp=2,model=1").layout == {"dp": 2, "model": 1}
    own = plan(layout="dp=2,fsdp=2", rules={"*": {"fsdp": "replicate"}})
    assert own.layout == {"dp": 2, "fsdp": 2}
    add_writer("mine", axes=frozenset({"shard"}))
    assert plan(dst_fmt="mine", layout="shard=2").layout == {"shard": 2}


def test_dtypes_have_other_names():
    names = {"BF16": "bfloat16", "torch.float": "float32", "F8_E4M3": "float8_e4m3fn"}
    assert {name: as_dtype(name).name for name in names} == names


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_script_has_commands_flags_and_a_plugins_formats(cli, add_writer, shell):
    add_writer("acme-format")
    add_writer("$(odd name)")
    script = cli("completion", shell).out
    assert all(word in script for word in ("inspect", "merge-lora", "megatron", "acme-format"))
    assert "odd name" not in script


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ins", "inspect"),
        ("convert a b --dr", "--drop --dry-run"),
        ("convert a b --to ac", "acme"),
        ("inspect scr", "script"),
    ],
)
def test_bash_completes(cli, add_writer, tmp_path, line, offered):
    add_writer("acme")
    (tmp_path / "script").write_text(cli("completion", "bash").out)
    program = f"""source ./script; COMP_WORDS=(ckptreg {line}); COMP_CWORD={len(line.split())}
        _shtab_ckptreg; echo "${{COMPREPLY[@]}}" """
    done = subprocess.run(["bash", "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert {*done.stdout.split()} >= {*offered.split()}
    assert all(word.startswith(line.split()[-1]) for word in done.stdout.split())
