"""The places where steps run. `base` defines their interface."""

from typing import TYPE_CHECKING

from ckptreg.errors import OptionError, nearest
from ckptreg.extras import needs_extra

if TYPE_CHECKING:
    from ckptreg.engine.executors.base import Executor

NAMES = ("threads", "torchrun", "ray")


def as_executor(given: "str | Executor | None") -> "Executor | None":
    """Return the executor of a name, or None for threads. Each is imported only if it is used."""
    if not isinstance(given, str):
        return given
    if given == "torchrun":
        from ckptreg.engine.executors.torchrun import join

        return join()
    if given == "ray":
        with needs_extra("Ray", "ray"):
            from ckptreg.engine.executors.ray import Ray
        return Ray()
    if given != "threads":
        raise OptionError(f"There is no executor {given!r}. {nearest(given, NAMES)}")
    return None
