"""The first stage of `convert`: open the inputs, choose the writer, and parse its options."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve, fields_dict, frozen

from ckptreg.checkpoint import Checkpoint, Transform
from ckptreg.contract import Writer
from ckptreg.engine.stages import begin_stage
from ckptreg.errors import OptionError, nearest, some
from ckptreg.layout import Layout, Rule
from ckptreg.models.options import KEEP, ModelOptions
from ckptreg.options import make_options
from ckptreg.pipeline.assets import with_assets
from ckptreg.pipeline.axis_names import with_usual_axes
from ckptreg.pipeline.source import Needs, open_source
from ckptreg.reading.accounting import refuse_minor_part
from ckptreg.reading.opening import Readable, open_checkpoint
from ckptreg.reading.rules import RulesLike, load_rules
from ckptreg.registry import Offer, registry
from ckptreg.storage.location import Location, PathLike
from ckptreg.storage.urls import public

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
    if hasattr(src, "state_dict"):
        raise OptionError(
            f"A {type(src).__name__} is not a checkpoint. Write its state_dict(), or a dict "
            'that holds it, such as {"model": model}.'
        )
    if not isinstance(dst, str | os.PathLike):
        raise OptionError(f"The destination must be a path, not a {type(dst).__name__}.")
    dst, rules = os.fspath(dst), load_rules(rules)
    # A mistyped format is refused before a large source is opened.
    named = None if dst_fmt is None else registry().writer(dst_fmt)
    writers = [offer.item for offer in ([named] if named else registry().writers_of(public(dst)))]
    needs = Needs(writers, dst_options or {}, transforms, like is not None)
    source = open_source(src, src_fmt, src_options or {}, rules, needs)
    refuse_minor_part(source)
    template = None if like is None else open_checkpoint(like, rules=rules)
    offer = named or _default_writer(source, template, public(dst))
    model_options, writer_options = _parse_options(dst_options or {}, offer.item, template)
    if model_options.assets:
        source = with_assets(source, Location.of(model_options.assets))
    if layout is not None:
        inputs = filter(None, [source, template])
        layout = with_usual_axes(Layout.parse(layout), rules, offer.item, inputs)
    begin_stage("Planning")
    return Request(
        source=source,
        template=template,
        dst=dst,
        offer=evolve(offer, item=offer.item.for_source(source, writer_options)),
        writer_options=writer_options,
        model_options=model_options,
        layout=layout,
        rules=rules,
    )


def _default_writer(source: Checkpoint, template: Checkpoint | None, dst: str) -> Offer[Writer]:
    """The template's format, or else the one that `dst` is named like, or else the source's."""
    origin, offers = (template or source).origin, registry().writers_of(dst)
    if origin and not offers and not registry().writers_called(origin.format):
        raise OptionError(f"{origin.format} is only read. Name the format to write with --to.")
    if origin and (not offers or origin.format in (offer.item.name for offer in offers)):
        return registry().writer(origin.format)
    if not offers:
        raise OptionError("This checkpoint was not read from a format. Name one with --to.")
    offers = [offer for offer in offers if not offer.gives_way] or offers
    names = [registry().name_of(offer.item.name, offer.distribution) for offer in offers]
    if len(offers) == 1 and not (template and origin):
        return registry().writer(names[0])
    other = f", and the template is {origin.format}" if template and origin else ""
    raise OptionError(
        f"{dst} is named like {' and '.join(names)}{other}. Say which to write with --to."
    )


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
        _refuse_foreign_option(key, writer, {*own, *shared})
    if template and model_options.names not in (None, KEEP):
        raise OptionError("The template decides the names. With --like, names can only be keep.")
    if template and template.origin and template.origin.format == writer.name:
        rest = {**template.envelope.form_options, **rest}
    return model_options, make_options(writer.Options, rest, owner)


def _refuse_foreign_option(key: str, writer: Writer, known: set[str]) -> None:
    """The writer's own error would know neither the model's options nor other writers'."""
    name = key.replace("-", "_")
    if name in known:
        return
    refusal = f"The {writer.name} writer has no option {key!r}."
    owners = [o.item.name for o in registry().writers if name in fields_dict(o.item.Options)]
    if owners:
        raise OptionError(f"{refusal} These formats have it: {some(sorted(owners), 8)}.")
    raise OptionError(f"{refusal} {nearest(name, known)}")
