"""Other tools' commands and flags. They are refused, with the ckptreg command that does the job."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from attrs import Factory, define, fields_dict

from ckptreg.cli.main import COMMANDS, OTHER_NAMES, parser_of
from ckptreg.cli.parser import Parser
from ckptreg.errors import OptionError, close_matches, folded, some
from ckptreg.models.options import ModelOptions
from ckptreg.pipeline.axis_names import usual_axis
from ckptreg.registry import registry
from ckptreg.tensor import as_dtype

_PLACES = "SRC", "DST"
_WEIGHTS_ONLY = "--drop optimizer --drop extra"
_OTHER_MERGES = "For a LoRA adapter, add --merge-lora. For a mean, see `ckptreg average --help`. "

# Other tools' commands, with ours and what that does. Its `--to` yields to the user's choice.
_COMMANDS = {
    "merge": ("convert --to safetensors", f"{_OTHER_MERGES}To join the shards"),
    "consolidate unshard gather join": ("convert --to torch", "To join the shards"),
    "merge-weights merge-fsdp-weights": (
        f"convert --to safetensors {_WEIGHTS_ONLY}",
        "To join the shards and keep only the weights",
    ),
    "zero-to-fp32": (
        f"convert --to torch --weights master {_WEIGHTS_ONLY}",
        "To keep only the fp32 weights",
    ),
    "dcp-to-torch": ("convert --to torch", "To write one torch.save file"),
    "torch-to-dcp": ("convert --to dcp", "To write a DCP folder"),
    "ds-to-universal": ("convert --to deepspeed-universal", "To write a universal checkpoint"),
    "convert-hf-to-gguf": ("convert --to gguf", "To write a file for llama.cpp"),
    "convert-to-hf to-hf": ("convert --to hf", "To write a Hugging Face folder"),
    "merge-lora merge-and-unload": ("convert --merge-lora", "To add a LoRA adapter to the weights"),
    "quantize quantise": ("convert --quantize fp8", "To quantize the linear layers"),
    "cast": ("convert --dtype bf16", "To cast the weights"),
    "strip": (f"convert {_WEIGHTS_ONLY}", "To keep only the weights"),
    "split shard": ("convert --layout dp=8", "To split a checkpoint over ranks"),
    "download pull": ("convert", "To copy a checkpoint, also from hf://OWNER/NAME or s3://"),
    "estimate-memory du size count": ("inspect", "To see a checkpoint's size"),
}

# Our words, and other tools' flags for them. `{}` is the flag's value.
_FLAGS = {
    "SRC {}": "i input src source input-dir input-folder input-path load load-dir checkpoint "
    "checkpoint-dir checkpoint-path ckpt ckpt-dir local-dir model model-path path",
    "DST {}": "o out output dst dest destination output-dir output-folder output-path output-file "
    "out-dir outfile save save-dir save-path target-dir",
    "--to {}": "t format fmt output-format out-format to-format target-format dst-format dst-fmt "
    "saver ckpt-format",
    "--from {}": "format fmt input-format from-format source-format src-format src-fmt",
    "--to safetensors": "safe-serialization",
    "--to torch": "unsafe-serialization no-safe-serialization",
    "--dtype {}": "outtype torch-dtype precision export-dtype params-dtype cast",
    "--dtype bf16": "bf16 bfloat16",
    "--dtype fp16": "fp16 float16 half",
    "--dtype fp32": "fp32 float32",
    "--quantize fp8": "fp8",
    "--quantize {}": "quantization",
    "--layout {}": "mesh parallelism",
    "--layout dp={}": "nproc nproc-per-node num-processes num-gpus gpus ranks num-shards",
    _WEIGHTS_ONLY: "weights-only model-only",
    "--drop optimizer": "no-optimizer no-optim no-save-optim no-load-optim drop-optimizer",
    "--weights ema": "ema use-ema",
    "--adapter {}": "lora lora-path adapter-path peft-model",
    "--only {}": "include filter",
    "--like {}": "template",
    "--jobs {}": "threads workers num-workers max-workers num-proc",
    "--max-memory {}": "memory mem",
    "--resume": "continue resume-download",
    "--verify": "check validate",
    "--quiet": "s silent no-progress",
    "--verbose": "debug",
    "--tensors": "a l all long list keys",
    "--atol {}": "tol tolerance",
    "--coefficients {}": "alphas ratios",
    "-w assets={}": "tokenizer tokenizer-path tokenizer-dir hf-assets-path",
    "-w max_shard_size={}": "shard-size",
    # ckptreg finds these out, or has no use for them.
    "{}": "loader model-type megatron-path device",
    "": "y yes recursive trust-remote-code lazy no-lazy use-temp-file low-cpu-mem-usage",
}


def unknown_command(name: str, arguments: Sequence[str]) -> OptionError:
    """The error for a word that is no command, with advice if there is a good one."""
    refusal = f"There is no command {name!r}."
    if advice := _for_command(name, arguments):
        return OptionError(f"{refusal} {advice}")
    if close := close_matches(name, COMMANDS) or close_matches(name, OTHER_NAMES):
        return OptionError(f"{refusal} Did you mean {OTHER_NAMES.get(close[0], close[0])!r}?")
    if name.startswith("-") or "://" in name or os.path.exists(name):
        for command in "inspect", "convert":
            if line := _Translation.of(command, [name, *arguments]).line():
                return OptionError(f"{refusal} Try: {line}")
    return OptionError(f"{refusal} Choose from: {some(COMMANDS, len(COMMANDS))}.")


def with_advice(error: OptionError, command: str, arguments: Sequence[str]) -> OptionError:
    """A better error for arguments that the parser refused, or else the parser's own."""
    if command == "convert" and arguments and (advice := _for_command(arguments[0], arguments[1:])):
        return OptionError(f"ckptreg convert takes no mode such as {arguments[0]!r}. {advice}")
    found = _Translation.of(command, arguments)
    if (found.foreign or found.has_bare_format) and (line := found.line()):
        fault = f"has no flag {some(found.foreign)}" if found.foreign else "takes a format by --to"
        return OptionError(f"ckptreg {command} {fault}. Try: {line}")
    if found.unknown:
        return found.parser.unknown_flag(found.unknown[0])
    if not found.foreign:
        return error
    ours = " and ".join(filter(None, found.foreign.values()))
    advice = f"Use {ours}." if ours else "It is not needed."
    return OptionError(f"ckptreg {command} has no flag {some(found.foreign)}. {advice}")


