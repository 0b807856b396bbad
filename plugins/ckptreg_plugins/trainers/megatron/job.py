"""The job that will load the output: its layout in Megatron's terms, checked against the model.

Here the axes multiply. Megatron's world is only tp x pp x cp x its data-parallel size, and expert
parallelism divides the last two up again.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Checkpoint, Layout, Note, Target
from ckptreg_plugins.trainers.megatron import names, remainders, stages
from ckptreg_plugins.trainers.megatron.options import (
    BUCKET_FORMS,
    DP_RESHARDABLE,
    FSDP,
    FSDP_DETAIL,
    RESHARDABLE,
    WriteOptions,
)
from ckptreg_plugins.trainers.megatron.rank_parameters import expert_counts

_FLAGS = {
    "tp": "--tensor-model-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "ep": "--expert-model-parallel-size",
    "cp": "--context-parallel-size",
}
# The counts that tensor parallelism must divide: their names, args, and keys in a config.
_HEADS = {
    "attention heads": ("num_attention_heads", "num_attention_heads"),
    "query groups": ("num_query_groups", "num_key_value_heads"),
    "linear attention key heads": ("linear_num_key_heads", "linear_num_key_heads"),
    "linear attention value heads": ("linear_num_value_heads", "linear_num_value_heads"),
}


@frozen(slots=False)
class Job:
    checkpoint: Checkpoint
    target: Target

    @property
    def options(self) -> WriteOptions:
        return self.target.options  # type: ignore[no-any-return]

    @property
    def layout(self) -> Layout:
        return self.target.layout

    @property
    def has_new_layout(self) -> bool:
        return bool(self.layout.axes) and not self.target.keeps_layout

    @property
    def is_fsdp(self) -> bool:
        asked = self.options.ckpt_format
        return asked == FSDP if asked else FSDP_DETAIL in self.checkpoint.envelope.details

    @property
    def is_release(self) -> bool:
        if self.options.release is None:
            return not self.checkpoint.optimizer and self.options.iteration is None
        return self.options.release

    @cached_property
    def sharding(self) -> str:
        """The optimizer's form in torch_dist. Megatron loads remainders from only one."""
        has_remainders = remainders.are_written(self.checkpoint, self.options)
        return self.options.sharding or (DP_RESHARDABLE if has_remainders else RESHARDABLE)

    @property
    def has_buckets(self) -> bool:
        """Whether the optimizer is written in a form that fits only this job's layout."""
        return (
            bool(self.checkpoint.optimizer) and not self.is_fsdp and self.sharding in BUCKET_FORMS
        )

    @cached_property
    def args(self) -> Mapping[str, Any]:
        """The `args` of the source's job, if that was Megatron's."""
        args = self.checkpoint.extra.get("args")
        settings = kit.settings_of(args) if isinstance(args, kit.Foreign) else {}
        return settings if "num_layers" in settings else {}

    @property
    def transformer_impl(self) -> str | None:
        """The layer spec, if the options or the source state it."""
        return self.options.transformer_impl or self.args.get("transformer_impl")

    @cached_property
    def experts(self) -> set[int]:
        """The numbers of experts that the layers have."""
        return set(expert_counts(self.checkpoint.model).values())

    @cached_property
    def etp(self) -> int:
        """The experts' tensor parallelism. Megatron has none for experts with biases."""
        if self.target.keeps_layout and self.args.get(names.ETP_ARG):
            return int(self.args[names.ETP_ARG])
        biased = (n for n in self.checkpoint.model if names.EXPERT.fullmatch(n) and "bias" in n)
        return 1 if any(biased) else self.layout.size("tp")

    @property
    def data_parallel_size(self) -> int:
        return self.layout.size("dp") * self.layout.size("ep")

    @cached_property
    def stages(self) -> stages.Stages:
        return stages.chosen(self.checkpoint.model, self.layout, self.options.stages, self.args)

    @cached_property
    def rules(self) -> list[kit.Rule]:
        """How the job's tensor parallelism cuts the stock modules."""
        own = {
            names.SIZE_ARGS["tp"]: self.layout.size("tp"),
            "transformer_impl": self.transformer_impl,
        }
        return names.split_rules(self.checkpoint.model, {**self.args, **own})

    @cached_property
    def splits(self) -> dict[str, kit.Split]:
        cuts = {rule.match: rule.placements["tp"] for rule in self.rules}
        return {name: cut for name, cut in cuts.items() if isinstance(cut, kit.Split)}

    def heads(self, kind: str) -> int | None:
        """One of the model's counts of heads, if `args` or a config tell it."""
        arg, key = _HEADS[kind]
        if kind.startswith("linear") and not any(".A_log" in n for n in self.checkpoint.model):
            return None
        if self.args:
            is_idle = arg == "num_query_groups" and not self.args.get("group_query_attention")
            count = None if is_idle else self.args.get(arg)
        else:
            count = {**kit.side_json(self.checkpoint, "config.json"), **self.checkpoint.config}.get(
                key
            )
        return count if type(count) is int and count > 0 else None

    def require_fit(self) -> None:
        """Refuse a layout that does not divide the heads or the experts."""
        tp, ep = self.layout.size("tp"), self.layout.size("ep")
        for kind in _HEADS if tp > 1 else ():
            count = self.heads(kind)
            # Several ranks can share one query group.
            if count and count % tp and (kind != "query groups" or tp % count):
                raise kit.OptionError(f"tp={tp} does not divide the model's {count} {kind}.")
        if ep > 1 and not self.experts:
            raise kit.OptionError(f"ep={ep} needs a model with experts, and this one has none.")
        if odd := [count for count in self.experts if count % ep]:
            raise kit.OptionError(f"ep={ep} does not divide the model's {odd[0]} experts.")

    def width_notes(self) -> list[Note]:
        """Name an MLP that tensor parallelism cannot split. Refuse it if the output is split."""
        for name, weight in self.checkpoint.model.items():
            tp = self.etp if names.EXPERT.fullmatch(name) else self.layout.size("tp")
            if name.endswith(".linear_fc2.weight") and weight.ndim == 2 and weight.shape[1] % tp:
                problem = f"tp={tp} does not divide the MLP width of {weight.shape[1]} in {name}"
                if self.has_buckets or self.is_fsdp:
                    raise kit.OptionError(f"{problem}.")
                advice = "so no job can have this layout. The output loads under any that fits"
                return [Note("info", f"{problem}, {advice}.")]
        return []

    def layout_note(self) -> Note:
        """Give the world size and Megatron's flags. Stages that do not fit are refused here."""
        layout, model = self.layout, self.checkpoint.model
        axes = [
            a
            for a in _FLAGS
            if a in ("tp", "pp") or layout.size(a) > 1 or (a == "ep" and self.experts)
        ]
        flags = [f"{_FLAGS[axis]} {layout.size(axis)}" for axis in axes]
        if self.experts and layout.size("tp") > 1:
            flags += [f"--expert-tensor-parallel-size {self.etp}", "--sequence-parallel"]
        predictors = sum(name.endswith(".enorm.weight") for name in model)
        flags += stages.flags(self.stages, layout.size("pp"), predictors)
        message = (
            f"For this layout, start Megatron with a world size of {layout.world_size} and "
            f"{' '.join(flags)}. Its data-parallel size is then {self.data_parallel_size}"
        )
        if layout.size("ep") > 1:
            message += ", because it counts the ranks of ep among those of dp"
        return Note("info", f"{message}.")
