"""Write folders/torchtune with torchtune's single-device recipes, and have them resume our output.

The libraries for data sets, images and tokenizers are stand-ins, since the tokens are made here.
With a later torchtune on the path, which has step folders, the checks run and nothing is stored.
"""

import copy
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import transformers
from peft import PeftModel
from safetensors.torch import save_file

import ckptreg.toolkit

FOLDER = Path(__file__).parent / "folders/torchtune"
ABSENT = ["datasets", "datasets.distributed", "torchvision", "tiktoken", "tiktoken.load"]
SIZES = {"vocab_size": 19, "num_layers": 1, "num_heads": 2, "num_kv_heads": 1, "embed_dim": 8}
SIZES |= {"intermediate_dim": 12, "max_seq_len": 32, "norm_eps": 1e-5}
LORA = {"lora_attn_modules": ["q_proj", "k_proj"], "apply_lora_to_mlp": True, "lora_rank": 2}
LORA |= {"lora_alpha": 4, "lora_dropout": 0.0}
TIED = {"tie_word_embeddings": True, "rope_base": 10000.0}
# Each run's model in transformers, its type and builder in torchtune, and the recipe's settings.
RUNS = {
    "full": ("Llama", "LLAMA2", "llama2.llama2", {}, {}),
    "in-backward": ("Llama", "LLAMA2", "llama2.llama2", {}, {"optimizer_in_bwd": True}),
    "qwen2": ("Qwen2", "QWEN2", "qwen2.qwen2", TIED, {}),
    "lora": ("Llama", "LLAMA2", "llama2.lora_llama2", LORA, {}),
    "dora": ("Llama", "LLAMA2", "llama2.lora_llama2", LORA | {"use_dora": True}, {}),
    "qwen2-lora": ("Qwen2", "QWEN2", "qwen2.lora_qwen2", LORA | TIED, {}),
}
STORED = ("full", "in-backward", "lora")


def tokenizer():
    return SimpleNamespace(pad_id=0, max_seq_len=32)


def dataset(tokenizer):
    rows = torch.randint(1, 19, (4, 9), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"tokens": row, "labels": row} for row in rows]


def has_step_folders():
    from torchtune import training

    return hasattr(training, "VAL_DATALOADER_KEY")


def save_base(kind, folder, **settings):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=19,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        rms_norm_eps=1e-5,
        tie_word_embeddings=kind in ("Qwen2", "Gemma", "Gemma2"),
        initializer_range=0.3,
        **settings,
    )
    getattr(transformers, f"{kind}ForCausalLM")(config).save_pretrained(folder)


