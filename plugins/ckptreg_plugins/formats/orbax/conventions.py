"""The names of JAX models."""

from ckptreg import toolkit as kit
from ckptreg_plugins.formats.orbax.flax import Flax
from ckptreg_plugins.formats.orbax.maxtext import MaxText


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [MaxText(), Flax()]
