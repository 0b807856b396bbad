"""The flags that change a checkpoint between reading and writing."""

from typing import Annotated

from attrs import frozen
from cyclopts import Parameter

from ckptreg import transforms
from ckptreg.cli import flags
from ckptreg.errors import OptionError
from ckptreg.transforms.base import Transform

Texts = list[str] | None


@Parameter(name="*", group="Transforms (all names are the source's)")
@frozen(kw_only=True)
class TransformFlags:
    weights: Annotated[
        str | None, Parameter(help="Take as the model: master, ema, or a key of the extra state.")
    ] = None
    drop: Annotated[Texts, Parameter(help="Leave out optimizer, extra or rank-state.")] = None
    tie: Annotated[Texts, Parameter(help="A=B: two equal tensors are one weight.")] = None
    only: Annotated[Texts, Parameter(help="Keep only the tensors that match a glob.")] = None
    exclude: Annotated[
        Texts, Parameter(help="Leave out the tensors that match a glob, or extra/KEY.")
    ] = None
    dtype: Annotated[str | None, Parameter(help="Cast the floating point weights, as in bf16.")] = (
        None
    )
    keep_dtype: Annotated[Texts, Parameter(help="A glob for tensors that --dtype spares.")] = None
    rename: Annotated[
        Texts, Parameter(help="OLD=NEW: a name, a leading module, or a pattern with *.")
    ] = None
    plain: Annotated[bool, Parameter(help="Flatten foreign objects, for weights_only=True.")] = (
        False
    )

    def transforms(self) -> list[Transform]:
        """In an order that lets every flag speak of the source's names."""
        if self.keep_dtype and self.dtype is None:
            raise OptionError("--keep-dtype spares tensors from --dtype, which is not given.")
        chosen = []
        if self.weights is not None:
            chosen.append(transforms.use_weights(self.weights))
        if self.drop:
            chosen.append(transforms.drop(*",".join(self.drop).split(",")))
        for pair in self.tie or ():
            chosen.append(transforms.tie(*flags.pairs("--tie", [pair]).popitem()))
        if self.only:
            chosen.append(transforms.only(*self.only))
        if self.exclude:
            chosen.append(transforms.exclude(*self.exclude))
        if self.dtype is not None:
            chosen.append(transforms.cast(self.dtype, self.keep_dtype or ()))
        if self.rename:
            chosen.append(transforms.rename(flags.pairs("--rename", self.rename)))
        if self.plain:
            chosen.append(transforms.plain())
        return chosen
