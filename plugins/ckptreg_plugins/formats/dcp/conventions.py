"""The files and folders that trainers put in and around a DCP folder."""

from attrs import frozen

NAME = "dcp"
STAGES = "dcp-stages"  # the key of the envelope's details
META = "meta.pt"
SUCCESS = "SUCCESS"
RANK_SAFETENSORS = r"shard-(?P<rank>\d{1,7})-model-(?P<part>\d+)-of-\d+\.safetensors"
ACCELERATE_FOLDERS = r"(pytorch_model_fsdp|optimizer)_\d+"
TORCHTITAN_NAMES = ("torchtitan-fused", "torchtitan-0.3", "torchtitan-0.2")
TORCHTITAN_STATE = ("optimizer", "lr_scheduler", "dataloader", "train_state")
ACCELERATE_MODEL, ACCELERATE_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"


@frozen
class Conventions:
    """The optional files that a source had. The writer makes the same ones by default."""

    meta_keys: tuple[object, ...] | None = None
    """The top-level keys that came from meta.pt. None if there was no such file."""
    success: bool = False
    accelerate: bool = False
