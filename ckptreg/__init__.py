"""Convert training checkpoints between formats and parallel layouts, bit for bit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ckptreg import transforms as transforms
    from ckptreg.api.catalog import formats as formats
    from ckptreg.api.catalog import register as register
    from ckptreg.api.checking import check as check
    from ckptreg.api.diffing import diff as diff
    from ckptreg.api.digesting import digest as digest
    from ckptreg.api.reading import read as read
    from ckptreg.api.report import Report as Report
    from ckptreg.api.writing import convert as convert
    from ckptreg.errors import CkptregError as CkptregError
    from ckptreg.hookspecs import hookimpl as hookimpl
    from ckptreg.live.distributing import distributed_state_dict as distributed_state_dict
    from ckptreg.live.loading import load_into as load_into
    from ckptreg.live.storage_reader import StorageReader as StorageReader
    from ckptreg.live.writing import write as write
    from ckptreg.state.checkpoint import Checkpoint as Checkpoint
    from ckptreg.state.layout import Layout as Layout
    from ckptreg.state.optimizer import Optimizer as Optimizer
    from ckptreg.state.tensor import Tensor as Tensor

# Each name is imported on first use: some need torch, and no command needs them all.
_HOMES = {
    "Checkpoint": "state.checkpoint",
    "CkptregError": "errors",
    "Layout": "state.layout",
    "Optimizer": "state.optimizer",
    "Report": "api.report",
    "StorageReader": "live.storage_reader",
    "Tensor": "state.tensor",
    "check": "api.checking",
    "convert": "api.writing",
    "diff": "api.diffing",
    "digest": "api.digesting",
    "distributed_state_dict": "live.distributing",
    "formats": "api.catalog",
    "hookimpl": "hookspecs",
    "load_into": "live.loading",
    "read": "api.reading",
    "register": "api.catalog",
    "transforms": "transforms",
    "write": "live.writing",
}

if not TYPE_CHECKING:  # a type checker would take these to mean that any name exists
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{_HOMES[name]}")
        return home if name == _HOMES[name] else getattr(home, name)

    def __dir__() -> list[str]:
        return __all__
