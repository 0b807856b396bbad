"""Chains of conversions, reshards and transforms, against plain data that is changed alongside."""

from contextlib import ExitStack
from glob import escape

from attrs import evolve
from hypothesis import note, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from ckptreg import transforms
from ckptreg.testing import strategies
from ckptreg.testing.optimizers import TRAINABLE
from ckptreg.testing.properties import outputs
from ckptreg.testing.round_trip import RoundTrip, Subject
from tests.testing.pairs import FORMATS

SUBJECTS = st.sampled_from(FORMATS).map(Subject)


def rekeyed(snapshot, names):
    """With only the tensors in `names`, under their new names. A tie passes to its next name."""
    firsts = {}
    for old in names:
        firsts.setdefault(snapshot.aliases.get(old, old), names[old])
    heads = {names[old]: firsts[snapshot.aliases.get(old, old)] for old in names}
    return evolve(
        snapshot,
        model={new: snapshot.model[old] for old, new in names.items()},
        aliases={name: first for name, first in heads.items() if name != first},
        optim={firsts[key]: slots for key, slots in snapshot.optim.items() if key in firsts},
        param_groups=[
            {**group, "params": [firsts[key] for key in group["params"] if key in firsts]}
            for group in snapshot.param_groups
        ],
    )


class Chain(RuleBasedStateMachine):
    """Each rule ends in a conversion, whose output is compared with the plain data."""

    @initialize(data=st.data(), subjects=st.lists(SUBJECTS, min_size=2, max_size=4))
    def start(self, data, subjects):
        self.subjects, self.stack, self.count = subjects, ExitStack(), 0
        snapshot = data.draw(strategies.snapshots(*(each.can for each in subjects)))
        self.trip = self.stack.enter_context(RoundTrip.of(snapshot))
        self.step(data)

    def teardown(self):
        if hasattr(self, "stack"):
            self.stack.close()

    @property
    def now(self):
        return self.trip.expected

    def is_named(self):
        return all(isinstance(key, str) for g in self.now.param_groups for key in g["params"])

    def step(self, data, transform=None, expected=None, subject=None):
        self.trip.expected = expected or self.now
        self.subject = subject or data.draw(st.sampled_from(self.subjects))
        output = data.draw(outputs(self.subject, self.now.checkpoint()))
        note(f"{self.now}\n{output!r}")
        self.trip.convert(output, [transform] if transform else [])

    @rule(data=st.data())
    def convert(self, data):
        self.step(data)

    @rule(data=st.data())
    def reshard(self, data):
        self.step(data, subject=self.subject)

    @precondition(lambda self: self.now.has_optimizer)
    @rule(data=st.data())
    def drop_optimizer(self, data):
        expected = evolve(self.now, optim={}, param_groups=[], optim_extra={})
        self.step(data, transforms.drop("optimizer"), expected)

    @precondition(lambda self: self.now.extra)
    @rule(data=st.data())
    def drop_extra(self, data):
        self.step(data, transforms.drop("extra"), evolve(self.now, extra={}))

    def plain_names(self):
        """Those that `rename` takes as they are, and that begin no other name."""
        names = self.now.model
        return [
            name
            for name in names
            if name == escape(name) and not any(k.startswith(f"{name}.") for k in names)
        ]

    @precondition(lambda self: self.is_named() and self.plain_names())
    @rule(data=st.data())
    def rename(self, data):
        self.count += 1
        old, new = data.draw(st.sampled_from(self.plain_names())), f"renamed.{self.count}.weight"
        names = {name: new if name == old else name for name in self.in_tie_order()}
        self.step(data, transforms.rename({old: new}), rekeyed(self.now, names))

    def in_tie_order(self):
        return sorted(self.now.model, key=self.now.aliases.__contains__)

    def spare_names(self):
        """Those without which there is still a model, and still something to train."""
        trained = [name for group in self.now.param_groups for name in group["params"]]
        trained = [name for name in trained if self.now.optim.get(name)] or trained
        return [name for name in self.now.model if [name] not in (trained, list(self.now.model))]

    @precondition(lambda self: self.is_named() and self.spare_names())
    @rule(data=st.data())
    def exclude(self, data):
        gone = data.draw(st.sampled_from(self.spare_names()))
        names = {name: name for name in self.in_tie_order() if name != gone}
        self.step(data, transforms.exclude(escape(gone)), rekeyed(self.now, names))

    @precondition(
        lambda self: (
            not self.now.has_optimizer
            and any(bits.dtype in TRAINABLE for bits in self.now.model.values())
        )
    )
    @rule(data=st.data(), dtype=st.sampled_from(TRAINABLE))
    def cast(self, data, dtype):
        model = self.now.model
        # Which NaN torch makes of a NaN depends on the code path, so those are left alone.
        kept = [k for k, v in model.items() if v.dtype not in TRAINABLE or v.real().isnan().any()]
        cast = {name: bits if name in kept else bits.to(dtype) for name, bits in model.items()}
        transform = transforms.cast(dtype, keep=list(map(escape, kept)))
        self.step(data, transform, evolve(self.now, model=cast))


TestChain = Chain.TestCase
TestChain.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=8)
