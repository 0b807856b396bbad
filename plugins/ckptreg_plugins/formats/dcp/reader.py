"""Reading every kind of DCP folder."""

import re
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, DcpContents, Location, Match
from ckptreg_plugins.formats.dcp import conventions as names, stage_groups, stages
from ckptreg_plugins.formats.dcp.nesting import nested
from ckptreg_plugins.formats.dcp.rank_safetensors import load_rank_safetensors

_FALLBACK = r"checkpoint(_full)?\.pt"  # what some trainers leave when they cannot use DCP


class DcpReader(kit.Reader):
    """A torch.distributed.checkpoint folder."""

    name = names.NAME
    Options = kit.TreeReadOptions

    def detect(self, location: Location) -> Match | None:
        folder = _folder(location)
        if files := folder.children(kit.DCP_FILES):
            # With no .metadata it is still ours, to be refused as unfinished.
            return Match(Confidence.FORMAT, f"it has {files[0].name}")
        if folder.children(names.RANK_SAFETENSORS):
            return Match(Confidence.DIALECT, "it has safetensors files for each rank")
        if parts := _accelerate_folders(folder):
            return Match(Confidence.FORMAT, f"it has accelerate's {parts[0].name}")
        return None

    def read(self, location: Location, options: kit.TreeReadOptions) -> Checkpoint:
        folder = _folder(location)
        if not folder.is_dir():
            raise kit.NotFoundError(f"There is no DCP folder at {folder}.")
        parts = [] if folder.children(kit.DCP_FILES) else _accelerate_folders(folder)
        tree: dict[Any, Any] = {}
        world_size, notes = 1, list[kit.Note]()
        for part in parts or [folder]:
            contents = _load(part)
            world_size, notes = max(world_size, contents.world_size), [*notes, *contents.notes]
            saved = nested(contents, str(part))
            if parts and part.name not in (names.ACCELERATE_MODEL, names.ACCELERATE_OPTIMIZER):
                saved = {part.name: saved}
            if repeated := tree.keys() & saved.keys():
                raise kit.DamagedError(f"Two folders in {folder} both hold {kit.some(repeated)}.")
            tree = tree | saved if tree else saved

        meta, side_files = _meta(folder, tree)
        tree, saved_stages, joins = stages.joined(tree, options)
        checkpoint = kit.checkpoint_from_tree(kit.trees.merged(tree, meta or {}), options)
        checkpoint = stage_groups.mended(checkpoint).with_notes(*joins)
        markers = [file.open() for file in folder.children(names.SUCCESS) if file.is_file()]
        conventions = names.Conventions(
            meta_keys=None if meta is None else tuple(meta),
            success=bool(markers),
            accelerate=bool(parts),
        )
        checkpoint = evolve(
            checkpoint,
            layout=kit.Layout({"dp": world_size}),
            side_files=side_files,
            envelope=evolve(
                checkpoint.envelope, details={names.NAME: conventions, names.STAGES: saved_stages}
            ),
            notes=(*notes, *checkpoint.notes),
        )
        return kit.with_side_files(checkpoint, folder)


def _folder(location: Location) -> Location:
    """Return the checkpoint's folder, given that folder or one of its files."""
    own = re.fullmatch(f"{kit.DCP_FILES}|{names.RANK_SAFETENSORS}", location.name, re.I)
    return location.parent if own and location.is_file() else location


def _accelerate_folders(folder: Location) -> list[Location]:
    named = folder.children(names.ACCELERATE_FOLDERS)
    parts = (part for part in named if part.children(kit.DCP_FILES))
    return sorted(parts, key=lambda part: part.name.startswith("optimizer"))


def _load(folder: Location) -> DcpContents:
    if not folder.children(kit.DCP_FILES):
        if folder.children(names.RANK_SAFETENSORS):
            return load_rank_safetensors(folder)
        if len(files := folder.children(_FALLBACK)) == 1:
            with kit.parsing(files[0], "saved state"):
                return DcpContents(dict(kit.load_torch_save(files[0].open()).items()))
    return kit.load_dcp(folder)


def _meta(
    folder: Location, tree: dict[Any, Any]
) -> tuple[dict[Any, Any] | None, dict[str, kit.Source]]:
    """Return meta.pt's entries for the tree. If they cannot join it, return it as a side file."""
    if not (folder / names.META).exists():
        return None, {}
    source = (folder / names.META).open()
    meta = kit.load_torch_save(source)
    if isinstance(meta, dict) and tree.keys().isdisjoint(meta):
        return meta, {}
    return None, {names.META: source}
