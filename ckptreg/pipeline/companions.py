"""The files that go into the output beside the writer's own: side files and `ckptreg.json`."""

import re
from collections import Counter
from pathlib import Path

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.contract import Writer
from ckptreg.errors import every, some
from ckptreg.layout import Layout
from ckptreg.models.model import Model
from ckptreg.notes import Note
from ckptreg.plan import Plan, PlannedFile
from ckptreg.reading import sidecar
from ckptreg.sizes import format_size
from ckptreg.storage.local import entry_path
from ckptreg.storage.location import Location, stays_inside
from ckptreg.tensor import Tensor


def without_earlier_output(checkpoint: Checkpoint, dst: Location) -> Checkpoint:
    """Drop the side files that lie in the destination, where that is a subfolder of the source."""
    nested = {name: file.name for name, file in checkpoint.side_files.items() if "/" in name}

    def is_in_output(path: str) -> bool:
        return Path(entry_path(path)).is_relative_to(entry_path(dst.path))

    if not (nested and checkpoint.origin) or is_in_output(checkpoint.origin.path):
        return checkpoint
    gone = {name for name, path in nested.items() if is_in_output(path)}
    paths = {nested[name] for name in gone}
    files = {path: file for path, file in checkpoint.origin.files.items() if file.name not in paths}
    side_files = {name: file for name, file in checkpoint.side_files.items() if name not in gone}
    return evolve(checkpoint, side_files=side_files, origin=evolve(checkpoint.origin, files=files))


def with_companions(plan: Plan, model: Model, writer: Writer, layout: Layout) -> Plan:
    """Add the files that travel with a checkpoint, but none that the writer makes anew."""
    checkpoint, convention = model.checkpoint, model.hidden_convention
    made = {*plan.placed, *(file.name for file in plan.files)}
    side_files = {name: file for name, file in checkpoint.side_files.items() if name not in made}
    aliases = {} if writer.abilities.ties else checkpoint.aliases
    notes = []
    if plan.single_file or plan.shares_folder:
        files = []
        if aliases:
            notes.append(
                Note("info", f"{writer.name} does not record the ties of {some(aliases)}.")
            )
        if convention:
            message = (
                f"The names do not show the row order. Later, give -w source_names={convention}."
            )
            notes.append(Note("warning", message))
    else:
        rules = tuple(dict.fromkeys(layout.rules)) if layout.model_axes else ()
        files = sidecar.Sidecar(writer.name, aliases, rules, convention).files()
        own = re.escape(sidecar.NAME)
        plan = evolve(plan, replaces=f"{own}|{plan.replaces}" if plan.replaces else own)

    def fits(name: str) -> bool:
        taken = plan.replaces and re.fullmatch(plan.replaces, name, re.I)
        return stays_inside(name) and not plan.single_file and not taken

    subfolders: Counter[str] = Counter()
    for name in filter(fits, side_files):
        data = Tensor.from_source(side_files[name], "uint8", (side_files[name].size,))
        files.append(PlannedFile(name, [data]))
        if "/" in name:
            subfolders[name.partition("/")[0]] += side_files[name].size
    if subfolders:
        listed = some((f"{name}/ ({format_size(n)})" for name, n in subfolders.most_common()), 10)
        notes.append(Note("info", f"These subfolders are copied as they are: {listed}."))
    if left := [name for name in side_files if not fits(name)]:
        notes.append(Note("dropped", f"The output has no place for the files {every(left)}."))
    return evolve(plan, files=(*files, *plan.files), notes=(*plan.notes, *notes))
