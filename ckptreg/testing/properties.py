"""The properties that hold for any format and any chain of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import hypothesis
from attrs import evolve, frozen
from hypothesis import HealthCheck, settings, strategies as st

from ckptreg.checkpoint import Checkpoint
from ckptreg.errors import CkptregError, PluginError
from ckptreg.layout import Layout
from ckptreg.testing import models, strategies
from ckptreg.testing.round_trip import Output, RoundTrip, Subject
from ckptreg.testing.snapshot import Bits, Snapshot
from ckptreg.testing.training import STATE


@frozen
class Case:
    """A checkpoint, as plain data and as lazy tensors, and the outputs to convert it to."""

    snapshot: Snapshot
    source: Checkpoint
    route: Sequence[Output]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Print a short form for Hypothesis, which would take pages to spell out every field."""
        printer.text(str(self))

    def __str__(self) -> str:
        shards = {label: t.shards for label, t in self.source.tensors() if len(t.shards) > 1}
        stored = [f"{label} is in {[s.box for s in each]}" for label, each in shards.items()]
        roles = {name: role.kind for name, role in self.source.roles.items()}
        stored += [f"roles: {roles}"] * bool(roles)
        return "\n".join(["", str(self.snapshot), *stored, *map(repr, self.route)])


def for_all(
    cases: st.SearchStrategy[Case], check: Callable[[Case], None], fraction: float, salt: object
) -> None:
    """Run `check` on a fraction of the examples that the Hypothesis profile allows."""
    __tracebackhide__ = True
    profile = settings()

    @settings(
        max_examples=max(2, round(profile.max_examples * fraction)),
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
    )
    @hypothesis.given(case=cases)
    def run(case: Case) -> None:
        check(case)

    # Otherwise a seeded profile would give every format the same few examples.
    (hypothesis.seed(repr(salt))(run) if profile.derandomize else run)()


@st.composite
def outputs(draw: st.DrawFn, subject: Subject, checkpoint: Checkpoint) -> Output:
    layout = draw(strategies.layouts(checkpoint, subject.can))
    as_file = bool(subject.suffixes) and draw(st.booleans())
    return Output(subject, layout, as_file, sidecar=not draw(st.booleans()))


def sharded_output(subject: Subject) -> Output:
    """Return an output with two ranks on each of `dp` and `tp`, where the format has them."""
    axes = subject.can.axes
    layout = Layout({axis: 2 for axis in ("dp", "tp") if axes is None or axis in axes})
    return Output(subject, layout, as_file=bool(subject.suffixes))


@st.composite
def chains(draw: st.DrawFn, *subjects: Subject) -> Case:
    """Draw a case that goes through each format in turn, each at a layout of its own."""
    snapshot = draw(strategies.snapshots(*(each.can for each in subjects)))
    route = [draw(outputs(each, snapshot.checkpoint())) for each in subjects]
    snapshot = draw(strategies.with_rank_state(snapshot, route[0].layout.world_size))
    return Case(snapshot, draw(strategies.in_shards(snapshot)), route)


def check_chain(fraction: float, *subjects: Subject) -> None:
    """Check that each output of a chain has equal bits, and exactly the declared losses."""
    __tracebackhide__ = True
    if any(subject.regroups for subject in subjects):
        check_llama(*subjects)
    else:
        for_all(chains(*subjects), _follow_route, fraction, subjects)


def _follow_route(case: Case, config: Mapping[str, Any] | None = None) -> None:
    with RoundTrip.of(case.snapshot, case.source, config) as trip:
        for output in case.route:
            trip.convert(output)


def check_llama(*subjects: Subject) -> None:
    """Check a chain on a small Llama with Adam's state, for formats that need a real model."""
    __tracebackhide__ = True
    model = models.llama(subjects[0].dtype)
    with RoundTrip.of(model.snapshot, config=model.config) as trip:
        for subject in subjects:
            trip.convert(sharded_output(subject))


def check_training_state(subject: Subject) -> None:
    """Check each entry that a job resumes from. Chance would leave some of them undrawn."""
    __tracebackhide__ = True
    trained = models.with_adam({"weight": (2,)}, {}, subject.dtype, {})
    base = Snapshot(model={"weight": Bits.noise(subject.dtype, (2,), 0)})
    if subject.regroups:  # such a trainer may save its state only beside an optimizer
        trained = models.llama(subject.dtype)
        base = trained.snapshot
    sources = [evolve(base, extra={key: value}) for key, value in STATE.items()]
    if subject.dtype == "float32":
        sources += [evolve(trained.snapshot, extra=extra) for extra in ({}, STATE)]
    for source in sources:
        case = Case(source, source.checkpoint(), [Output(subject, sidecar=False)])
        try:
            _follow_route(case, trained.config)
        except Exception as error:
            error.add_note(f"case={case}")
            raise


@st.composite
def unrestricted_cases(draw: st.DrawFn, subject: Subject) -> Case:
    """Draw checkpoints and splits with no regard for what the format demands."""
    snapshot = draw(strategies.snapshots())
    layout = draw(strategies.layouts(snapshot.checkpoint(), evolve(subject.can, even=False)))
    return Case(snapshot, snapshot.checkpoint(), [Output(subject, layout)])


@st.composite
def staged_cases(draw: st.DrawFn, subject: Subject) -> Case:
    snapshot = draw(strategies.snapshots(subject.can))
    layout = draw(strategies.staged_layouts(snapshot.checkpoint(), subject.can))
    return Case(snapshot, snapshot.checkpoint(), [Output(subject, layout)])


@st.composite
def quantized_cases(draw: st.DrawFn, subject: Subject) -> Case:
    snapshot = draw(strategies.quantized_snapshots(subject.can))
    layout = draw(strategies.layouts(snapshot.checkpoint(), subject.can))
    return Case(snapshot, draw(strategies.in_shards(snapshot)), [Output(subject, layout)])


def check_no_silent_loss(case: Case) -> None:
    """Check that the format refuses and leaves nothing behind, or warns, or is exact."""
    (output,) = case.route
    with RoundTrip.of(case.snapshot, case.source) as trip:
        try:
            report = trip.write(output)
        except PluginError:
            raise
        except CkptregError:
            if left := list(trip.paths[-1].parent.iterdir()):
                raise AssertionError(f"{output.subject} refused, and left {left}.") from None
            return
        trip.check_reported(output, report)
