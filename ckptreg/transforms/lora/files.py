"""Opening an adapter, and choosing which of its files go with the model."""

import re

from attrs import evolve

from ckptreg.checkpoint import Checkpoint
from ckptreg.checkpoint.unread import UnreadFiles, unread_files
from ckptreg.errors import every, some
from ckptreg.notes import Note
from ckptreg.reading.detection import for_weights
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.storage.inventory import holds_tensors
from ckptreg.storage.location import Location
from ckptreg.transforms.joining import with_inputs_of
from ckptreg.transforms.lora.keys import ADAPTER_FILE
from ckptreg.transforms.lora.settings import ADAPTER_CONFIG

_VOCABULARY = r"(tokenizer|vocab|spiece|sentencepiece\.bpe)\.(json|model|txt)"
_TOKENIZER = re.compile(
    rf"{_VOCABULARY}|(tokenizer_config|added_tokens|special_tokens_map)\.json|merges\.txt"
    r"|chat_template\.\w+|additional_chat_templates/.*"
)


def open_adapter(path: Readable, base: Checkpoint) -> Checkpoint:
    """Open an adapter's folder, a run, or a folder that has only an adapter's config."""
    if not isinstance(path, Checkpoint):
        folder = Location.of(path)
        configs, weights = folder.children(re.escape(ADAPTER_CONFIG)), folder.children(ADAPTER_FILE)
        if configs and not any(holds_tensors(f.name) or f.is_dir() for f in folder.children()):
            return Checkpoint(side_files={ADAPTER_CONFIG: configs[0].open()})
        # A trainer's folder has other state too, which another format would claim.
        path = open_checkpoint(weights[-1] if configs and weights else path, suffices=for_weights)
    given = {name: file for name, file in base.side_files.items() if name == ADAPTER_CONFIG}
    return evolve(path, side_files=given | dict(path.side_files))


def has_unread_adapter(checkpoint: Checkpoint) -> bool:
    """Whether an adapter's file lies beside the weights that were read."""
    return any(re.fullmatch(ADAPTER_FILE, name) for name in unread_files(checkpoint))


def with_files_of(base: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """Take the adapter's config, and its tokenizer, which may have more tokens than the base's."""
    files, notes = dict(base.side_files), []
    taken = {ADAPTER_CONFIG: adapter.side_files[ADAPTER_CONFIG]}
    if any(re.fullmatch(_VOCABULARY, k) for k in adapter.side_files) and not _has_given_tokenizer(
        base
    ):
        # Files of two tokenizers must not mix, because each overrides parts of the others.
        files = {name: file for name, file in files.items() if not _TOKENIZER.fullmatch(name)}
        tokenizer = {k: file for k, file in adapter.side_files.items() if _TOKENIZER.fullmatch(k)}
        taken |= tokenizer
        notes.append(Note("info", f"The tokenizer is the adapter's: {some(tokenizer, 10)}."))
    if left := [name for name in adapter.side_files if name not in taken] + unread_files(adapter):
        notes.append(Note("info", f"The adapter's other files are not taken: {every(left)}."))
    if adapter.extra or adapter.rank_state:
        notes.append(Note("info", "The extra state of the adapter's run is not taken."))
    adapter = evolve(adapter, notes=[n for n in adapter.notes if not isinstance(n, UnreadFiles)])
    if base.origin and adapter.origin and _folder(adapter.origin.path) == _folder(base.origin.path):
        base = evolve(base, notes=[note for note in base.notes if not _is_about_adapter(note)])
    return evolve(with_inputs_of(base, adapter), side_files=files | taken).with_notes(*notes)


def _has_given_tokenizer(base: Checkpoint) -> bool:
    """Whether the tokenizer is that of `-w assets`, and not one from the base's own folder."""
    own = list(base.origin.files.values()) if base.origin else []
    return any(re.fullmatch(_VOCABULARY, k) and f not in own for k, f in base.side_files.items())


def _folder(path: str) -> str:
    location = Location.of(path)
    return (location if location.is_dir() else location.parent).path


def _is_about_adapter(note: Note) -> bool:
    """Whether a note says that the adapter in the base's folder is not read."""
    if isinstance(note, UnreadFiles):
        return all(re.fullmatch(ADAPTER_FILE, name) for name in note.files)
    return "also holds a LoRA adapter" in note.message
