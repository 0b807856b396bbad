"""Leaving out all that only training needs, so that the output can be handed to others."""

import re

from attrs import evolve

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.checkpoint.renaming import pruned
from ckptreg.checkpoint.unread import UnreadFiles, unread_files
from ckptreg.errors import every, some
from ckptreg.notes import Note

# Only the kinds of file that a model's users need stay, so a pickle goes whatever it is called.
_FOR_USERS = re.compile(
    r".*\.(json|model|txt|jinja|py|tiktoken|spm|vocab|codes|bpe|tokenizer|safetensors"
    r"|md|pdf|png|jpe?g|svg|gif)|(.*/)?(tokenizer\.model\.\w+|(licen[cs]e|notice|readme)[^/]*)",
    re.I | re.S,
)
_TRAINING = re.compile(
    r"(^|/)(trainer_|train(ing)?_|(all|eval|test|predict)_results|optim|scheduler|scaler|sampler"
    r"|rng_|random_state|zero_to_fp32|ds_config|deepspeed|fsdp_config|latest|(\w+_)?args\."
    r"|(runs|logs?|tensorboard|checkpoint-\d+|global_step\d+)/)",
    re.I,
)
# A part of the model, such as a dense layer of sentence-transformers, cannot be left out.
_PICKLED_PART = re.compile(r".+/pytorch_model\.bin")


def for_release() -> Transform:
    """Keep the weights, config, tokenizer and documents, and none of the trainer's state."""

    def transform(checkpoint: Checkpoint) -> Checkpoint:
        files = {name: file for name, file in checkpoint.side_files.items() if _stays(name)}
        lost = ["the optimizer state"] if checkpoint.optimizer else []
        states = checkpoint.extra, checkpoint.module_state, *checkpoint.rank_state[:1]
        if keys := [key for state in states for key in state]:
            lost.append(f"the extra state ({some(keys, 10)})")
        if names := [k for k in checkpoint.side_files if k not in files] + unread_files(checkpoint):
            lost.append(every(names))

        checkpoint = pruned(checkpoint, optimizer=None, extra={}, rank_state=(), module_state={})
        notes = [note for note in checkpoint.notes if not isinstance(note, UnreadFiles)]
        if lost:
            notes.append(Note("info", f"Left out of the release: {'; '.join(lost)}."))
        if pickles := list(filter(_PICKLED_PART.fullmatch, files)):
            message = f"The release keeps the pickles {some(pickles)}, as the model needs them."
            notes.append(Note("warning", message))
        envelope = evolve(checkpoint.envelope, module=None)
        return evolve(checkpoint, side_files=files, envelope=envelope, notes=notes)

    return transform


def _stays(name: str) -> bool:
    is_needed = _FOR_USERS.fullmatch(name) or _PICKLED_PART.fullmatch(name)
    return bool(is_needed) and not _TRAINING.search(name)
