"""`ckptreg.json` keeps the ties, split rules and convention that a format has no place for."""

import json
from collections.abc import Mapping
from glob import escape
from typing import Any

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.containers.faults import parsing
from ckptreg.errors import UnsupportedError
from ckptreg.layout import Rule
from ckptreg.layout.rules import layer_lists
from ckptreg.plan import PlannedFile
from ckptreg.reading.rules_file import load_rules, rule_table
from ckptreg.storage.location import Location

NAME = "ckptreg.json"
_VERSION = 2  # adds `only_on` to the rules. A file without it stays at 1, which any release reads


@frozen
class Sidecar:
    format: str
    aliases: Mapping[str, str]
    rules: tuple[Rule, ...]
    convention: str | None = None

    @staticmethod
    def load(folder: Location, format: str) -> "Sidecar":
        """Read the folder's sidecar. It is empty if absent, or if it describes another format."""
        file = folder / NAME
        if not file.is_file():
            return Sidecar(format, {}, ())
        with parsing(file, "ckptreg.json"):
            saved = file.read_json()
            if saved["version"] > _VERSION:
                raise UnsupportedError(f"{file} is from a newer ckptreg. Upgrade to read it.")
            if saved["format"] != format:
                return Sidecar(format, {}, ())
            aliases = {alias: str(name) for alias, name in saved.get("aliases", {}).items()}
            rules = [load_rules({glob: table})[0] for glob, table in saved.get("rules", [])]
            convention = str(saved["convention"]) if "convention" in saved else None
        return Sidecar(format, aliases, tuple(rules), convention)

    def applied_to(self, checkpoint: Checkpoint) -> Checkpoint:
        model = checkpoint.model
        aliases = {a: name for a, name in self.aliases.items() if a in model and name in model}
        convention = self.convention or checkpoint.convention
        return evolve(checkpoint, aliases={**aliases, **checkpoint.aliases}, convention=convention)

    def files(self) -> list[PlannedFile]:
        """The file to write, unless there is nothing to say."""
        if not (self.aliases or self.rules or self.convention):
            return []
        version = _VERSION if any(rule.only_on or layer_lists(rule) for rule in self.rules) else 1
        saved: dict[str, Any] = {"version": version, "format": self.format}
        saved["aliases"] = dict(self.aliases)
        saved["rules"] = [
            [escape(rule.match) if rule.exact else rule.match, rule_table(rule)]
            for rule in self.rules
        ]
        if self.convention:
            saved["convention"] = self.convention
        return [PlannedFile(NAME, [json.dumps(saved, indent=1).encode() + b"\n"])]
