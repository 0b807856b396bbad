"""Reading both formats."""

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Note, trees
from ckptreg_plugins.formats.per_rank import files, fsdp1, items, naming
from ckptreg_plugins.formats.per_rank.details import DETAILS_KEY, SourceDetails
from ckptreg_plugins.formats.per_rank.joining import TreeJoiner
from ckptreg_plugins.formats.per_rank.loading import load_ranks, odd_file_hint
from ckptreg_plugins.formats.per_rank.options import ReadOptions
from ckptreg_plugins.formats.per_rank.source_layout import SourceLayout


def read(location: Location, options: ReadOptions) -> Checkpoint:
    folder = location if location.is_dir() else location.parent
    item_files = [] if options.pattern else items.item_files(location)
    grids = item_files or files.checkpoint_files(location, options.pattern)
    parts, ranks = load_ranks(grids, options.shard_order, bool(item_files))
    if item_files:
        items.require_one_step(folder, ranks)
    try:
        joiner = TreeJoiner(str(folder), ranks, options)
        checkpoint = joiner.checkpoint()
    except kit.DamagedError as error:
        raise kit.DamagedError(f"{error}{odd_file_hint(grids, ranks)}") from error
    sliced = bool(joiner.slice_lengths)
    form = fsdp1.form_options(checkpoint, sliced, options.schema, options.param_names)
    is_flat = sliced or fsdp1.has_flat_parameters(checkpoint)
    names = None if joiner.stages else options.param_names  # each stage has taken its own
    checkpoint = fsdp1.with_flats_named(checkpoint, sliced, options.schema, names)

    tensors = list(trees.tensors(checkpoint.parts()))
    bases = ((path, t.base if isinstance(t, kit.Flat) else t) for path, t in tensors)
    sharded = {path: by_rank for path, t in bases if (by_rank := joiner.local_shards_of(t))}
    infos = joiner.infos
    group_size = infos[0].mesh.layout.world_size if infos else 1
    source = SourceLayout(sharded, len(ranks), group_size)
    # What a schema cut out of a flat parameter is a parameter, though it was not sharded itself.
    cut = {name for unit in (options.schema or {}).values() for name in [*unit.names, *unit.shared]}
    layout = source.layout(name for name in checkpoint.model if name not in cut)
    devices = sorted({info.device for info in infos} - {"cpu"}, key=lambda d: (len(d), d))
    root = source.root
    saved = SourceDetails(
        parts=tuple(parts),
        places=source.places(),
        devices=tuple(devices) or ("cpu",),
        unnamed_dims=len(root.sizes) if root and root.names is None else None,
        portable=any(info.portable for info in infos),
        slice_lengths=joiner.slice_lengths,
        renumbered=tuple(joiner.stages.renumbered) if joiner.stages else (),
        empty_groups=joiner.empty_groups,
    )
    notes = [] if is_flat else kit.unused_options(options, ["schema"], "nothing was saved flat")
    if sliced and not any(kit.Flat.find(t) for path, t in tensors if path[0] == "optim"):
        message = (
            "FSDP1's flat optimizer slices get their parameters' shapes. For rank files that "
            "Optimizer.load_state_dict takes under FSDP1, see -w use_orig_params."
        )
        notes.append(Note("info", message, about="optimizer"))
    if joiner.stages:
        layout, said = joiner.stages.placed(layout, checkpoint.envelope.model_names)
        notes += said
    checkpoint = evolve(checkpoint, layout=layout, roles=_roles(checkpoint, layout))
    checkpoint = checkpoint.with_notes(*notes)
    if parts[0].is_verl:
        checkpoint, saved = _with_verl_files(checkpoint, saved, folder)
    envelope = evolve(checkpoint.envelope, details={DETAILS_KEY: saved}, form_options=form)
    if item_files and (len(parts) == 1 or "train_state" in ranks[0]):
        envelope = evolve(envelope, model_path=())  # where torchtitan's DCP has the model's keys
    checkpoint = evolve(checkpoint, envelope=envelope)
    return kit.with_side_files(checkpoint, folder, [naming.VERL_CONFIG])


def _roles(checkpoint: Checkpoint, layout: kit.Layout) -> dict[str, kit.Role]:
    """FSDP cuts only parameters. A plain tensor gets no role: it may be one that FSDP ignores."""
    cut = {rule.match for rule in layout.rules if rule.placements.get("dp")}
    names = [name for name in checkpoint.model if name in cut and name not in checkpoint.aliases]
    return dict.fromkeys(names, kit.Role("trained"))


def _with_verl_files(
    checkpoint: Checkpoint, saved: SourceDetails, folder: Location
) -> tuple[Checkpoint, SourceDetails]:
    """Add the config and the tokenizer, which verl keeps in a subfolder."""
    checkpoint = kit.with_side_files(checkpoint, folder / naming.VERL_FOLDER)
    saved = evolve(saved, folder_files=frozenset(checkpoint.side_files))
    if (config := folder / naming.VERL_CONFIG).is_file():
        with kit.parsing(config, "FSDP config"):
            saved = evolve(saved, fsdp_version=config.read_json().get("FSDP_version"))
    return checkpoint, saved
