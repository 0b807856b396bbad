"""The properties that hold for any format and any chain of them."""

from collections.abc import Callable
from typing import Any

import hypothesis
from attrs import evolve
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from ckptreg.errors import CkptregError, PluginError
from ckptreg.state.checkpoint import Checkpoint
from ckptreg.state.layout import Layout
from ckptreg.testing import strategies
from ckptreg.testing.trial import Stop, Subject, Trial


def for_all(check: Callable[[st.DataObject], Any], share: float, salt: object) -> None:
    """Run `check` on a share of the examples that the Hypothesis profile allows."""
    __tracebackhide__ = True
    profile = settings()

    @settings(
        max_examples=max(2, round(profile.max_examples * share)),
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.data_too_large],
    )
    @hypothesis.given(st.data())
    def run(data: st.DataObject) -> None:
        check(data)

    # Otherwise a seeded profile would give every format the same few examples.
    (hypothesis.seed(repr(salt))(run) if profile.derandomize else run)()


@st.composite
def stops(draw: st.DrawFn, subject: Subject, checkpoint: Checkpoint) -> Stop:
    layout = draw(strategies.layouts(checkpoint, subject.can))
    as_file = bool(subject.suffixes) and draw(st.booleans())
    return Stop(subject, layout, as_file, sidecar=not draw(st.booleans()))


def wide_stop(subject: Subject) -> Stop:
    """Two ranks on each of `dp` and `tp`, as far as the format has them."""
    axes = subject.can.axes
    layout = Layout({axis: 2 for axis in ("dp", "tp") if axes is None or axis in axes})
    return Stop(subject, layout, as_file=bool(subject.suffixes))


def check_chain(data: st.DataObject, *subjects: Subject) -> None:
    """Through each format in turn, at layouts of their own: equal bits and the declared losses."""
    __tracebackhide__ = True
    snapshot = data.draw(strategies.snapshots(*(each.can for each in subjects)), "checkpoint")
    route = [data.draw(stops(each, snapshot.checkpoint()), "stop") for each in subjects]
    size = route[0].layout.world_size
    snapshot = data.draw(strategies.with_rank_state(snapshot, size), "with rank state")
    with Trial.of(snapshot, data.draw(strategies.in_shards(snapshot), "source")) as trial:
        for stop in route:
            trial.go(stop)


def check_nothing_is_lost_silently(data: st.DataObject, subject: Subject) -> None:
    """Beyond what it declares, a format refuses, warns, or is exact after all."""
    __tracebackhide__ = True
    snapshot = data.draw(strategies.snapshots(), "checkpoint")
    uneven = evolve(subject.can, even=False)
    layout = data.draw(strategies.layouts(snapshot.checkpoint(), uneven), "layout")
    stop = Stop(subject, layout)
    with Trial.of(snapshot) as trial:
        try:
            report = trial.write(stop)
        except PluginError:
            raise
        except CkptregError:
            if left := list(trial.outputs[-1].parent.iterdir()):
                raise AssertionError(f"{subject} refused, and left {left}.") from None
            return
        trial.check_reported(stop, report)
