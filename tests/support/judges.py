"""Loading our output with the formats' own libraries, never with our readers."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save


def load_dcp(folder):
    with tempfile.TemporaryDirectory() as scratch:
        dcp_to_torch_save(folder, f"{scratch}/full.pt")
        return torch.load(f"{scratch}/full.pt", weights_only=False)


def load_full(file):
    return torch.load(file, weights_only=True, mmap=True)


def load_safetensors(path):
    files = sorted(Path(path).glob("*.safetensors")) or [path]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
