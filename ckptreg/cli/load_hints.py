"""How the next job loads what `convert` wrote."""

import os
import re
import shlex
from collections.abc import Iterable

from ckptreg.pipeline.report import Report
from ckptreg.registry import registry

# `path` is the output as Python spells it, `word` as a shell does, and `file` its file of tensors.
_LOADERS = {
    "accelerate": "accelerator.load_state({path})",
    "dcp": "torch.distributed.checkpoint.load(state, checkpoint_id={path})",
    "deepspeed": "engine.load_checkpoint({path})",
    "deepspeed-universal": "engine.load_checkpoint({path}), with load_universal in the config",
    "diffusers": "from_pretrained({path}) of the model's class in diffusers",
    "dtensor": "torch.load and load_state_dict, each rank its own files",
    "fairscale": "Llama.build(ckpt_dir={path}, ...)",
    "fsdp-full": "torch.load({file}{unsafe})",
    "gguf": "llama-cli -m {word}",
    "hf": "from_pretrained({path}) of the model's class in transformers",
    "hf-trainer": "trainer.train(resume_from_checkpoint={path})",
    "megatron": "Megatron's --load {word}",
    "metaseq": "metaseq's --restore-file, or torch.load(..., weights_only=False)",
    "olmo-core": "trainer.load_checkpoint({path})",
    "orbax": "orbax.checkpoint.StandardCheckpointer().restore({absolute}, target)",
    "peft": "PeftModel.from_pretrained(model, {path})",
    "physicsnemo": "PhysicsNeMo's load_checkpoint({path}, ...)",
    "safetensors": "safetensors.torch.load_file({file})",
    "sharded-tensor": "torch.load(..., weights_only=False), each rank its own files",
    "slime": "slime's --load {word}",
    "torchtune": "the checkpointer of a torchtune recipe",
    "verl": "verl's trainer.resume_mode=auto trainer.default_local_dir={word}",
}
# These formats write something else, which is loaded in another way, if the output has such a name.
_LOADERS_BY_NAME = {
    "physicsnemo": (r"(?i).*\.mdlus", "PhysicsNeMo's Module.from_checkpoint({path})"),
    "slime": (r"iter_\d{7}", "slime's --load, from a run's folder whose tracker names this step"),
    "verl": (
        r".*global_step_\d+",
        "verl's trainer.resume_mode=resume_path trainer.resume_from_path={word}",
    ),
}


def load_hint(report: Report, options: Iterable[str]) -> str:
    """Name the call that loads the output. `options` are the names of the given write options."""
    offer, *rivals = registry().writers_called(report.dst_fmt)
    # Such options make a bare container, which the format's own loader does not take.
    is_bare = offer.item.abilities.options.keys() & {key.replace("-", "_") for key in options}
    loader = _LOADERS.get(report.dst_fmt)
    if not loader or not offer.is_bundled or rivals or is_bare:
        return f"Load it with ckptreg.read({report.dst!r})"
    is_remote = "://" in report.dst
    name = os.path.basename(report.dst.rstrip("/"))
    pattern, other_loader = _LOADERS_BY_NAME.get(report.dst_fmt, (None, loader))
    if pattern and re.fullmatch(pattern, name):
        loader = other_loader
    path = name if is_remote else report.dst
    file = path if [*report.files] == [name] else _only_file(report, path, offer.item.suffixes)
    has_objects = any("weights_only=True refuses" in note.message for note in report.notes)
    call = loader.format(
        path=repr(path),
        absolute=repr(os.path.abspath(path)),
        word=shlex.quote(path),
        file=repr(file) if file else "file",
        unsafe=", weights_only=False" if has_objects else "",
    )
    each = " for each of its files" if "{file}" in loader and not file else ""
    return f"{'Download it, and load' if is_remote else 'Load'} it with {call}{each}"


def _only_file(report: Report, folder: str, suffixes: tuple[str, ...]) -> str | None:
    files = [name for name in report.files if name.lower().endswith(suffixes)]
    return os.path.join(folder, files[0]) if len(files) == 1 else None
