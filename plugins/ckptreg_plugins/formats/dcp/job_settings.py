"""What the job that loads a folder must set, since each trainer counts its ranks in its own way."""

from collections.abc import Iterator

from ckptreg.toolkit import Checkpoint, Layout, Note
from ckptreg_plugins.formats.dcp.conventions import TORCHTITAN_STATE

_TORCHTITAN_AXES = {"replicate", "dp", "cp", "tp", "pp", "ep"}


def settings_notes(checkpoint: Checkpoint, layout: Layout) -> Iterator[Note]:
    size, start = layout.size, f"The world size is {layout.world_size}."
    has_model_axes = size("pp") * size("ep") * size("tp") > 1
    if has_model_axes and _is_torchtitans(checkpoint) and {*layout.axes} <= _TORCHTITAN_AXES:
        degrees = {
            "data_parallel_replicate": size("replicate"),
            # torchtitan takes the ranks of ep from among these, where a layout multiplies them.
            "data_parallel_shard": size("dp") * size("ep"),
            "context_parallel": size("cp"),
            "tensor_parallel": size("tp"),
            "pipeline_parallel": size("pp"),
            "expert_parallel": size("ep"),
        }
        listed = ", ".join(f"{name}_degree={degree}" for name, degree in degrees.items())
        yield Note("info", f"{start} In torchtitan's parallelism settings that is {listed}.")
    elif size("pp") * size("ep") > 1:
        mesh = f"{tuple(layout.axes.values())}, mesh_dim_names={layout.mesh_dim_names}"
        yield Note("info", f"{start} The job's mesh is init_device_mesh(device, {mesh}).")


def _is_torchtitans(checkpoint: Checkpoint) -> bool:
    """Whether it has torchtitan's names or its step folder's keys. Its oldest names are Meta's."""
    return (
        str(checkpoint.convention).startswith("torchtitan")
        or TORCHTITAN_STATE[-1] in checkpoint.extra
        or "tok_embeddings.weight" in checkpoint.model
    )
