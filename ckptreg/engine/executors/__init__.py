"""The places where steps run. `ckptreg.engine.executor` has their interface."""

from typing import TYPE_CHECKING

from ckptreg.errors import OptionError, UnsupportedError, nearest

if TYPE_CHECKING:
    from ckptreg.engine.executor import Executor

NAMES = ("threads", "torchrun", "ray")


def as_executor(given: "str | Executor | None") -> "Executor | None":
    """The executor of a name. None is this process's threads."""
    if not isinstance(given, str):
        return given
    if given == "torchrun":
        from ckptreg.engine.executors.torchrun import join

        return join()
    if given == "ray":
        try:
            from ckptreg.engine.executors.ray import Ray
        except ImportError as error:
            raise UnsupportedError(
                "Ray needs the ray extra: pip install 'ckptreg[ray]'."
            ) from error
        return Ray()
    if given != "threads":
        raise OptionError(f"There is no executor {given!r}. {nearest(given, NAMES)}")
    return None
