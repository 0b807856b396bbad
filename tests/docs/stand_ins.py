"""Small checkpoints and files to stand for the paths that the manual's examples name."""

import importlib
import json
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from unittest import mock

import numpy as np
import torch

import ckptreg
from tests.docs.pages import ROOT, Page
from tests.support import tokenizers
from tests.support.corpus import Case
from tests.support.llama import meta_weights, save_meta
from tests.support.mixtures import mixture
from tests.support.models import small_model

EXAMPLE = ROOT / "docs/examples/ckptreg-npz"


def job():
    """A Llama under Meta's names, one step into its training."""
    model = torch.nn.Module()
    for name, weight in meta_weights().items():
        *parents, leaf = name.split(".")
        module = model
        for part in parents:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, torch.nn.Parameter(weight))
    optimizer = torch.optim.AdamW(model.named_parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    sum(weight.sum() for weight in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 7}


def _run(path, fmt="dcp", layout="dp=2", **options):
    ckptreg.write(job(), path, fmt, layout=layout, **options)


def _full(path):
    _run(path, "fsdp-full", None)


def _hf_llama(path):
    meta = save_meta(path.with_name(f"{path.name}.meta"))
    ckptreg.convert(meta, path, dst_fmt="hf")


def _pretrained(model_type, **settings):
    return lambda path: small_model(model_type, **settings).save_pretrained(path)


def _with_tokenizer(path):
    small_model("qwen3", vocab_size=tokenizers.ROWS).save_pretrained(path)
    tokenizers.save("qwen2", path)


def _qwen3_run(path):
    state = small_model("qwen3", vocab_size=tokenizers.ROWS).state_dict()
    ckptreg.write({"model": state}, path, "dcp", layout="dp=2")


def _gguf(path):
    _with_tokenizer(path.with_suffix(""))
    ckptreg.write(path.with_suffix(""), path, "gguf")


def _trainer_step(path, fmt="hf-trainer"):
    model = small_model("llama")
    optimizer = torch.optim.AdamW(model.named_parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    sum(weight.sum() for weight in model.parameters()).backward()
    optimizer.step()
    scheduler.step()
    model.config.save_pretrained(assets := path.with_name(f"{path.name}.assets"))
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
    ckptreg.write(state, path, fmt, assets=str(assets))


def _with_masters(path):
    weights = {"transformer.0.router.weight": torch.rand(2, 2), "head.weight": torch.rand(2, 2)}
    optimizer = {
        "state": {name: {"master": weight} for name, weight in weights.items()},
        "param_groups": [{"params": list(weights)}],
    }
    model = {name: weight.half() for name, weight in weights.items()}
    ckptreg.write({"model": model, "optimizer": optimizer, "epoch": 7}, path, "dcp")


def _opt_template(path):
    ckptreg.convert(Case("metaseq-mp2-dp3").entry, path, dst_fmt="dcp", dst_options={"names": "hf"})


def _metaseq(path):
    """The path is a prefix: the files lie beside it."""
    case = Case("metaseq-mp2-dp3")
    for file in case.entry.iterdir():
        shutil.copy(file, path.with_name(f"{path.name}-{file.name.partition('-')[2]}"))


def _adapter(path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    get_peft_model(small_model("llama"), config).save_pretrained(path)


def _cluttered(path):
    _run(path)
    for name in "tokenizer.json", "train.log":
        (path / name).write_text("{}")
    torch.save({"weight": torch.zeros(2)}, path / "ema.pt")


def _npz(path):
    np.savez(path, weight=np.eye(4, dtype="float32"))


def _corpus(name):
    return lambda path: shutil.copytree(Case(name).entry, path)


def _trainer_folder(name):
    return lambda path: shutil.copytree(ROOT / "tests/trainers/folders" / name, path)


def _lora_run(path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(small_model("llama"), LoraConfig(target_modules=["q_proj", "v_proj"]))
    ckptreg.write({"model": model}, path, "dcp", layout="dp=2")
    model.peft_config["default"].save_pretrained(path)


def _json(make):
    return lambda path: path.write_text(json.dumps(make()))


def _deepspeed_save(name):
    return partial(shutil.copytree, ROOT / "tests/plugins/trainers/deepspeed_saves" / name)


def _rules(path):
    path.write_text(Page(ROOT / "docs/how-to/layouts.md").blocks("toml")[0])


def _trainer(name):
    return partial(shutil.copytree, ROOT / "tests/trainers/folders" / name)


def _nemo(path):
    (folder := path.with_name("unpacked")).mkdir()
    torch.save(torch.nn.Linear(4, 2).state_dict(), folder / "model_weights.ckpt")
    (folder / "model_config.yaml").write_text("sample_rate: 16000\n")
    shutil.move(shutil.make_archive(folder, "tar", folder), path)


_BY_NAME = {
    "dreambooth": _trainer("diffusers/dreambooth"),
    "checkpoints": _trainer("physicsnemo/run"),
    "asr.nemo": _nemo,
    "step_900.pt": _full,
    "full.pt": _full,
    "model.npz": _npz,
    "Llama-2-7b": save_meta,
    "Llama-2-70b": lambda path: _run(path, "fairscale", "tp=2", config=_LLAMA),
    "other_model": _corpus("fairscale-llama3-mp4"),
    "Llama-3.1-8B-hf": _hf_llama,
    "base_model": _hf_llama,
    "hf_model": _hf_llama,
    "tokenizer_folder": _hf_llama,
    "SmolLM2-135M": _pretrained(
        "llama", hidden_size=36, num_attention_heads=9, num_key_value_heads=3
    ),
    "Mixtral-8x7B": _pretrained("mixtral", num_local_experts=4),
    "OLMoE-1B-7B": _pretrained("olmoe", num_experts=4, num_experts_per_tok=2),
    "gelu_llama": _pretrained("llama", hidden_act="gelu"),
    "cluttered_run": _cluttered,
    "Qwen3-8B": _with_tokenizer,
    "qwen3.gguf": _gguf,
    "qwen3-q4.gguf": _gguf,
    "run/checkpoint_last": _metaseq,
    "new/template": _opt_template,
    "run/global_step900": partial(_run, fmt="deepspeed"),
    "run/checkpoint-900": _trainer_step,
    "state": partial(_trainer_step, fmt="accelerate"),
    "moe_run": lambda path: ckptreg.write(mixture(), path, "dcp"),
    "deepspeed_run": _corpus("deepspeed-zero2-bf16-w3"),
    "pipeline_run": _deepspeed_save("pipeline"),
    "global_step_90/actor": _corpus("ranks-dtensor-fsdp2"),
    "ppo_run": partial(shutil.copytree, ROOT / "tests/trainers/folders/verl/fsdp2"),
    "slime_run": partial(shutil.copytree, ROOT / "tests/trainers/folders/slime/run"),
    "ranks8": _corpus("ranks-shardedtensor"),
    "rules.toml": _rules,
    "fsdp.json": _json(lambda: {"hsdp_sharding_size": 8}),
    "names.json": _json(lambda: list(meta_weights())),
}
_BY_PAGE = {
    ("formats/deepspeed-parallel", "moe_run"): _deepspeed_save("moe"),
    ("formats/deepspeed", "run"): _corpus("deepspeed-zero2-bf16-w3"),
    ("formats/deepspeed-universal", "run"): _corpus("deepspeed-zero2-bf16-w3"),
    ("formats/dtensor", "names.json"): _json(
        lambda: Case("ranks-dtensor-fsdp2").options["param_names"]
    ),
    ("formats/hf", "Llama-3-8B"): save_meta,
    ("formats/nanotron", "run"): _trainer_folder("nanotron/run"),
    ("formats/olmo-core", "run/step2"): _trainer_folder("olmo_core/step2"),
    ("formats/peft", "lora_run"): _lora_run,
    ("formats/torchtune", "run"): _trainer_folder("torchtune/full"),
    ("formats/gguf", "run/step_900"): _qwen3_run,
    ("formats/megatron", "run"): lambda path: _run(path, "megatron", None, config=_LLAMA),
    ("formats/megatron", "gpt_run"): _corpus("megatron-torch-dist-dp-reshardable-tp2-dp2"),
    ("formats/megatron-other-forms", "run"): _corpus("megatron-legacy-tp2-pp2"),
    ("checking", "run/step_800"): _qwen3_run,
    ("quantization", "hf_model"): _pretrained("llama"),
    ("lora", "base_model"): _pretrained("llama"),
    ("lora", "my_adapter"): _adapter,
    ("transforms", "run/step_900"): _with_masters,
}
_LLAMA = {
    "model_type": "llama",
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
}


def make(page, name, folder):
    """Any name that is not listed stands for a Llama's training run."""
    torch.manual_seed(0)
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    _BY_PAGE.get((page, name), _BY_NAME.get(name, _run))(path)


def make_inputs(page, command, folder):
    """Make each path that a command reads, unless an earlier command has made it."""
    verb, *arguments = command
    positional = [*takewhile(lambda word: not word.startswith("-"), arguments)]
    counts = {"convert": 1, "inspect": 1, "check": 1, "digest": 1, "diff": 2, "average": None}
    inputs = positional[: counts.get(verb, 0)]
    for flag, value in zip(command, arguments, strict=False):
        name = value.rpartition("=")[2]
        if flag == "--like" or (flag[0] == "-" and (name in _BY_NAME or (page, name) in _BY_PAGE)):
            inputs.append(name)
    for name in inputs:
        if not (folder / name).exists():
            make(page, name, folder)


@contextmanager
def npz_plugin():
    """The tutorial's plugin, as if it were installed."""
    with mock.patch("sys.path", [str(EXAMPLE), *sys.path]):
        remove = ckptreg.register(importlib.import_module("ckptreg_npz"))
    try:
        yield
    finally:
        remove()
