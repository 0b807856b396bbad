"""`megatron`: what Megatron-LM and Megatron-Core save.

latest_checkpointed_iteration.txt          a number, or `release`
ITER/metadata.json, .metadata, *.distcp    torch_dist: DCP, with the layers stacked
ITER/common.pt                             args and param groups; from 0.19 an entry of the DCP
ITER/.metadata, *.distcp alone             fsdp_dtensor: DCP, under the modules' names
ITER/mp_rank_TT[_PPP][_EEE]/*.pt           legacy: a folder a model-parallel rank; read only

Every command imports this module, so it imports the reading and writing code only on use.
"""

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Plan, Target
from ckptreg_plugins.trainers.megatron import folder
from ckptreg_plugins.trainers.megatron.options import (
    FSDP,
    NAME,
    SCHEDULER,
    ReadOptions,
    WriteOptions,
)


class MegatronReader(kit.Reader):
    """A Megatron-Core torch_dist or fsdp_dtensor checkpoint, or legacy mp_rank folders."""

    name = NAME
    Options = ReadOptions

    def detect(self, location: Location) -> Match | None:
        root = folder.enclosing(location)
        if backend := folder.backend(root):
            return Match(Confidence.DIALECT, f"it is an iteration in Megatron's {backend} format")
        # Megatron-DeepSpeed keeps this tracker too, beside DeepSpeed's own.
        if (root / folder.TRACKER).is_file():
            return Match(Confidence.FORMAT, f"it has {folder.TRACKER}")
        if found := folder.iterations(root):
            return Match(Confidence.FORMAT, f"it has Megatron's {found[0].name}")
        return None

    def read(self, location: Location, options: ReadOptions) -> Checkpoint:
        from ckptreg_plugins.trainers.megatron import fsdp_reader, legacy, torch_dist

        if options.dist_ckpt:
            with kit.parsing(location, "Megatron data"):
                return torch_dist.read(location, options)
        readers = {"torch_dist": torch_dist.read, "legacy": legacy.read, FSDP: fsdp_reader.read}
        save = folder.find(location, options.iteration)
        if (backend := folder.backend(save)) not in readers:
            raise kit.UnsupportedError(
                f"{save} is in Megatron's {backend} format, which is not supported. "
                "Save it with --ckpt-format torch_dist."
            )
        with kit.parsing(save, "Megatron data"):
            checkpoint = readers[backend](save, options)
        return folder.with_side_files(checkpoint, save)


class MegatronWriter(kit.Writer):
    name = NAME
    Options = WriteOptions
    abilities = kit.Abilities(
        optimizer=True,
        extra=True,
        ties=True,
        axes=frozenset({"dp", "tp", "pp", "ep", "cp"}),
        conventions=("megatron", "megatron-interleaved"),
        fixed_names=True,
        adam="fused",
        slots="masters",
        adds=("extra/iteration", f"extra/{SCHEDULER}"),
    )

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        from ckptreg_plugins.trainers.megatron import fsdp_writer, job, remainders, writer

        checkpoint = writer.fit(checkpoint, target)
        if job.Job(checkpoint, target).is_fsdp:
            return fsdp_writer.fit(checkpoint, target)
        return remainders.fit(checkpoint, target.options)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        from ckptreg_plugins.trainers.megatron import fsdp_writer, job, remainders, writer

        if job.Job(checkpoint, target).is_fsdp:
            return fsdp_writer.plan(checkpoint, target)
        return writer.plan(remainders.as_saved(checkpoint), target)


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [MegatronReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [MegatronWriter()]
