"""Convert training checkpoints between formats and parallel layouts, bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptreg import transforms
from ckptreg.api.catalog import formats, register
from ckptreg.api.checking import check
from ckptreg.api.diffing import diff
from ckptreg.api.digesting import digest
from ckptreg.api.reading import read
from ckptreg.api.report import Report
from ckptreg.api.writing import convert
from ckptreg.errors import CkptregError
from ckptreg.hookspecs import hookimpl
from ckptreg.live.writing import write
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.layout import Layout
from ckptreg.state.optimizer import Optimizer
from ckptreg.state.tensor import Tensor

if TYPE_CHECKING:
    from ckptreg.live.distributing import distributed_state_dict
    from ckptreg.live.loading import load_into
    from ckptreg.live.storage_reader import StorageReader

__all__ = [
    "Checkpoint",
    "CkptregError",
    "Layout",
    "Optimizer",
    "Report",
    "StorageReader",
    "Tensor",
    "check",
    "convert",
    "diff",
    "digest",
    "distributed_state_dict",
    "formats",
    "hookimpl",
    "load_into",
    "read",
    "register",
    "transforms",
    "write",
]

# These import torch, which takes seconds, so they wait until they are used.
_LAZY = {
    "StorageReader": "ckptreg.live.storage_reader",
    "distributed_state_dict": "ckptreg.live.distributing",
    "load_into": "ckptreg.live.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
