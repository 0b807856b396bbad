"""`deepspeed` and `deepspeed-universal`: what DeepSpeed's engine saves and loads.

latest                                                     the tag of the newest save
TAG/mp_rank_M_model_states.pt                              ZeRO 0 to 2: the weights
TAG/zero_pp_rank_R_mp_rank_M_model_states.pt               ZeRO 3: buffers and frozen slices
TAG/[bf16_]zero_pp_rank_R_mp_rank_M_optim_states.pt        data rank R's masters and moments
TAG/layer_N[-model_T]-model_states.pt                      a pipeline's layer, on tensor rank T
TAG/layer_L_expert_E_mp_rank_M_model_states.pt             an expert of the MoE layer L
TAG/expp_rank_P_mp_rank_M_optim_states.pt                  ZeRO 0: expert rank P's optimizer
latest_universal, TAG/zero/NAME/SLOT.pt                    a universal checkpoint

M counts the pipeline stages, and within each its tensor-parallel ranks.
Every command imports this module, so it imports the reading and writing code only on use.
"""

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Location, Match, Plan, Target
from ckptreg_plugins.trainers.deepspeed import folder
from ckptreg_plugins.trainers.deepspeed.neox import NeoxNames
from ckptreg_plugins.trainers.deepspeed.options import (
    ReadOptions,
    UniversalReadOptions,
    UniversalWriteOptions,
    WriteOptions,
)

CKPTREG_API = 2

_ABILITIES = kit.Abilities(
    optimizer=True,
    extra=True,
    ties=True,
    adam="fused",
    slots="masters",
    empty_groups=False,
    adds=("extra/global_steps", "extra/skipped_steps"),
)


class ZeroReader(kit.Reader):
    """A DeepSpeed save of any ZeRO stage, with its pipeline, tensor and expert ranks."""

    name = folder.ZERO.name
    Options = ReadOptions

    def detect(self, location: Location) -> Match | None:
        return folder.ZERO.detect(location)

    def read(self, location: Location, options: ReadOptions) -> Checkpoint:
        from ckptreg_plugins.trainers.deepspeed import reader

        return reader.read(location, options)


class ZeroWriter(kit.Writer):
    name = folder.ZERO.name
    Options = WriteOptions
    abilities = evolve(
        _ABILITIES,
        rank_state=True,
        axes=frozenset({"dp", "pp", "ep"}),
        adds=(*_ABILITIES.adds, "optim_extra/*loss_scale*", "optim_extra/overflow"),
        options={"stage": 3},
    )

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        from ckptreg_plugins.trainers.deepspeed import job

        return job.fit(checkpoint, target)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        from ckptreg_plugins.trainers.deepspeed import writer

        return writer.plan(checkpoint, target)


class UniversalReader(kit.Reader):
    """DeepSpeed's universal checkpoint."""

    name = folder.UNIVERSAL.name
    Options = UniversalReadOptions

    def detect(self, location: Location) -> Match | None:
        return folder.UNIVERSAL.detect(location)

    def read(self, location: Location, options: UniversalReadOptions) -> Checkpoint:
        from ckptreg_plugins.trainers.deepspeed import universal_reader

        return universal_reader.read(location, options)


class UniversalWriter(kit.Writer):
    name = folder.UNIVERSAL.name
    Options = UniversalWriteOptions
    abilities = evolve(_ABILITIES, names=folder.ENTRY_NAME, axes=frozenset({"ep"}))

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        from ckptreg_plugins.trainers.deepspeed import universal_writer

        return universal_writer.fit(checkpoint, target)

    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        from ckptreg_plugins.trainers.deepspeed import universal_writer

        return universal_writer.plan(checkpoint, target)


@kit.hookimpl
def ckptreg_readers() -> list[kit.Reader]:
    return [ZeroReader(), UniversalReader()]


@kit.hookimpl
def ckptreg_writers() -> list[kit.Writer]:
    return [ZeroWriter(), UniversalWriter()]


@kit.hookimpl
def ckptreg_conventions() -> list[kit.Convention]:
    return [NeoxNames()]
