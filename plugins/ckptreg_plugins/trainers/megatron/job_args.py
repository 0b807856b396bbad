"""The `args` that are saved for Megatron's `load_checkpoint`, which decides much by them."""

import re
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Foreign, Note
from ckptreg_plugins.trainers.megatron import names, stages
from ckptreg_plugins.trainers.megatron.job import Job
from ckptreg_plugins.trainers.megatron.options import BUCKET_FORMS, MODEL_SPACE, SCHEDULER

_NAMESPACE = kit.Global("argparse", "Namespace")


def for_job(job: Job) -> tuple[Foreign | None, list[Note]]:
    """The source's args with the changes that the job needs, or a few new ones, or None."""
    if not job.args:
        return _new(job)
    changes = _sizes(job) if _has_buckets(job) else {}
    if job.options.consumed_samples is not None and _samples(job) == job.options.consumed_samples:
        changes["consumed_train_samples"] = job.options.consumed_samples
    notes = []
    if _loses_random_state(job):
        changes["no_save_rng"] = True
        message = "The random states fit only the source's layout, so the job draws new ones."
        notes.append(Note("info", message))
    args = job.checkpoint.extra["args"]
    changes = {key: value for key, value in changes.items() if job.args.get(key) != value}
    return evolve(args, state={**args.attributes, **changes}) if changes else args, notes


def _has_buckets(job: Job) -> bool:
    return bool(job.checkpoint.optimizer) and job.options.sharding in BUCKET_FORMS


def _sizes(job: Job) -> dict[str, Any]:
    """Megatron loads buckets only if the args have the job's own layout."""
    keys = {**names.SIZE_ARGS, "ep": names.EP_ARG}
    return {key: job.layout.size(axis) for axis, key in keys.items()} | {names.ETP_ARG: job.etp}


def _samples(job: Job) -> int:
    count = kit.settings_of(job.checkpoint.extra.get(SCHEDULER)).get("num_steps")
    return count if type(count) is int else 0


def _loses_random_state(job: Job) -> bool:
    """Whether the job would ask for random states that were not saved.

    They lie on a grid of pp and tp, to which some versions add the data-parallel ranks: always, or
    under expert parallelism. Megatron notices another pp or tp by itself, and no other change.
    """
    saved = job.checkpoint.extra.get("rng_state")
    shard = (
        re.fullmatch(names.SHARD, str(next(iter(saved), "")))
        if isinstance(saved, Mapping)
        else None
    )
    if not shard or not job.has_new_layout:
        return False
    grid, layout = shard[0].rpartition("_")[2].split("."), job.layout
    wanted = [layout.size("pp"), layout.size("tp"), job.data_parallel_size * layout.size("cp")]
    had_ep = (job.args.get(names.EP_ARG) or 1) > 1
    return grid != list(map(str, wanted[: len(grid)])) or had_ep != (layout.size("ep") > 1)


def _new(job: Job) -> tuple[Foreign | None, list[Note]]:
    """Args for a source without Megatron's. A job compares them with flags that we cannot know."""
    options, model = job.options, job.checkpoint.model
    needed = _has_buckets(job) or (job.checkpoint.optimizer and options.sharding == MODEL_SPACE)
    heads = job.heads("attention heads") if names.is_megatron(model) else None
    if options.args is False and needed:
        raise kit.OptionError(f"Megatron loads {options.sharding} only with args.")
    if (options.args or needed) and not (heads and names.EMBEDDING in model):
        raise kit.OptionError(
            "Megatron's args need a model under Megatron's names, and its number of attention "
            "heads. Give that with -w assets=DIR, or -w config='{\"num_attention_heads\": N}'."
        )
    implied = options.args is None and options.consumed_samples is not None
    if not (heads and names.EMBEDDING in model and (options.args or needed or implied)):
        message = "Without args, the output needs Megatron 0.16 or later"
        if job.checkpoint.optimizer:
            message += ", the job reads its data from the start"
        if _samples(job):
            message += ", and versions after 0.19 start the schedule from 0"
        return None, [Note("info", f"{message}. -w args=true adds some.")] * names.is_megatron(
            model
        )
    state = {
        "num_layers": len(stages.layers_of(model)),
        "hidden_size": model[names.EMBEDDING].shape[-1],
        "num_attention_heads": heads,
        "consumed_train_samples": _samples(job),
        "no_save_rng": True,
        **_sizes(job),
    }
    message = (
        f"The output has args, by which the data loader stands at {_samples(job)} samples. "
        "Megatron refuses them in a job with --vocab-file or --no-position-embedding: "
        "-w args=false leaves them out."
    )
    return _NAMESPACE.instance(state), [Note("info", message)]
