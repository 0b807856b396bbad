"""Commands that people type from the habits of other tools either work, or name one that does."""

import shlex
import shutil

import pytest

from ckptreg.errors import nearest
from tests.support.corpus import Case

_SOURCES = {
    "run": "dcp-fsdp2-world3",
    "zero": "deepspeed-zero2-bf16-w3",
    "mega": "megatron-legacy-tp2-pp2",
    "llama": "fairscale-llama2-mp2",
}
WEIGHTS_ONLY = "--drop optimizer --drop extra"

WORKING = {
    # uv, hf and git
    "help": "commands:",
    "help convert": "usage: ckptreg convert SRC DST",
    "version": "0.",
    "-V": "0.",
    "-v": "0.",
    "ls": "sharded-tensor",
    "list --json": '"formats"',
    "ls run": "can resume",
    "info run": "can resume",
    "show run -v": "optim/tok_embeddings.weight/exp_avg",
    "verify run": "No fault",
    "compare run run": "Equal",
    "hash run": ":",
    "cp run out": "Wrote out (dcp, dp=3)",
    "reshard run out --layout FSDP=2": "Wrote out (dcp, dp=2)",
    "convert run out -n": "Would write out",
    "convert run out -fv -j2": "__2_0.distcp",
    "convert run out --force": "Wrote out",
    "-v convert run out": "__2_0.distcp",
    "generate-shell-completion bash": "complete ",
    "avg llama llama -o mean.safetensors -n": "Would write mean.safetensors (safetensors)",
    # Names of formats, dtypes and axes
    "convert run model.safetensors": "Wrote model.safetensors (safetensors)",
    "convert run model.PT": "Wrote model.PT (fsdp-full)",
    "convert run out.pt/": "Wrote out.pt/ (dcp, dp=3)",
    "convert run out --to torch": "(fsdp-full)",
    "convert run out --from DCP --to PyTorch": "(fsdp-full)",
    "export llama out --to huggingface --dtype BF16": "(hf)",
    "convert llama out --to HF --dtype float -n": "(hf)",
    "convert zero out --to deepspeed_universal -n": "(deepspeed-universal)",
    "convert mega out --to Megatron-LM --layout TP=2,pipeline=2 -n": "(megatron, tp=2,pp=2)",
    "convert run out --layout dp_replicate=2,dp_shard=2 -n": "(dcp, replicate=2,dp=2)",
    "formats Torch": "Other names: torch",
}

TRANSLATED = {
    "convert mega out --tp 2": "convert mega out --layout tp=2",
    "convert mega out --tp=2 --pp 2 --layout dp=2": "convert mega out --layout tp=2,pp=2,dp=2",
    "convert run out --nproc-per-node 4": "convert run out --layout dp=4",
    "convert run -o out --format torch": "convert run out --to fsdp-full",
    "convert --input run --output 'a b'": "convert run 'a b'",
    "convert llama out hf": "convert llama out --to hf",
    "convert llama out -f hf": "convert llama out --to hf",
    "convert llama out --hf --bf16 -y": "convert llama out --to hf --dtype bf16",
    "convert run out --weights-only": f"convert run out {WEIGHTS_ONLY}",
    "inspect run --format json": "inspect run --json",
    "ls run -l": "inspect run --tensors",
    "average llama llama --output out": "average llama llama --out out",
    "run": "inspect run",
    "run out": "convert run out",
    "merge run out": "convert run out --to safetensors",
    "merge run out.pt": "convert run out.pt",
    "split run out --num-shards 2": "convert run out --layout dp=2",
    "download run --output-dir out": "convert run out",
    # accelerate
    "merge-weights run out": f"convert run out --to safetensors {WEIGHTS_ONLY}",
    "merge-weights run out --unsafe_serialization": f"convert run out {WEIGHTS_ONLY} --to torch",
    "estimate-memory run": "inspect run",
    # torch's format_utils
    "dcp_to_torch run out": "convert run out --to torch",
    "convert torch_to_dcp llama out": "convert llama out --to dcp",
    # DeepSpeed's scripts
    "zero_to_fp32 zero out": f"convert zero out --to torch --weights master {WEIGHTS_ONLY}",
    "zero_to_fp32.py zero out --safe_serialization --max_shard_size 5GB": (
        f"convert zero out --weights master {WEIGHTS_ONLY} --to safetensors -w max_shard_size=5GB"
    ),
    "ds_to_universal --input_folder zero --output_folder out": (
        "convert zero out --to deepspeed-universal"
    ),
    # Megatron's converter
    "convert --model-type GPT --loader legacy --saver core --load-dir mega --save-dir out "
    "--target-tensor-parallel-size 2 --target-pipeline-parallel-size 1": (
        "convert mega out --to megatron --layout tp=2,pp=1"
    ),
    # llama.cpp
    "convert llama --outfile out.safetensors --outtype f16": (
        "convert llama out.safetensors --dtype f16"
    ),
}

