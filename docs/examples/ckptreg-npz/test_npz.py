from ckptreg.testing import FormatConformance


class TestNpz(FormatConformance):
    format = "npz"
