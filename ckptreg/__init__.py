"""Convert training checkpoints between formats and parallel layouts, bit for bit."""

import sys
from typing import TYPE_CHECKING, Any

from ckptreg.exports import lazy_exports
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

_HOMES = {
    "catalog": "formats register",
    "checkpoint.checkpoint": "Checkpoint",
    "checkpoint.optimizer": "Optimizer",
    "errors": (
        "CkptregError DamagedError DestinationError NotFoundError OptionError PluginError "
        "StorageError UnsupportedError"
    ),
    "hookspecs": "hookimpl",
    "layout.layout": "Layout",
    "live.async_writing": "async_write",
    "live.distributing": "distributed_state_dict",
    "live.loading": "load_into",
    "live.storage_reader": "StorageReader",
    "live.storage_writer": "StorageWriter",
    "live.writing": "write",
    "pipeline.average": "average",
    "pipeline.convert": "convert",
    "pipeline.report": "Report",
    "reading.rules": "read",
    "tensor.lazy": "Tensor",
    "transforms": "",
    "verify.check": "check",
    "verify.diff": "diff",
    "verify.digest": "digest",
}

if not TYPE_CHECKING:  # a type checker would take these to mean that any name exists
    __all__, _load, _ = lazy_exports(__name__, _HOMES)

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            from importlib.metadata import version  # slow to import

            return version(__name__)
        return _load(name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