ADVISED = {
    "merge": "ckptreg convert SRC DST --to safetensors",
    "merge a b c": "ckptreg average",
    "quantize llama out": "ckptreg convert llama out --quantize fp8",
    "convert_hf_to_gguf.py llama --outfile m.gguf": "ckptreg convert llama m.gguf",
    "convert llama --outfile m.gguf --outtype q8_0": "llama-quantize",
    "convert llama out --dtype fp8": "--quantize fp8",
    "convert llama --tp 2": "Use --layout tp=2.",
    "convert run out --to fsdp": "dcp folder, one fsdp-full file",
    "convert run out --to torchtitan": "-w names=torchtitan",
    "convert run out --to hugingface": "Did you mean 'hf'?",
    "convert run out --dry_run": "Did you mean '--dry-run'?",
    "convert run out --layout dp=2,fsdp=2": "replicate=N,dp=M",
    "convert zero out -w max_shard_size=5GB": "These formats have it: diffusers, hf, ",
    "inspct run": "Did you mean 'inspect'?",
}


@pytest.fixture
def typed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        words = shlex.split(line)
        for name in _SOURCES.keys() & set(words):
            shutil.copytree(Case(_SOURCES[name]).entry, name, dirs_exist_ok=True)
        return cli(*words)

    return run


@pytest.mark.parametrize("line", WORKING)
@pytest.mark.slow
def test_it_works(typed, line):
    result = typed(line)
    assert result.code == 0, result.err
    assert WORKING[line] in result.out


@pytest.mark.parametrize("line", TRANSLATED)
def test_its_error_ends_with_a_command_that_works(typed, line):
    result = typed(line)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert result.err.endswith(f": ckptreg {TRANSLATED[line]}\n")
    is_writing = not TRANSLATED[line].startswith("inspect")
    again = typed(TRANSLATED[line] + " -n" * is_writing)
    assert again.code == 0, again.err


@pytest.mark.parametrize("line", ADVISED)
def test_its_error_gives_advice(typed, line):
    result = typed(line)
    assert result.code == 2
    assert ADVISED[line] in result.err


@pytest.mark.parametrize(
    "line",
    [
        "push run",
        "login",
        "init",
        "convert run out --revision main",
        "convert run out --private",
        "convert run out --to onnx",
        "convert run out --to ddp",
        "convert run out --dtype int4",
        "convert run out --only bert",
        "inspect run --to hf",
        "families bert",
    ],
)
def test_nothing_is_suggested_without_a_reason(typed, line):
    result = typed(line)
    assert result.code == 2
    assert "Did you mean" not in result.err
    assert "Try:" not in result.err


@pytest.mark.parametrize(
    ("word", "choices", "meant"),
    [
        ("dpc", "dcp hf", "dcp"),
        ("Qwen3_MoE", "qwen3 qwen3-moe", "qwen3-moe"),
        ("optimiser", "extra optimizer", "optimizer"),
        ("quant", "quantize quantize-also", "quantize"),
        ("bert", "meta peft", None),
        ("gpt", "opt", None),
        ("qwen4", "qwen2 qwen3", None),
        ("float", "float16 float32", None),
        ("layers.40.norm", "layers.4.norm", None),
        ("", "a", None),
    ],
)
def test_nearest(word, choices, meant):
    listed = f"Choose from: {choices.replace(' ', ', ')}."
    assert nearest(word, choices.split()) == (f"Did you mean {meant!r}?" if meant else listed)
