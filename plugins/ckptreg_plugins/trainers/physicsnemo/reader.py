"""Reading one model of one epoch, with the training state beside it."""

from collections.abc import Mapping
from itertools import permutations

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Note, Tensor
from ckptreg_plugins.trainers.physicsnemo import files
from ckptreg_plugins.trainers.physicsnemo.files import NAME, Save

_MOST_MODELS = 4  # every order of the models is tried
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "device_buffer")


class PhysicsNemoReader(kit.Reader):
    """A .mdlus archive, or the folder of PhysicsNeMo's save_checkpoint."""

    name = NAME
    Options = kit.TrainerReadOptions

    def detect(self, location: Location) -> Match | None:
        if location.name.lower().endswith(files.SUFFIX) and location.is_file():
            return Match(Confidence.FORMAT, f"it is a {files.SUFFIX} file")
        saves = files.saves_in(location)
        if {save.is_state for save in saves} == {True, False}:
            return Match(Confidence.STEP_FOLDER, "it has numbered models and training states")
        if any(save.variant == "mdlus" for save in saves):
            return Match(Confidence.RUN_FOLDER, f"it has numbered {files.SUFFIX} files")
        return None

    def read(self, location: Location, options: kit.TrainerReadOptions) -> Checkpoint:
        if not location.is_dir():
            return _read_alone(location, options)
        saves = files.saves_in(location)
        epoch = _epoch(location, saves, options.step)
        now = {save: file for save, file in saves.items() if save.epoch == epoch}
        if ranks := [file.name for save, file in now.items() if save.rank]:
            raise kit.UnsupportedError(
                f"{location} has model-parallel ranks ({kit.some(ranks, 3)}), and no file says how "
                "they split the model. Give one model file to read that rank's part."
            )
        models = {save.stem: file for save, file in now.items() if not save.is_state}
        model = _model(location, saves, models, options.model, epoch)
        checkpoint = _read_model(models[model])
        if state := next((file for save, file in now.items() if save.is_state), None):
            checkpoint = _with_state(checkpoint, state, epoch, options)
            checkpoint = _with_names(checkpoint, model, models, options)
        message = f"Reading {model} at epoch {epoch}."
        if others := [file.name for file in saves.values() if file not in (state, models[model])]:
            message += f" These are other saves or models, and are not read: {kit.some(others)}."
        checkpoint = checkpoint.with_notes(Note("info", message))
        return kit.with_side_files(checkpoint, location, others)


def _epoch(folder: Location, saves: Mapping[Save, Location], asked: str | None) -> int:
    """The epoch that was asked for, or else the one that `load_checkpoint` takes."""
    epochs = sorted({save.epoch for save in saves})
    if not epochs:
        raise kit.NotFoundError(f"{folder} has no file named like Model.0.1{files.SUFFIX}.")
    if asked is None:
        return max((save.epoch for save in saves if save.is_state), default=epochs[-1])
    if asked not in map(str, epochs):
        raise kit.NotFoundError(f"{folder} has no epoch {asked!r}. It has: {kit.some(epochs, 20)}.")
    return int(asked)


def _model(
    folder: Location,
    saves: Mapping[Save, Location],
    models: Mapping[str, Location],
    asked: str | None,
    epoch: int,
) -> str:
    known = list(dict.fromkeys(save.stem for save in saves if not save.is_state))
    if asked is None and len(known) > 1:
        raise kit.OptionError(
            f"{folder} holds several models. Choose with -r model=, from: {kit.some(known, 20)}."
        )
    if asked is not None and asked not in known:
        raise kit.OptionError(f"{folder} has no model {asked!r}. It has: {kit.some(known, 20)}.")
    if (model := asked or next(iter(known), "MODEL")) not in models:
        raise kit.NotFoundError(
            f"Epoch {epoch} of {folder} is incomplete: it lacks {model}.0.{epoch}{files.SUFFIX}. "
            "-r step=N reads another epoch."
        )
    return model


def _read_alone(file: Location, options: kit.TrainerReadOptions) -> Checkpoint:
    notes = kit.unused_options(options, ["model", "step", "param_names"], f"{file} is one model")
    save = Save.of(file.name)
    if save and (state := file.parent / f"{files.STATE}.{save.rank}.{save.epoch}.pt").is_file():
        message = f"{state.name} has the training state. Give the folder to read that too."
        notes.append(Note("info", message, about="optimizer"))
    return _read_model(file).with_notes(*notes)


def _read_model(file: Location) -> Checkpoint:
    is_plain = file.name.endswith(".pt")
    checkpoint = _state_dict(file) if is_plain else kit.read_archive(file, _read_members)
    envelope = evolve(checkpoint.envelope, details={files.SOURCE: Save.of(file.name)})
    return evolve(checkpoint, envelope=evolve(envelope, model_path=None, key_order=()))


def _read_members(archive: Location) -> Checkpoint:
    return kit.with_side_files(_state_dict(archive / files.WEIGHTS), archive)


def _state_dict(file: Location) -> Checkpoint:
    return kit.read_as("fsdp-full", file, model_key="")


def _with_state(
    checkpoint: Checkpoint, file: Location, epoch: int, options: kit.TrainerReadOptions
) -> Checkpoint:
    with kit.parsing(file, "training state"):
        extra = dict(kit.load_torch_save(file.open()).items())
        saved = extra.pop(files.OPTIMIZER, None)
        optimizer = None if saved is None else kit.Optimizer.from_tree(saved)
    stated = extra.get(files.EPOCH)
    if options.check_steps and type(stated) is int and stated != epoch:
        raise kit.DamagedError(
            f"{file} comes from another epoch than its name says: it is at epoch {stated}. "
            "If the run is known to be so, -r check_steps=false reads it."
        )
    return evolve(checkpoint, optimizer=optimizer, extra=extra)


def _with_names(
    checkpoint: Checkpoint,
    own: str,
    models: Mapping[str, Location],
    options: kit.TrainerReadOptions,
) -> Checkpoint:
    if not (optimizer := checkpoint.optimizer):
        return checkpoint
    if optimizer.is_positional:
        read = {k: checkpoint if k == own else _read_model(file) for k, file in models.items()}
        parameters = {name: _parameters(each) for name, each in read.items()}
        orders = permutations(models) if len(models) <= _MOST_MODELS else ()
        return kit.name_shared_positions(
            checkpoint, own, parameters, orders, NAME, names=options.param_names
        )
    # A sharded job saves the optimizer of one model, by name.
    if checkpoint.model.keys() >= set(optimizer.keys):
        return kit.with_param_names(checkpoint, options.param_names)
    if len(models) == 1:
        raise kit.DamagedError(f"The optimizer comes from another run than {models[own]}.")
    message = f"The optimizer does not train {own}, and is not read."
    return evolve(checkpoint, optimizer=None).with_notes(Note("info", message))


def _parameters(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors that may be parameters. A state dict has them in the optimizer's order."""
    names = [name for name in checkpoint.model if name not in checkpoint.aliases]
    return {name: checkpoint.model[name] for name in names if not name.endswith(_BUFFERS)}
