"""Finding the family that knows a model's names."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING, cast

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import CkptregError, OptionError
from ckptreg.models.architecture import HF, Architecture
from ckptreg.models.config import hf_config
from ckptreg.models.model import UNKNOWN, Identity, Model, stated_or
from ckptreg.plugin_errors import plugin_errors
from ckptreg.quantization.dequantizing import joined
from ckptreg.registry import Offer, best_claims, registry, unshadowed

if TYPE_CHECKING:
    from ckptreg.models.family import Family

Claim = tuple[Offer[Architecture], int, str]
"""A family that takes the names for its own, how many it knows, and their convention."""


def model_of(checkpoint: Checkpoint) -> Model:
    """The checkpoint as a `Model`. The installed families are asked once, on first use."""
    return Model(checkpoint, cache(partial(_recognise, checkpoint)))


def other_type(model: Model) -> str | None:
    """The config's `model_type`, if no family is for it. Only transformers can know that model."""
    kind, offers = _model_type(model.checkpoint), registry().architectures
    if not isinstance(kind, str) or any(kind in (o.item.model_types or ()) for o in offers):
        return None
    is_other = model.family is None or (model.foreign_type and model.convention.startswith(HF))
    return kind if is_other and model.checkpoint.model else None


def _recognise(checkpoint: Checkpoint) -> Identity:
    """Find the family that knows most of the model's names. A config's `model_type` comes first."""
    from ckptreg.models.family import Family  # slow to import

    checkpoint = joined(checkpoint)
    offers, kind = unshadowed(registry().architectures), _model_type(checkpoint)
    families = [offer for offer in offers if isinstance(offer.item, Family)]
    named = _claims([offer for offer in families if kind in offer.item.model_types], checkpoint)
    named = [claim for claim in named if not _fits_another(claim, families, checkpoint)]
    others = [offer for offer in offers if offer not in families]
    best = best_claims([*(named or _claims(families, checkpoint)), *_claims(others, checkpoint)])
    # Families share blocks, and so names. The one that lacks the fewest weights is meant.
    misfits = [o.item.misfit(checkpoint, c) for o, c in best if isinstance(o.item, Family)]
    if len(misfits) == len(best):
        best = [claim for claim, each in zip(best, misfits, strict=True) if each == min(misfits)]
        best = best[:1] if all(offer.is_bundled for offer, _ in best) else best
    if len(best) > 1:
        both = " and ".join(str(offer) for offer, _ in best)
        raise OptionError(f"The model's names are claimed by both {both}.")
    if not best:
        return UNKNOWN
    offer, convention = best[0]
    return offer.item, stated_or(convention, offer.item, checkpoint)


def _fits_another(
    claim: Claim, families: Sequence[Offer[Architecture]], checkpoint: Checkpoint
) -> bool:
    """Whether a trainer's names are another family's, whose rows may lie otherwise.

    Meta's Llama has the names of torchtitan's Qwen3, less the norms of the queries and keys.
    """

    def lacking(offer: Offer[Architecture], convention: str) -> int:
        return cast("Family", offer.item).misfit(checkpoint, convention)[0]

    offer, known, convention = claim
    if convention.startswith(HF) or not (own := lacking(offer, convention)):
        return False
    rivals = (each for each in _claims(families, checkpoint) if each[1] >= known)
    return any(other != convention and lacking(rival, other) < own for rival, _, other in rivals)


def _model_type(checkpoint: Checkpoint) -> object:
    with suppress(CkptregError):  # a damaged config is refused where it is needed
        return checkpoint.config.get("model_type") or hf_config(checkpoint).get("model_type")
    return None


def _claims(offers: Sequence[Offer[Architecture]], checkpoint: Checkpoint) -> list[Claim]:
    claims = []
    for offer in offers:
        family = offer.item
        with plugin_errors(offer, "recognise the model"):
            if convention := family.convention(checkpoint):
                known = (
                    family.coverage(checkpoint, convention)
                    if family.weights
                    else len(checkpoint.model)
                )
                claims.append((offer, known, convention))
    return claims