def recipe_for(run, base, output, resume=False):
    import torchtune
    from omegaconf import OmegaConf

    _, model_type, builder, model, settings = RUNS[run]
    kind = "lora" if "lora" in builder else "full"
    file = Path(torchtune.__file__).parents[1] / f"recipes/{kind}_finetune_single_device.py"
    spec = importlib.util.spec_from_file_location("recipe", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    if merge := getattr(module, "get_merged_lora_ckpt", None):
        # It merges in place, into what is a copy of the weights only if they come from a GPU.
        module.get_merged_lora_ckpt = lambda state, **lora: merge(copy.deepcopy(state), **lora)
    files = ["model.safetensors"]
    if resume and kind == "full" and not has_step_folders():
        files = [str(file.relative_to(output)) for file in output.glob("*/model*.safetensors")]
    loss = "LinearCrossEntropyLoss" if has_step_folders() else "CEWithChunkedOutputLoss"

    def component(name, **options):
        return {"_component_": name, **options}

    config = {
        "model": component(f"torchtune.models.{builder}", **SIZES, **model),
        "checkpointer": component(
            "torchtune.training.FullModelHFCheckpointer",
            checkpoint_dir=str(base),
            checkpoint_files=files,
            model_type=model_type,
            output_dir=str(output),
        ),
        "tokenizer": component("tests.trainers.make_torchtune.tokenizer"),
        "dataset": component("tests.trainers.make_torchtune.dataset"),
        "optimizer": component("torch.optim.AdamW", lr=0.05),
        "lr_scheduler": component(
            "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup", num_warmup_steps=5
        ),
        "log_level": "INFO",
        "loss": component(f"torchtune.modules.loss.{loss}"),
        "metric_logger": component("torchtune.training.metric_logging.StdoutLogger"),
        "device": "cpu",
        "dtype": "fp32",
        "seed": 0,
        "shuffle": False,
        "compile": False,
        "epochs": 3,
        "batch_size": 2,
        "max_steps_per_epoch": None,
        "optimizer_in_bwd": False,
        "gradient_accumulation_steps": 1,
        "enable_activation_checkpointing": True,
        "output_dir": str(output),
        "resume_from_checkpoint": resume,
        **settings,
        **({"save_every_n_steps": 2} if has_step_folders() and kind == "full" else {}),
    }
    config = OmegaConf.create(config)
    name = {"full": "FullFinetuneRecipeSingleDevice", "lora": "LoRAFinetuneRecipeSingleDevice"}
    recipe = getattr(module, name[kind])(config)
    recipe.setup(config)
    return recipe


def state_of(recipe):
    """The trained parameters and their first moments, under torchtune's names."""
    each = getattr(recipe, "_optim_ckpt_wrapper", None)
    own = getattr(recipe, "optimizer", None) or getattr(recipe, "_optimizer", None)
    optimizers = each.optim_map if each else getattr(own, "_optimizers", {0: own})
    moments = {p: s["exp_avg"] for o in optimizers.values() for p, s in o.state.items()}
    state = {}
    for name, weight in recipe._model.named_parameters():
        name = name.replace("_checkpoint_wrapped_module.", "")
        if weight in moments:
            state |= {f"model/{name}": weight.detach(), f"optim/{name}/exp_avg": moments[weight]}
    return {name: tensor.clone() for name, tensor in state.items()}


def resumed(run, base, output):
    recipe = recipe_for(run, base, output, resume=True)
    loaded = state_of(recipe)
    recipe.train()
    return loaded, state_of(recipe)


def check(run, work):
    """Return the run as it was after two epochs, and the state that a recipe loads from it."""
    base, stopped, is_lora = work / "base", work / "stopped", "lora" in RUNS[run][2]
    save_base(RUNS[run][0], base)
    recipe = recipe_for(run, base, work / "run")
    recipe.train()
    steps = sorted(path for path in (work / "run").glob("*_[0-9]*") if path.is_dir())
    shutil.copytree(work / "run", stopped, ignore=shutil.ignore_patterns(steps[-1].name, "*.txt"))

    ckptreg.convert(stopped, work / "same", verify=True, strict=True)
    shutil.copytree(stopped, work / "own", ignore=shutil.ignore_patterns(steps[0].name))
    loaded, expected = resumed(run, base, work / "own")
    torch.testing.assert_close(
        resumed(run, base, work / "same"), (loaded, expected), atol=0, rtol=0
    )
    if not is_lora:  # that recipe starts its schedule again, also from a folder of its own
        torch.testing.assert_close(expected, state_of(recipe), atol=0, rtol=0)
    if not RUNS[run][4]:
        ckptreg.convert(stopped, work / "trainer", dst_fmt="hf-trainer", verify=True)
        (work / "trainer/ckptreg_extra.pt").unlink()
        options = {"epochs": 2, "assets": str(base)}
        options |= {"variant": steps[0].name.partition("_")[0]} if has_step_folders() else {}
        ckptreg.convert(
            work / "trainer", work / "back", dst_fmt="torchtune", dst_options=options, verify=True
        )
        torch.testing.assert_close(resumed(run, base, work / "back")[1], expected, atol=0, rtol=0)

    ids = torch.randint(19, (2, 9))
    recipe._model.set_num_output_chunks(0)
    recipe._model.skip_output_layer = False
    ckptreg.convert(work / "run", work / "hf", dst_fmt="hf", verify=True)
    exports = [transformers.AutoModelForCausalLM.from_pretrained(work / "hf")]
    if is_lora:
        ckptreg.convert(work / "run", work / "peft", dst_fmt="peft", verify=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        exports.append(PeftModel.from_pretrained(model, work / "peft"))
    for export in exports:
        torch.testing.assert_close(export(ids).logits, recipe._model(ids), atol=1e-4, rtol=1e-4)
    return stopped, loaded


def check_names(work):
    """Compare other models' names, order and rows with those of torchtune's own loader."""
    from torchtune.models import gemma, gemma2, mistral, phi3
    from torchtune.training import FullModelHFCheckpointer

    sized = {**SIZES, "head_dim": 4}
    models = {
        ("Mistral", "MISTRAL"): mistral.mistral(**SIZES),
        ("Gemma", "GEMMA"): gemma.gemma(**sized),
        ("Gemma2", "GEMMA2"): gemma2.gemma2(**sized),
        ("Phi3", "PHI4"): phi3.phi3(**SIZES),
    }
    for (kind, model_type), model in models.items():
        save_base(kind, work / kind, head_dim=4, pad_token_id=0)
        loader = FullModelHFCheckpointer(
            str(work / kind), ["model.safetensors"], model_type, str(work / "out")
        )
        ours = ckptreg.toolkit.in_convention(ckptreg.read(work / kind), "torchtune")
        found = {name: each.read() for name, each in ours.model.items() if name not in ours.aliases}
        assert list(found) == [name for name, _ in model.named_parameters()], kind
        torch.testing.assert_close(found, loader.load_checkpoint()["model"], atol=0, rtol=0)


def main():
    sys.modules.update({name: MagicMock(__spec__=MagicMock()) for name in ABSENT})
    with tempfile.TemporaryDirectory() as work:
        check_names(Path(work))
    for run in sys.argv[1:] or RUNS:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as work:
            stopped, state = check(run, Path(work))
            if run in STORED and not has_step_folders():
                shutil.rmtree(FOLDER / run, ignore_errors=True)
                shutil.copytree(stopped, FOLDER / run)
                save_file(state, FOLDER / f"{run}.safetensors")


if __name__ == "__main__":
    main()
