"""Messages name flags for the command line, and arguments for a Python caller."""

import ast
import inspect
import pickle
import re
from pathlib import Path

import pytest

import ckptreg
from ckptreg import transforms
from ckptreg.cli.main import COMMANDS, parser_of
from ckptreg.errors import some
from ckptreg.notes import Note
from ckptreg.pipeline.convert import RunOptions
from ckptreg.wording import FLAGS, as_command, for_caller

ROOT = Path(__file__).parent.parent


def flags_in_messages():
    files = [*(ROOT / "ckptreg").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]
    for file in (file for file in files if "cli" not in file.relative_to(ROOT).parts):
        if file.stem in ("selftest", "wording"):
            continue  # one suggests whole commands, and the other is the table
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                yield from re.findall(r"(?<![\w-])--?[a-z][a-z-]*", str(node.value))


def test_the_table_has_each_of_our_flags_that_a_message_names():
    ours = {flag for name in COMMANDS for flag in parser_of(name)._option_string_actions}
    assert ours & set(flags_in_messages()) <= FLAGS.keys() <= ours


def test_the_table_names_only_arguments_and_transforms_that_exist():
    functions = [ckptreg.convert, ckptreg.read, ckptreg.check, transforms.quantize]
    known = {name for each in functions for name in inspect.signature(each).parameters}
    known |= {*RunOptions.__annotations__, *(f"transforms.{name}" for name in transforms.__all__)}
    spellings = [(each.in_convert or each)[0] for each in FLAGS.values()]
    assert {re.match(r"[\w.]+", text)[0] for text in spellings} <= known


@pytest.mark.parametrize(
    ("message", "reworded"),
    [
        ("Pass --overwrite to replace it.", "Pass overwrite=True to replace it."),
        ("Because of --strict: no.", "Because of strict=True: no."),
        ("Write --to dcp, or --to fsdp-full.", 'Write fmt="dcp", or fmt="fsdp-full".'),
        ("Say which with --to.", "Say which with fmt=."),
        ("--drop cannot be that.", "transforms.drop cannot be that."),
        (
            "--drop optimizer --drop extra do.",
            'transforms.drop("optimizer") transforms.drop("extra") do.',
        ),
        ("Give -r schema=FILE, or -r join=false.", "Give schema=FILE, or join=False."),
        ("Try -r model_key= (-w stage=3).", "Try model_key=... (stage=3)."),
        ("""Give -w config='{"a": 1}'.""", """Give config='{"a": 1}'."""),
        ("Add --rename a.b=, then go on.", 'Add transforms.rename({"a.b": ""}), then go on.'),
        ("--only 'a *' matches nothing.", "transforms.only('a *') matches nothing."),
        (
            "Rank 0's is lost. --plain keeps its ranks' own.",
            "Rank 0's is lost. transforms.plain() keeps its ranks' own.",
        ),
        ("--rename a.b matches nothing.", "transforms.rename a.b matches nothing."),
        ("Give --like one of its steps.", "Give like= one of its steps."),
        (
            "Save with --fp16 x. --dtype bf16 casts.",
            'Save with --fp16 x. transforms.cast("bf16") casts.',
        ),
    ],
)
def test_flags_become_arguments(message, reworded):
    assert for_caller(message) == for_caller(reworded) == reworded
    assert Note("info", message).message == str(ckptreg.OptionError(message)) == reworded
    with as_command():
        assert Note("info", message).message == str(ckptreg.OptionError(message)) == message


@pytest.mark.parametrize(
    "message",
    [
        "Cannot read /runs/--overwrite/a, --resume/b, --strict.pt or models--to.",
        "There is no tensor called '--strict' or \"a --to b\".",
        "Resume with --no-load-rng --vocab-size 32 --override-opt-param-scheduler.",
        "Run `ckptreg convert a b --to hf` first.",
        "Run ckptreg convert a.pt b --to hf --overwrite. Then load it.",
    ],
)
def test_other_text_is_left_alone(message):
    assert for_caller(message) == message


def test_a_listed_name_is_no_flag():
    assert for_caller(f"It lacks {some(['--strict', 'b'])}.") == "It lacks '--strict', b."


def test_each_caller_reads_its_own_words(cli, tmp_path):
    state = ckptreg.Checkpoint({"w": ckptreg.Tensor.zeros("float32", (2,))})
    source, out = tmp_path / "in", tmp_path / "out"
    ckptreg.write(state, source, "dcp")
    assert "give -w assets=DIR" in cli("convert", source, out, "--to", "hf").err
    with pytest.raises(ckptreg.OptionError, match="give assets=DIR"):
        ckptreg.write(state, out, "hf")
    with pytest.raises(ckptreg.OptionError) as refusal:
        ckptreg.convert(source, out, dst_fmt="hf")
    assert 'give dst_options={"assets": DIR}' in str(pickle.loads(pickle.dumps(refusal.value)))
