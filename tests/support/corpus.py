"""The corpus: small checkpoints that real producers wrote, with their ground truth."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file

import ckptreg

ROOT = Path(__file__).parents[1] / "corpus"


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def folder(self):
        return ROOT / self.name

    @cached_property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text())

    @property
    def entry(self):
        return self.folder / self.facts["entry"]

    @property
    def scalars(self):
        return self.facts["scalars"]

    @property
    def options(self):
        """The reader options that a user would have to give, because the files lack them."""
        options = {}
        if "flat_params" in self.facts["layout"]:
            options["schema"] = self.facts["layout"]["flat_params"]
        elif "optim_index_to_name" in self.scalars:
            options["param_names"] = self.scalars["optim_index_to_name"]
        return options

    def expected(self, file="expected"):
        return load_file(self.folder / f"{file}.safetensors")

    def read(self):
        return ckptreg.read(self.entry, **self.options)

    def __str__(self):
        return self.name


def cases(*prefixes):
    names = sorted(path.name for path in ROOT.iterdir() if path.is_dir())
    return [Case(name) for name in names if name.startswith(prefixes or "")]
