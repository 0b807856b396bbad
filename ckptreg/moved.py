"""Public names still import from the modules that defined them in the first release.

Pickles name those modules too, and some result classes have no other documented home.
"""

from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each module that is gone, and where to look for its names before the toolkit.
_MOVED = {
    "api.catalog": "catalog",
    "api.checking": "verify.check",
    "api.diffing": "verify.diff",
    "api.digesting": "verify.digest",
    "api.reading": "reading.rules",
    "api.report": "pipeline.report",
    "api.writing": "pipeline.convert",
    "state.checkpoint": "checkpoint",
    "state.notes": "notes",
    "state.trees": "checkpoint.trees",
    **dict.fromkeys(
        [
            *("api", "api.conventions", "api.layouts", "api.rules", "transforms.tied_head"),
            *("architecture", "architecture.base", "architecture.config"),
            *("architecture.operations", "architecture.tables"),
            *("state", "state.box", "state.cut", "state.dtypes", "state.flat", "state.foreign"),
            *("state.layout", "state.optimizer", "state.source", "state.tensor"),
        ],
        "toolkit",
    ),
}


class MovedModules:
    """An import hook that stands in for the modules of `_MOVED`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        loader: Any = self
        is_moved = package == "ckptreg" and module in _MOVED
        return ModuleSpec(name, loader, is_package=True) if is_moved else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in "toolkit", _MOVED[module.__name__.partition(".")[2]]:
            found = import_module(f"ckptreg.{home}")
            vars(module).update({k: getattr(found, k) for k in dir(found) if k[0] != "_"})
