"""The `args` that are saved for Megatron's `load_checkpoint`, which decides much by them."""

import re
from collections.abc import Mapping
from typing import Any

from attrs import evolve

from ckptreg import toolkit as kit
from ckptreg.toolkit import Foreign, Note
from ckptreg_plugins.trainers.megatron import names, stages
from ckptreg_plugins.trainers.megatron.job import Job
from ckptreg_plugins.trainers.megatron.options import MODEL_SPACE, SCHEDULER

NO_IDENTITY = (
    "The output needs Megatron's args, and those need a model under Megatron's names and its "
    "number of attention heads. Give that with -w assets=DIR, or "
    "-w config='{\"num_attention_heads\": N}'."
)
NAMESPACE = kit.Global("argparse", "Namespace")


def for_job(job: Job) -> tuple[Foreign | None, list[Note]]:
    """The source's args with the changes that the job needs, or a few new ones, or None."""
    if not job.args:
        return _new(job)
    changes = _bucket_settings(job) if job.has_buckets else {}
    if job.options.consumed_samples is not None and _samples(job) == job.options.consumed_samples:
        changes["consumed_train_samples"] = job.options.consumed_samples
    notes = []
    if _loses_random_state(job):
        # Megatron notices by itself if the args have another pp or tp.
        saved = {**job.args, **changes}
        if all(saved.get(key, 1) == job.layout.size(a) for a, key in names.SIZE_ARGS.items()):
            changes["no_save_rng"] = True
        message = "The random states fit only the source's layout, so the job draws new ones."
        notes.append(Note("info", message))
    args = job.checkpoint.extra["args"]
    changes = {key: value for key, value in changes.items() if job.args.get(key) != value}
    return evolve(args, state={**args.attributes, **changes}) if changes else args, notes


def identity_of(job: Job) -> dict[str, int] | None:
    """The args that a job compares with its own, and its place in the data, if they are known."""
    model, heads = job.checkpoint.model, job.heads("attention heads")
    if not (heads and names.EMBEDDING in model and names.is_megatron(model)):
        return None
    return {
        "num_layers": len(stages.layers_of(model)),
        "hidden_size": model[names.EMBEDDING].shape[-1],
        "num_attention_heads": heads,
        "consumed_train_samples": _samples(job),
    }


def _bucket_settings(job: Job) -> dict[str, Any]:
    """The args that tell the buckets' order. For remainders, the reader has nothing else."""
    virtual = len(job.stages) // job.layout.size("pp")
    return _sizes(job) | {
        "transformer_impl": job.transformer_impl or "transformer_engine",
        "virtual_pipeline_model_parallel_size": virtual if virtual > 1 else None,
    }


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
    under expert parallelism.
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
    needed = job.has_buckets or (job.checkpoint.optimizer and options.sharding == MODEL_SPACE)
    identity = identity_of(job)
    if options.args is False and needed:
        raise kit.OptionError(f"Megatron loads {job.sharding} only with args.")
    if (options.args or needed) and not identity:
        raise kit.OptionError(NO_IDENTITY)
    implied = options.args is None and options.consumed_samples is not None
    if not (identity and (options.args or needed or implied)):
        message = "Without args, the output needs Megatron 0.16 or later."
        if job.checkpoint.optimizer:
            message += " The job reads its data from the start."
        if _samples(job):
            message += " Versions after 0.19 start the schedule from 0."
        note = Note("info", f"{message} -w args=true adds some.")
        return None, [note] if names.is_megatron(model) else []
    state = {
        **identity,
        "no_save_rng": True,
        **(_bucket_settings(job) if job.has_buckets else _sizes(job)),
    }
    message = (
        f"The output has args, by which the data loader stands at {_samples(job)} samples. "
        "Megatron refuses them in a job with --vocab-file or --no-position-embedding: "
        "-w args=false leaves them out."
    )
    return NAMESPACE.instance(state), [Note("info", message)]
