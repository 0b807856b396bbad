"""`diffusers`: a model folder, a pipeline of them, or a step of its training scripts.

    config.json, diffusion_pytorch_model[.VARIANT].safetensors     a model, also in shards or .bin
    model_index.json, COMPONENT/                                   a pipeline
    MODEL/, MODEL_ema/ or pytorch_lora_weights.safetensors,        a step: `Accelerator.save_state`
      optimizer.bin, scheduler.bin, random_states_R.pkl              with the scripts' hook

Only a model folder is written.
"""

from ckptreg import toolkit as kit
from ckptreg_plugins.trainers.diffusers.reader import DiffusersReader
from ckptreg_plugins.trainers.diffusers.writer import DiffusersWriter


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [DiffusersReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [DiffusersWriter()]
