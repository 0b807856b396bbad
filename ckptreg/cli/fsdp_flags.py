"""The flags that take the layout from a job's FSDP config."""

from typing import Annotated

from attrs import frozen
from cyclopts import Parameter

from ckptreg.errors import OptionError
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.dtypes import as_dtype
from ckptreg.state.fsdp_config import FsdpConfig
from ckptreg.state.layout import Layout
from ckptreg.transforms.base import Transform
from ckptreg.transforms.casting import with_dtypes


@Parameter(name="*", group="Layout from an xtuner-style FSDP config")
@frozen(kw_only=True)
class FsdpFlags:
    fsdp_config: Annotated[str | None, Parameter(help="A JSON file, in place of --layout.")] = None
    world_size: Annotated[int | None, Parameter(help="How many ranks the job has.")] = None
    fsdp_dtypes: Annotated[
        bool, Parameter(help="Cast the weights as its param_dtype and fp32_lm_head say.")
    ] = False

    def layout(self, given: str | None) -> Layout | str | None:
        """The config's layout, or with no config the one that `--layout` gave."""
        if self == FsdpFlags():
            return given
        if self.fsdp_config is None or self.world_size is None or given is not None:
            raise OptionError("Give --fsdp-config and --world-size together, and no --layout.")
        return Layout.from_fsdp_config(self.fsdp_config, self.world_size)

    def transforms(self) -> list[Transform]:
        if not (self.fsdp_dtypes and self.fsdp_config):
            return []
        config = FsdpConfig.load(self.fsdp_config)
        if (dtype := as_dtype(config.param_dtype)).kind != "float":
            raise OptionError(f"In {self.fsdp_config}, param_dtype {dtype} is not floating point.")

        def cast(checkpoint: Checkpoint) -> Checkpoint:
            model, aliases = checkpoint.model, checkpoint.aliases
            heads = {aliases.get(name, name) for name in model if "lm_head" in name.split(".")}
            wide = heads if config.fp32_lm_head else ()
            dtypes = {
                name: as_dtype("float32" if aliases.get(name, name) in wide else config.param_dtype)
                for name, tensor in model.items()
                if tensor.dtype.kind == "float"
            }
            return with_dtypes(checkpoint, dtypes)

        return [cast]
