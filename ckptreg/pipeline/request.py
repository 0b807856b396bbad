"""The first stage of `convert`: open the inputs, choose the writer, and parse its options."""

import os
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from attrs import evolve, fields_dict, frozen

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.contract import Reader, Writer
from ckptreg.errors import OptionError
from ckptreg.layout import Layout, Rule
from ckptreg.models.options import KEEP, ModelOptions
from ckptreg.options import make_options
from ckptreg.pipeline.assets import with_assets
from ckptreg.reading.accounting import refuse_minor_part
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.reading.rules import RulesLike, load_rules
from ckptreg.registry import Offer, registry
from ckptreg.storage.location import Location, PathLike
from ckptreg.storage.urls import public
from ckptreg.transforms.selection import Drop

LayoutLike = Layout | Mapping[str, int] | str


@frozen(kw_only=True)
class Request:
    """What the user asked for. The stages after the transforms only read it."""

    source: Checkpoint
    template: Checkpoint | None
    dst: str
    offer: Offer[Writer]
    writer_options: Any
    model_options: ModelOptions
    layout: Layout | None
    rules: tuple[Rule, ...]
    scheme: str | None = None
    """The scheme to quantize to, once the model has the output's names."""

    @property
    def writer(self) -> Writer:
        return self.offer.item

    @property
    def form_format(self) -> str | None:
        """The format of the template, or else the source. None for the state of a running job."""
        origin = (self.template or self.source).origin
        return origin.format if origin else None

    @property
    def same_format(self) -> bool:
        return self.form_format == self.writer.name


def open_request(
    src: Readable,
    dst: PathLike,
    src_fmt: str | None = None,
    dst_fmt: str | None = None,
    layout: LayoutLike | None = None,
    rules: RulesLike = (),
    src_options: Mapping[str, Any] | None = None,
    dst_options: Mapping[str, Any] | None = None,
    like: Readable | None = None,
    transforms: Sequence[Transform] = (),
) -> Request:
    dst, rules = os.fspath(dst), load_rules(rules)
    # A mistyped format is refused before a large source is opened.
    named = None if dst_fmt is None else registry().writer(dst_fmt)

    drops_optimizer = any(isinstance(t, Drop) and "optimizer" in t.parts for t in transforms)

    def suffices(reader: Reader) -> bool:
        if named is None:
            return like is None or drops_optimizer
        return (
            drops_optimizer or named.item.name == reader.name or not named.item.abilities.optimizer
        )

    source = open_checkpoint(src, src_fmt, src_options, rules, suffices)
    refuse_minor_part(source)
    template = None if like is None else open_checkpoint(like, rules=rules)
    offer = named or _default_writer(source, template, public(dst))
    model_options, writer_options = _parse_options(dst_options or {}, offer.item, template)
    if model_options.assets:
        source = with_assets(source, Location.of(model_options.assets))
    return Request(
        source=source,
        template=template,
        dst=dst,
        offer=evolve(offer, item=offer.item.for_source(source, writer_options)),
        writer_options=writer_options,
        model_options=model_options,
        layout=None if layout is None else Layout.parse(layout),
        rules=rules,
    )


def _default_writer(source: Checkpoint, template: Checkpoint | None, dst: str) -> Offer[Writer]:
    role, origin = ("template", template.origin) if template else ("source", source.origin)
    if origin is None:
        raise OptionError("This checkpoint was not read from a format. Name the one to write.")
    offer = registry().writer(origin.format)
    suggested = [o.item.name for o in registry().writers if dst.lower().endswith(o.item.suffixes)]
    if suggested and offer.item.name not in suggested:
        raise OptionError(
            f"{dst} is named like {suggested[0]}, and the {role} is {offer.item.name}. "
            "Say which to write with --to."
        )
    return offer


def _parse_options(
    options: Mapping[str, Any], writer: Writer, template: Checkpoint | None
) -> tuple[ModelOptions, Any]:
    """Split the write options into the model's and the writer's. The writer's own names win."""
    own, owner = fields_dict(writer.Options).keys(), f"{writer.name} writer"
    shared = fields_dict(ModelOptions).keys() - own
    given = {key: value for key, value in options.items() if key.replace("-", "_") in shared}
    rest = {key: value for key, value in options.items() if key not in given}
    model_options = make_options(ModelOptions, given, owner)
    for key in rest.keys() - own:
        # The writer's own error would offer only its own options.
        if close := get_close_matches(key, shared, n=1, cutoff=0.8):
            raise OptionError(f"There is no write option {key!r}. Did you mean {close[0]!r}?")
    if template and model_options.names not in (None, KEEP):
        raise OptionError("The template decides the names. With --like, names can only be keep.")
    if template and template.origin and template.origin.format == writer.name:
        rest = {**template.envelope.form_options, **rest}
    return model_options, make_options(writer.Options, rest, owner)
