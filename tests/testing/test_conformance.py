"""Every installed format passes the suite that we ship."""

from ckptreg.testing import FormatConformance
from ckptreg.testing.round_trip import two_way_formats

# test_pairs.py has the other partners.
for name in two_way_formats():
    title = "Test" + name.title().replace("-", "")
    globals()[title] = type(title, (FormatConformance,), {"format": name, "partners": ["dcp"]})
