"""The hooks. Each hands over objects and none is `firstresult`: install order decides nothing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

from ckptreg.contract import Reader, Writer

if TYPE_CHECKING:
    from ckptreg.models.architecture import Architecture
    from ckptreg.models.family import Convention

hookspec = pluggy.HookspecMarker("ckptreg")
hookimpl = pluggy.HookimplMarker("ckptreg")


@hookspec
def ckptreg_readers() -> Iterable[Reader]:  # type: ignore[empty-body]
    """The formats that this plugin reads."""


@hookspec
def ckptreg_writers() -> Iterable[Writer]:  # type: ignore[empty-body]
    """The formats that this plugin writes."""


@hookspec
def ckptreg_architectures() -> "Iterable[Architecture]":  # type: ignore[empty-body]
    """The model families that this plugin knows."""


@hookspec
def ckptreg_conventions() -> "Iterable[Convention]":  # type: ignore[empty-body]
    """The trainers for which this plugin knows how they store the blocks of model families."""
