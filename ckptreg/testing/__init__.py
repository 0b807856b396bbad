"""Tests for formats: strategies, a bit-exact comparison and a suite to inherit.

docs/how-to/testing.md is the guide.
"""

from ckptreg.testing import strategies
from ckptreg.testing.comparing import assert_same
from ckptreg.testing.conformance import FormatConformance

__all__ = ["FormatConformance", "assert_same", "strategies"]
