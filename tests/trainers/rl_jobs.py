"""The tiny model and the ranks that verl's and slime's scripts share."""

import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2ForTokenClassification

FOLDERS = Path(__file__).parent / "folders"
STEP = 2


def launch(function, world_size, *args):
    """Run ranks on gloo. They are forked, which spares each the imports."""

    def rank_main(rank, store):
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
        function(*args)
        dist.destroy_process_group()

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            rank_main, (f"{folder}/store",), world_size, start_method="fork"
        )


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def qwen(seed, tied=False, critic=False, layers=1):
    config = Qwen2Config(
        hidden_size=8,
        intermediate_size=10,
        num_hidden_layers=layers,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=13,
        tie_word_embeddings=tied,
        initializer_range=0.3,
        classifier_dropout=0.0,
        num_labels=1 if critic else 2,
    )
    torch.manual_seed(seed)
    model = (Qwen2ForTokenClassification if critic else Qwen2ForCausalLM)(config)
    config.architectures = [type(model).__name__]
    return model


def train(model, optimizer, scheduler, steps):
    """Every rank has the same batch, so the steps do not depend on the world size."""
    for step in steps:
        ids = torch.randint(13, (2, 5), generator=torch.Generator().manual_seed(step))
        (model(ids).logits - ids[..., None] / 13).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def whole_state(model, optimizer):
    """torch's own gather of the weights and moments."""
    weights, state = get_state_dict(
        model, optimizer, options=StateDictOptions(full_state_dict=True)
    )
    tensors = {f"model/{name}": weight for name, weight in weights.items()}
    for name, slots in state["state"].items():
        tensors |= {f"optim/{name}/{k}": v for k, v in slots.items() if k != "step"}
    return {key: tensor.clone() for key, tensor in tensors.items()}


def store(tensors, file):
    if dist.get_rank() == 0:
        save_file(tensors, file)


def require(tensors, file, **tolerance):
    torch.testing.assert_close(tensors, load_file(file), msg=lambda m: f"{file}: {m}", **tolerance)
