"""Reading SentencePiece's `tokenizer.model`, which Meta's Llama 2 and Mistral come with."""

from importlib import import_module

from gguf import Keys, TokenType

from ckptreg import toolkit as kit
from ckptreg_plugins.formats.gguf.vocabulary import Vocabulary, cannot_state


def load_vocabulary(name: str, file: kit.Source) -> Vocabulary:
    with kit.needs_extra(name, "gguf"):
        from google.protobuf.message import DecodeError

        # Its classes are made as it is imported, so a type checker cannot see them.
        schema = import_module("sentencepiece.sentencepiece_model_pb2")

    model = schema.ModelProto()
    try:
        model.ParseFromString(file.read())
    except DecodeError:
        model.Clear()
    if not model.pieces:
        raise kit.UnsupportedError(
            f"{file.name} is no SentencePiece model. Llama 3's is not, either. "
            "Give -w assets=DIR, a folder with the model's tokenizer.json."
        )
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    unsupported = {
        "a model other than BPE": trainer.model_type != trainer.BPE,
        "no byte_fallback": not trainer.byte_fallback,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalizer {normalizer.name}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "no escape_whitespaces": not normalizer.escape_whitespaces,
    }
    if found := [what for what, is_so in unsupported.items() if is_so]:
        raise cannot_state(name, ", ".join(found))
    pieces = dict(enumerate(model.pieces))
    ids = {"bos": trainer.bos_id, "eos": trainer.eos_id, "unk": trainer.unk_id}
    return Vocabulary(
        name,
        tokens={number: piece.piece for number, piece in pieces.items()},
        # GGUF took its numbers for the types from SentencePiece.
        types={n: TokenType(p.type) for n, p in pieces.items() if p.type != TokenType.NORMAL},
        values={
            Keys.Tokenizer.MODEL: "llama",
            Keys.Tokenizer.ADD_PREFIX: normalizer.add_dummy_prefix,
        },
        scores={number: piece.score for number, piece in pieces.items()},
        ids={kind: number for kind, number in ids.items() if number >= 0},
    )
