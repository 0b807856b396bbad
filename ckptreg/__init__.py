"""Convert training checkpoints between formats and parallel layouts, bit for bit."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckptreg.moved import MovedModules

if TYPE_CHECKING:
    from ckptreg import transforms as transforms
    from ckptreg.catalog import formats as formats, register as register
    from ckptreg.checkpoint import Checkpoint as Checkpoint, Optimizer as Optimizer
    from ckptreg.errors import (
        CkptregError as CkptregError,
        DamagedError as DamagedError,
        DestinationError as DestinationError,
        NotFoundError as NotFoundError,
        OptionError as OptionError,
        PluginError as PluginError,
        StorageError as StorageError,
        UnsupportedError as UnsupportedError,
    )
    from ckptreg.hookspecs import hookimpl as hookimpl
    from ckptreg.layout import Layout as Layout
    from ckptreg.live.async_writing import async_write as async_write
    from ckptreg.live.distributing import distributed_state_dict as distributed_state_dict
    from ckptreg.live.loading import load_into as load_into
    from ckptreg.live.storage_reader import StorageReader as StorageReader
    from ckptreg.live.storage_writer import StorageWriter as StorageWriter
    from ckptreg.live.writing import write as write
    from ckptreg.pipeline.average import average as average
    from ckptreg.pipeline.convert import convert as convert
    from ckptreg.pipeline.report import Report as Report
    from ckptreg.reading.rules import read as read
    from ckptreg.tensor import Tensor as Tensor
    from ckptreg.verify.check import check as check
    from ckptreg.verify.diff import diff as diff
    from ckptreg.verify.digest import digest as digest

    __version__: str

sys.meta_path.append(MovedModules())

# Each name is imported on first use: some need torch, and no command needs them all.
_HOMES = {
    "Checkpoint": "checkpoint.checkpoint",
    "CkptregError": "errors",
    "DamagedError": "errors",
    "DestinationError": "errors",
    "NotFoundError": "errors",
    "OptionError": "errors",
    "PluginError": "errors",
    "StorageError": "errors",
    "UnsupportedError": "errors",
    "Layout": "layout.layout",
    "Optimizer": "checkpoint.optimizer",
    "Report": "pipeline.report",
    "StorageReader": "live.storage_reader",
    "StorageWriter": "live.storage_writer",
    "Tensor": "tensor.lazy",
    "async_write": "live.async_writing",
    "average": "pipeline.average",
    "check": "verify.check",
    "convert": "pipeline.convert",
    "diff": "verify.diff",
    "digest": "verify.digest",
    "distributed_state_dict": "live.distributing",
    "formats": "catalog",
    "hookimpl": "hookspecs",
    "load_into": "live.loading",
    "read": "reading.rules",
    "register": "catalog",
    "transforms": "transforms",
    "write": "live.writing",
}

if not TYPE_CHECKING:  # a type checker would take these to mean that any name exists
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            from importlib.metadata import version  # slow to import

            return version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{_HOMES[name]}")
        return home if name == _HOMES[name] else getattr(home, name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
