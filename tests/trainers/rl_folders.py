"""Comparing checkpoints with the folders that verl and slime wrote."""

import shutil
from pathlib import Path

from safetensors.numpy import load_file

import ckptreg

FOLDERS = Path(__file__).parent / "folders"


def state_of(path, **options):
    """The bytes of each weight and moment."""
    checkpoint = ckptreg.read(path, **options)
    tensors = {f"model/{name}": tensor for name, tensor in checkpoint.model.items()}
    for name, slots in checkpoint.optimizer.state.items():
        tensors |= {f"optim/{name}/{k}": slot for k, slot in slots.items() if k != "step"}
    return {key: (tensor.shape, tensor.tobytes()) for key, tensor in tensors.items()}


def expected(name):
    return {
        k: (v.shape, v.tobytes()) for k, v in load_file(FOLDERS / f"{name}.safetensors").items()
    }


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def copied(name, tmp_path):
    return shutil.copytree(FOLDERS / name, tmp_path / "run")


def said(report, kind=None):
    return " ".join(note.message for note in report.notes if kind in (None, note.kind))
