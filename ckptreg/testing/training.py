"""The extra state that a job needs to resume, under the keys that trainers use."""

from hypothesis import strategies as st

from ckptreg.testing.snapshot import Tree

_SCHEDULER = {
    "base_lrs": [0.1],
    "last_epoch": 3,
    "_step_count": 4,
    "_last_lr": [0.05],
    "lr_lambdas": [None],
}
STATE: Tree = {
    "step": 3,
    "global_step": 3,
    "global_steps": 3,
    "iteration": 3,
    "epoch": 2,
    "scheduler": _SCHEDULER,
    "lr_scheduler": _SCHEDULER,
    "train_state": {"step": 3, "tokens_seen": 96},
}
"""Every count agrees with the optimizer's of `models.with_adam`."""


def states() -> st.SearchStrategy[Tree]:
    """Draw some of the entries of `STATE`."""
    return st.fixed_dictionaries({}, optional={key: st.just(STATE[key]) for key in STATE})
