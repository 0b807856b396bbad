"""Convert training checkpoints between formats and parallel layouts, bit for bit."""

from ckptreg import transforms
from ckptreg.api.catalog import formats, register
from ckptreg.api.checking import check
from ckptreg.api.diffing import diff
from ckptreg.api.digesting import digest
from ckptreg.api.reading import read
from ckptreg.api.report import Report
from ckptreg.api.writing import convert, write
from ckptreg.errors import CkptregError
from ckptreg.hookspecs import hookimpl
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.layout import Layout
from ckptreg.state.optimizer import Optimizer
from ckptreg.state.tensor import Tensor

__all__ = [
    "Checkpoint",
    "CkptregError",
    "Layout",
    "Optimizer",
    "Report",
    "Tensor",
    "check",
    "convert",
    "diff",
    "digest",
    "formats",
    "hookimpl",
    "read",
    "register",
    "transforms",
    "write",
]
