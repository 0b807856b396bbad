"""The writer, which needs the extra only once it is used."""

from attrs import evolve, frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Plan, Target
from ckptreg_plugins.formats.gguf.architectures import NAME, QWEN2_ORDER
from ckptreg_plugins.formats.gguf.file_facts import DTYPES, SUFFIX


@frozen(kw_only=True)
class WriteOptions:
    tensors_only: bool = kit.option(
        False, "Write any tensors, with no settings or tokenizer. llama.cpp cannot run the file."
    )


class GgufWriter(kit.Writer):
    name = NAME
    Options = WriteOptions
    abilities = kit.Abilities(
        dtypes=frozenset(DTYPES.values()),
        conventions=(NAME, QWEN2_ORDER),
        names=r"[ -~]{1,63}",
        options={"tensors_only": True},
    )
    suffixes = (SUFFIX,)

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        if target.is_folder:
            raise kit.OptionError(f"{target.name} is a folder. Name a file, such as model{SUFFIX}.")
        with kit.needs_extra("Writing GGUF", "gguf"):
            from ckptreg_plugins.formats.gguf.runnable import runnable

        if not target.options.tensors_only:
            return runnable(checkpoint, target)
        if checkpoint.envelope.details.get(NAME):
            checkpoint = checkpoint.with_notes(
                kit.Note("dropped", "tensors_only leaves out the source's GGUF metadata.")
            )
        return evolve(checkpoint, envelope=evolve(checkpoint.envelope, details={NAME: {}}))

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        from ckptreg_plugins.formats.gguf.container import plan_file

        segments = plan_file(checkpoint.envelope.details[NAME], checkpoint.model)
        return Plan([kit.PlannedFile(target.name, segments)], single_file=True)
