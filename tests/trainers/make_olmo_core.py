"""Write folders/olmo_core with OLMo-core's Trainer, and have that Trainer resume our output.

It also compares the logits of OLMo-core's models with those of their exports, and stores the
settings with which they agreed. Only `cached_path`, which serves remote storage, is a stand-in.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import ckptreg

FOLDER = Path(__file__).parent / "folders/olmo_core"
VOCABULARY, LENGTH, BATCH = 19, 8, 16


def local_path(path, **options):
    return Path(path).resolve(strict=True)


def model_configs():
    from olmo_core.nn import rope
    from olmo_core.nn.attention import AttentionType, SlidingWindowAttentionConfig
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

    sizes = {"d_model": 16, "vocab_size": VOCABULARY, "n_layers": 3, "n_heads": 2, "n_kv_heads": 1}

    def llama(**changes):
        return TransformerConfig.llama_like(**sizes | changes, hidden_size_multiple_of=8)

    olmo = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
    window = SlidingWindowAttentionConfig([3, 3, -1], force_full_attention_on_first_layer=False)
    fused = llama()
    fused.block.sequence_mixer.name = AttentionType.fused_v2
    return {
        "olmo2": llama(**olmo, d_model=8, n_layers=1),
        "olmo3": llama(**olmo, sliding_window=window).with_rope_scaling(
            rope.YaRNRoPEScalingConfig(old_context_len=64)
        ),
        "llama3": llama(rope_scaling=rope.StepwiseRoPEScalingConfig(old_context_len=64)),
        "llama-linear": llama(rope_scaling=rope.PIRoPEScalingConfig()),
        "llama-complex": llama(rope_type=rope.RoPEType.complex),
        "llama-fused": fused,
        "qwen3": llama(qk_norm=True, use_head_qk_norm=True, head_dim=4, tie_word_embeddings=True),
        "gemma3": TransformerConfig.gemma3_like(
            **sizes, hidden_size=24, local_window_size=3, global_layer_interval=2
        ),
    }


def check_export(config, work):
    """Compare a model's logits with its export's, and its weights with the way back."""
    from olmo_core.train.checkpoint import Checkpointer

    model, ids = config.build().eval(), torch.randint(VOCABULARY, (2, 9))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, float(weight.ndim == 1), 0.3)
    module = SimpleNamespace(state_dict_to_save=lambda: {"model": model.state_dict()})
    Checkpointer(work_dir=work).save(work / "step0", module, {"global_step": 0, "world_size": 1})
    (work / "step0/config.json").write_text(json.dumps({"model": config.as_config_dict()}))
    ckptreg.convert(work / "step0", work / "hf", dst_fmt="hf", verify=True)
    export, info = AutoModelForCausalLM.from_pretrained(work / "hf", output_loading_info=True)
    assert not any(info.values()), info
    torch.testing.assert_close(export(ids).logits, model(ids), atol=1e-4, rtol=1e-4)
    return {
        "model": config.as_config_dict(),
        "shapes": {name: list(weight.shape) for name, weight in model.state_dict().items()},
        "export": json.loads((work / "hf/config.json").read_text()),
    }


def train(config, work, name, source=None):
    """Train to step 4, which is still within the warm-up, and return the weights."""
    from olmo_core import data, optim
    from olmo_core.train import Duration, TrainerConfig, callbacks
    from olmo_core.train.train_module import TransformerTrainModuleConfig

    tokenizer = data.TokenizerConfig(VOCABULARY, eos_token_id=2, pad_token_id=1)
    dataset = data.NumpyFSLDatasetConfig(
        paths=[str(work / "tokens.npy")],
        sequence_length=LENGTH,
        tokenizer=tokenizer,
        dtype=data.NumpyDatasetDType.uint16,
        work_dir=str(work / "data"),
    )
    overrides = [optim.OptimGroupOverride(["*norm.weight"], {"weight_decay": 0.0})]
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=BATCH,
        max_sequence_length=LENGTH,
        optim=optim.SkipStepAdamWConfig(lr=0.05, weight_decay=0.1, group_overrides=overrides),
        scheduler=optim.CosWithWarmup(warmup=6),
    ).build(config.build())
    loader = data.NumpyDataLoaderConfig(global_batch_size=BATCH, seed=3).build(dataset.build())
    trainer = TrainerConfig(
        str(work / name), max_duration=Duration.steps(4), no_evals=True
    ).with_callback(
        "checkpointer", callbacks.CheckpointerCallback(save_interval=2, save_async=False)
    )
    trainer = trainer.with_callback("config", callbacks.ConfigSaverCallback()).build(module, loader)
    trainer.callbacks["config"].config = {
        "model": config.as_config_dict(),
        "dataset": {"sequence_length": LENGTH, "tokenizer": tokenizer.as_config_dict()},
    }
    if source:
        trainer.load_checkpoint(source, load_trainer_state=True, load_optim_state=True)
        assert trainer.global_step == 2
    trainer.fit()
    return module.model.state_dict()


def check_resuming(config, work):
    np.random.default_rng(0).integers(VOCABULARY, size=400, dtype="uint16").tofile(
        work / "tokens.npy"
    )
    expected, step = train(config, work, "run"), work / "run/step2"
    ckptreg.convert(step, work / "same", layout="dp=2", verify=True, strict=True)
    torch.testing.assert_close(train(config, work, "a", work / "same"), expected, atol=0, rtol=0)
    place = {"tokens": 2 * BATCH, "data_loader": {"seed": 3, "tokens_processed": 2 * BATCH}}
    for other in "dcp", "hf-trainer":
        there, back = work / other, work / f"{other}-back"
        ckptreg.convert(step, there, dst_fmt=other, dst_options={"names": "hf"}, verify=True)
        shutil.rmtree(there / "train", ignore_errors=True)
        ckptreg.convert(there, back, None, "olmo-core", dst_options=place, verify=True)
        resumed = train(config, work, f"{other}-run", back)
        torch.testing.assert_close(resumed, expected, atol=0, rtol=0)
    return step


def main():
    sys.modules["cached_path"] = MagicMock(cached_path=local_path)
    sys.modules["cached_path.schemes"] = MagicMock()
    from olmo_core.distributed.checkpoint import load_keys

    torch.manual_seed(0)
    configs = model_configs()
    with tempfile.TemporaryDirectory() as work:
        exports = {name: check_export(each, Path(work, name)) for name, each in configs.items()}
        step = check_resuming(configs["olmo2"], Path(work))
        shutil.rmtree(FOLDER, ignore_errors=True)
        shutil.copytree(step, FOLDER / "step2", ignore=shutil.ignore_patterns("data_paths.txt"))
    keys = {}
    for name in exports["olmo2"]["shapes"]:
        keys[f"model/{name}"] = f"model.{name}"
        keys |= {f"optim/{name}/{k}": f"optim.state.{name}.{k}" for k in ("exp_avg", "exp_avg_sq")}
    tensors = load_keys(FOLDER / "step2/model_and_optim", keys.values())
    save_file(dict(zip(keys, tensors, strict=True)), FOLDER / "expected.safetensors")
    (FOLDER / "exports.json").write_text(json.dumps(exports))


if __name__ == "__main__":
    main()