def _for_command(name: str, arguments: Sequence[str]) -> str | None:
    wanted = folded(name.removesuffix(".py"))
    for names, (ours, purpose) in _COMMANDS.items():
        if wanted in map(folded, names.split()):
            command, *flags = ours.split()
            paths = "SRC DST" if command == "convert" else "PATH"
            line = _Translation.of(command, arguments).line(flags)
            return f"{purpose}, try: {line or ' '.join(['ckptreg', command, paths, *flags])}"
    return None


@define
class _Translation:
    """A command line, with each flag of another tool replaced by ours."""

    command: str
    parser: Parser
    paths: list[str] = Factory(list)
    flags: list[list[str]] = Factory(list)
    """Each flag with its value. Here `SRC` and `DST` count as flags."""
    foreign: dict[str, str] = Factory(dict)
    """The flags that were replaced, and by what."""
    unknown: list[str] = Factory(list)
    has_bare_format: bool = False

    @staticmethod
    def of(command: str, arguments: Sequence[str]) -> "_Translation":
        found, words = _Translation(command, parser_of(command)), iter(arguments)
        for word in words:
            if word == "--":
                found.paths += words
            elif word.startswith("-"):
                found._add_flag(word, words)
            elif len(found.paths) == 2 and command == "convert" and registry().knows(word):
                # Whoever writes `-f hf` means the format, and must not be told to overwrite.
                found.flags = [flag for flag in found.flags if flag != ["-f"]] + [["--to", word]]
                found.has_bare_format = True
            else:
                found.paths.append(word)
        return found

    def _add_flag(self, word: str, rest: Iterator[str]) -> None:
        flag, equals, value = word.partition("=")
        if action := self.parser.flags.get(flag):
            self.flags.append([word] if equals or action.nargs == 0 else [flag, next(rest, "")])
        elif (ours := self._ours(flag)) is not None:
            if "{}" in ours and not equals:
                value = next(rest, "VALUE")
            if ours in ("--to {}", "--from {}"):
                ours, value = ("--json" if value == "json" else ours), registry().own_name(value)
            words = [] if ours == "{}" else [each.replace("{}", value) for each in ours.split()]
            self.foreign[flag] = (
                f"the argument {ours[:3]}" if ours[:3] in _PLACES else shlex.join(words)
            )
            self.flags += (words[i : i + 2] for i in range(0, len(words), 2))
        elif not word.startswith("--") and word[:2] in self.parser.flags:  # as in -j4 or -qf
            self.flags.append([word])
        else:
            self.unknown.append(flag)

    def _ours(self, flag: str) -> str | None:
        """This command's words for another tool's flag."""
        name, known = folded(flag), self.parser.flags
        found = [ours for ours, theirs in _FLAGS.items() if name in map(folded, theirs.split())]
        if axis := usual_axis(re.sub("^target", "", name)):
            found.append(f"--layout {axis}={{}}")
        found += _format_options(flag.lstrip("-").replace("-", "_"))
        if registry().knows(name):
            found.append(f"--to {registry().own_name(name)}")
        places = _PLACES if "--to" in known else _PLACES[:1]
        usable = {*known, *places, "{}", ""}
        return next((ours for ours in found if ours.partition(" ")[0] in usable), None)

    def line(self, usual: Sequence[str] = ()) -> str | None:
        """The whole command, with the `usual` flags that it lacks. None if it would be refused."""
        values: dict[str, list[str]] = {"SRC": [], "DST": [], "--layout": []}
        flags: list[str] = []
        for flag in self.flags:
            if flag[0] in values:
                values[flag[0]] += flag[1:]
            else:
                flags += flag
        if values["--layout"]:
            flags += "--layout", ",".join(values["--layout"])
        out = ["--out"] if self.command == "average" and values["DST"] else []
        paths = [*values["SRC"], *self.paths, *out, *values["DST"]]
        given = {*flags, *(["--to"] if paths and registry().writers_of(paths[-1]) else [])}
        pairs = (usual[i : i + 2] for i in range(0, len(usual), 2))
        words = [*paths, *(word for pair in pairs if pair[0] not in given for word in pair), *flags]
        with suppress(OptionError):
            args = vars(self.parser.parse(words))
            if not self.unknown:
                if args.get("dtype"):
                    as_dtype(args["dtype"])  # its refusal is better advice than the command
                return shlex.join(["ckptreg", self.command, *words])
        return None


def _format_options(name: str) -> Iterator[str]:
    """The option of a reader or writer that has a flag's name, as `max_shard_size` does."""
    readers: list[Any] = [offer.item.Options for offer in registry().readers]
    writers: list[Any] = [ModelOptions, *(offer.item.Options for offer in registry().writers)]
    for flag, kinds in ("-r", readers), ("-w", writers):
        for field in filter(None, (fields_dict(kind).get(name) for kind in kinds)):
            yield f"{flag} {name}={'true' if 'bool' in str(field.type) else '{}'}"
