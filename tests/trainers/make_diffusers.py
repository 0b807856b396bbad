"""Write the stored folders with the save hooks that diffusers' training scripts use."""

import shutil
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from accelerate import Accelerator
from diffusers.training_utils import EMAModel
from diffusers.utils import convert_state_dict_to_diffusers
from safetensors.torch import save_file

HOME = Path(__file__).parent / "folders/diffusers"
SIZES = {"block_out_channels": (2,), "layers_per_block": 1, "norm_num_groups": 1}


def models():
    unet = diffusers.UNet2DConditionModel(
        **SIZES,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        cross_attention_dim=2,
    )
    config = transformers.CLIPTextConfig(
        vocab_size=5,
        hidden_size=2,
        intermediate_size=2,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=3,
    )
    return {"unet": unet, "text_encoder": transformers.CLIPTextModel(config)}


def run(name, models, groups, save, after_step=lambda: None):
    """Train on random gradients, save a step, and return each trained parameter's moment."""
    accelerator = Accelerator(cpu=True)
    trained = [[p for p in model.parameters() if p.requires_grad] for model in models.values()]
    optimizer = torch.optim.AdamW(groups(trained), lr=0.01)
    scheduler = diffusers.get_scheduler("constant_with_warmup", optimizer, num_warmup_steps=10)
    *_, optimizer, scheduler = accelerator.prepare(*models.values(), optimizer, scheduler)
    accelerator.register_save_state_pre_hook(lambda _, weights, to: (save(to), weights.clear()))
    for _ in range(3):
        accelerator.backward(sum((p * torch.randn_like(p)).sum() for each in trained for p in each))
        optimizer.step(), scheduler.step(), optimizer.zero_grad(), after_step()
    accelerator.save_state(HOME / name / "checkpoint-3")
    return {
        f"{model}.{key}": optimizer.state[weight]["exp_avg"]
        for model in models
        for key, weight in models[model].named_parameters()
        if weight.requires_grad
    }


def dreambooth():
    """Both models in one group, and the UNet's average."""
    both = models()
    unet = both["unet"]
    ema = EMAModel(unet.parameters(), 0.9, model_cls=type(unet), model_config=unet.config)

    def save(folder):
        ema.save_pretrained(f"{folder}/unet_ema")
        for name, model in both.items():
            model.save_pretrained(f"{folder}/{name}")

    def chained(trained):
        return [weight for each in trained for weight in each]

    moments = run("dreambooth", both, chained, save, lambda: ema.step(unet.parameters()))
    save_file(moments, HOME / "dreambooth.safetensors")


def lora():
    """A group for each model's adapter. The base is the step of `dreambooth`."""
    both = models()
    both["unet"].requires_grad_(False).add_adapter(
        peft.LoraConfig(r=2, target_modules=["conv1", "time_emb_proj"])
    )
    both["text_encoder"].requires_grad_(False).add_adapter(
        peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj", "v_proj", "out_proj"])
    )

    def save(folder):
        layers = {
            f"{name}_lora_layers": convert_state_dict_to_diffusers(
                peft.get_peft_model_state_dict(m)
            )
            for name, m in both.items()
        }
        diffusers.loaders.StableDiffusionLoraLoaderMixin.save_lora_weights(folder, **layers)

    moments = run("lora", both, lambda trained: [{"params": each} for each in trained], save)
    save_file(moments, HOME / "lora.safetensors")


if __name__ == "__main__":
    shutil.rmtree(HOME, ignore_errors=True)
    torch.manual_seed(0)
    dreambooth()
    lora()
