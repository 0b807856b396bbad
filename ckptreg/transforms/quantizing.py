"""The transform that quantizes the weights."""

from collections.abc import Iterable

from attrs import frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import OptionError, nearest


@frozen
class Quantize:
    """A transform in two steps, so that `convert` can map the names between them."""

    scheme: str
    keep: tuple[str, ...]
    also: tuple[str, ...]

    def choose(self, checkpoint: Checkpoint) -> Checkpoint:
        from ckptreg.quantization.quantizing import with_choices  # slow to import

        return with_choices(checkpoint, self.keep, self.also)

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        from ckptreg.quantization.quantizing import quantized

        return quantized(self.choose(checkpoint), self.scheme)


def quantize(
    scheme: str, keep: str | Iterable[str] = (), also: str | Iterable[str] = ()
) -> Quantize:
    """Quantize the linear layers to `fp8`, `fp8-channel` or `int8`, and say so in the config.

    Embeddings, norms, routers and the head are spared, unless a glob of `also` matches them. So is
    what a glob of `keep` matches. As the last transform of a conversion, it acts after the names
    are mapped, so that blocks lie as the output's loader expects.
    """
    from ckptreg.quantization.quantizing import SCHEMES

    if scheme not in SCHEMES:
        raise OptionError(f"--quantize cannot write {scheme!r}. {nearest(scheme, SCHEMES)}")
    spared, chosen = (
        (globs,) if isinstance(globs, str) else tuple(globs) for globs in (keep, also)
    )
    return Quantize(scheme, spared, chosen)
