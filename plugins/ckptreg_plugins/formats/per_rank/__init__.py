"""`dtensor` and `sharded-tensor`: one torch.save file a rank, as torch 2.1 and later write them.

{model,optim,extra_state}_world_size_N_rank_R.pt, fsdp_config.json, huggingface/     verl
pytorch_model_fsdp_rankR.bin, optimizer_0_rankR.bin                                  accelerate
{model,optimizer,train_state,...}_R.pt, metadata.pkl                                 torchtitan
any other names that differ in one number

The two formats differ only in the class that holds a rank's part of a tensor.

Every command imports this module, so it imports the reading and writing code only on use.
"""

from typing import ClassVar

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Confidence, Location, Match, Plan, Target
from ckptreg_plugins.formats.per_rank import files, items
from ckptreg_plugins.formats.per_rank.options import (
    DTensorOptions,
    ReadOptions,
    ShardedTensorOptions,
)

_GRIDS_PROBED = 16


class _Reader(kit.Reader):
    Options = ReadOptions
    sharded_tensors: ClassVar[bool]

    def detect(self, location: Location) -> Match | None:
        grids = files.candidates(location)
        chosen = [each for each in grids if files.is_chosen(each, location)]
        verl = next(filter(files.is_verl, chosen), None)
        # Any of its files stands for the checkpoint, even one with nothing sharded in it.
        if chosen and not location.is_dir():
            chosen += files.saved_together(chosen[0], grids)
        for each in sorted(chosen, key=lambda each: "model" not in each.prefix)[:_GRIDS_PROBED]:
            if kind := files.sharded_class(each):
                ours = (kind == b"ShardedTensor") == self.sharded_tensors
                return Match(Confidence.FORMAT, f"{each} hold {kind.decode()}s") if ours else None
        if verl and not self.sharded_tensors:
            return Match(Confidence.FORMAT, f"{verl} are verl's names")
        is_items = chosen and items.has_items(chosen[0].folder)
        if is_items and not self.sharded_tensors and location.is_dir():
            return Match(Confidence.FORMAT, f"it has torch_checkpointing's {items.METADATA}")
        return None

    def read(self, location: Location, options: ReadOptions) -> Checkpoint:
        from ckptreg_plugins.formats.per_rank import reader

        with kit.parsing(location, "as one run's files"):
            return reader.read(location, options)


class DTensorReader(_Reader):
    """One torch.save file of DTensors for each rank."""

    name = "dtensor"
    sharded_tensors = False


class ShardedTensorReader(_Reader):
    """One torch.save file of ShardedTensors for each rank."""

    name = "sharded-tensor"
    sharded_tensors = True


class _Writer(kit.Writer):
    abilities = kit.Abilities(
        optimizer=True, extra=True, rank_state=True, ties=True, axes=None, adam="torch"
    )

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        from ckptreg_plugins.formats.per_rank import writer

        return writer.fit(checkpoint, target)


class DTensorWriter(_Writer):
    name = "dtensor"
    Options = DTensorOptions

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        from ckptreg_plugins.formats.per_rank import dtensor_writer

        return dtensor_writer.plan(checkpoint, target)


class ShardedTensorWriter(_Writer):
    name = "sharded-tensor"
    Options = ShardedTensorOptions
    abilities = evolve(_Writer.abilities, flat=True)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        from ckptreg_plugins.formats.per_rank import sharded_tensor_writer

        return sharded_tensor_writer.plan(checkpoint, target)


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [DTensorReader(), ShardedTensorReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [DTensorWriter(), ShardedTensorWriter()]
