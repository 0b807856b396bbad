"""A package's public names, each imported on first use, because no job needs them all."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def lazy_exports(
    package: str, homes: Mapping[str, str]
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Return the package's `__all__`, `__getattr__` and `__dir__`.

    `homes` gives the names in each module of ckptreg. An empty text exports the module itself.
    No name may be a submodule's too: importing that would put it in the name's place.
    """
    modules = {
        name: module
        for module, names in homes.items()
        for name in names.split() or [module.rpartition(".")[2]]
    }

    def load(name: str) -> Any:
        if name not in modules:
            if name.isidentifier() and name[0] != "_" and find_spec(f"{package}.{name}"):
                return import_module(f"{package}.{name}")
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = import_module(f"ckptreg.{modules[name]}")
        value = getattr(home, name) if homes[modules[name]] else home
        setattr(sys.modules[package], name, value)
        return value

    return sorted(modules), load, lambda: sorted({*modules, *vars(sys.modules[package])})
