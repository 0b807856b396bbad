"""What all changes of a model share: how they are called, and how the model's settings follow."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve, frozen

from ckptreg.checkpoint import Checkpoint, Flat, Optimizer, trees
from ckptreg.checkpoint.key_order import order_is_evidence
from ckptreg.errors import OptionError, some
from ckptreg.models.config import hf_config
from ckptreg.models.model import Model
from ckptreg.models.settings import with_settings
from ckptreg.notes import Note
from ckptreg.recognition import model_of
from ckptreg.registry import registry, unshadowed

LAYERS = "num_hidden_layers"
OTHER_PARTS = re.compile(r"vision|visual|audio|image|projector|mtp")
"""Found in the names of the parts that have layers of their own."""
TO_PLAIN = "With --dtype bf16 or --quantize, the model is dequantized before the change."
_TEXT = "text_config"
_OTHER_NAMES = {LAYERS: ("n_layer", "n_layers", "num_layers")}
_JOB_CONFIG = re.compile(r".*(config|hparams).*\.(ya?ml|toml)", re.I)


@frozen(kw_only=True)
class NextJob:
    """What a conversion knows of the job that will load its output."""

    template: Model | None = None
    tp: int | None = None
    holds_optimizer: bool = True
    shares_step: bool = False
    """Whether its optimizer counts the steps of many parameters as one."""
    keeps_names: bool = True
    """Whether the output gets the names that the change leaves."""


@frozen
class ModelChange:
    """A transform that needs the identified model. `convert` gives it the user's settings too."""

    flag: str
    change: Callable[[Model, NextJob], Checkpoint]

    def apply(self, model: Model, job: NextJob) -> Checkpoint:
        checkpoint = model.checkpoint
        _refuse_flat(checkpoint, self.flag)
        if (optimizer := checkpoint.optimizer) and optimizer.is_positional:
            if not job.holds_optimizer:  # a later stage reports that it is dropped
                bare = model.with_checkpoint(evolve(checkpoint, optimizer=None))
                return evolve(self.change(bare, job), optimizer=optimizer)
            model = model.with_checkpoint(_named_by_order(checkpoint, optimizer, self.flag))
        return self.change(model, job)

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        return self.apply(model_of(checkpoint), NextJob())


def require_count(flag: str, count: object, least: int, most: int) -> None:
    if type(count) is not int or not least <= count <= most:
        raise OptionError(f"{flag} takes a number from {least} to {most}, not {count!r}.")


def _refuse_flat(checkpoint: Checkpoint, flag: str) -> None:
    state = checkpoint.optimizer.state if checkpoint.optimizer else {}
    for path, tensor in trees.tensors([dict(checkpoint.model), dict(state)]):
        if flat := Flat.find(tensor):
            raise OptionError(
                f"{flag} needs named parameters, and {path[1]} is flat. {flat.remedy}"
            )


def _named_by_order(checkpoint: Checkpoint, optimizer: Optimizer, flag: str) -> Checkpoint:
    """Name an optimizer that was made from `model.parameters()`. Any other needs `param_names`."""
    untied = (name for name in checkpoint.model if name not in checkpoint.aliases)
    names = [name for name in untied if checkpoint.model[name].dtype.kind == "float"]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes == [len(names)] and order_is_evidence(checkpoint):
        with suppress(OptionError):  # the shapes show another order
            optimizer = optimizer.named(names, checkpoint.model)
    optimizer.require_names(flag)
    note = Note("info", "The optimizer is taken to be in its model's order.", about="optimizer")
    envelope = evolve(checkpoint.envelope, integer_keys=True)
    return evolve(checkpoint, optimizer=optimizer, envelope=envelope).with_notes(note)


def stated_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings of `config.json` and of the user. A text model's outrank its container's."""
    stated = trees.merged(hf_config(checkpoint), checkpoint.config)
    text = stated.get(_TEXT)
    return {**stated, **text} if isinstance(text, dict) else stated


def spellings(model: Model, key: str) -> list[str]:
    """The names under which the model's config has a setting, or else the one that it would use."""
    from ckptreg.models.family import Family  # slow to import

    family, stated = model.family, stated_settings(model.checkpoint)
    own = family.synonyms.get(key, key) if isinstance(family, Family) else key
    known = dict.fromkeys([key, own, *_OTHER_NAMES.get(key, ())])
    return [name for name in known if name in stated] or [own]


def restated(model: Model, settings: Mapping[str, Any], layers: Sequence[int] = ()) -> Checkpoint:
    """Put new settings into the config, and into the records that trainers keep of the model."""
    checkpoint = model.checkpoint
    own = {name: value for key, value in settings.items() for name in spellings(model, key)}
    saved = trees.merged(hf_config(checkpoint), checkpoint.config)
    if isinstance(saved.get(_TEXT), dict):
        own = {key: own[key] for key in own if key in saved} | {_TEXT: own}
    checkpoint = with_settings(checkpoint, own)
    for keeper in (*(offer.item for offer in unshadowed(registry().conventions)), model.family):
        checkpoint = keeper.restate(checkpoint, settings, layers) if keeper else checkpoint
    return checkpoint


def stale_notes(source: Checkpoint) -> Iterator[Note]:
    """Warn of what describes the old model and does not follow a change."""
    names, copies = source.model.keys(), dict[object, None]()
    for path, _ in trees.tensors(dict(source.extra)):
        parts = trees.dotted(path).split(".")
        if any(".".join(parts[at:]) in names for at in range(1, len(parts))):
            copies[path[0]] = None
    if copies:
        message = (
            f"The extra state {some(copies)} has weights of the old model, such as an EMA, "
            "and they are not changed."
        )
        yield Note("warning", message, about="extra")
    if files := list(filter(_JOB_CONFIG.fullmatch, source.side_files)):
        yield Note("warning", f"Not changed, and perhaps about the old model: {some(files)}.")
