"""Every installed format passes the suite that we ship."""

import pytest

from ckptreg.testing import FormatConformance
from ckptreg.testing.selftest import Suite
from tests.testing.pairs import FORMATS, TRAINERS, is_deep

# test_pairs.py has the other partners.
for name in FORMATS + TRAINERS * is_deep():
    title = "Test" + name.title().replace("-", "")
    globals()[title] = type(title, (FormatConformance,), {"format": name, "partners": ["dcp"]})


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_passes_with_few_examples(name):
    """test_model_pairs.py gives each trainer a partner."""
    checks = [
        check for check in Suite.of([], 15, False).checks if check.source == check.target == name
    ]
    assert len(checks) > 10
    assert Suite(checks, {}, 15).run(lambda check: None) == []
