"""A name that is imported on first use is the same whatever was imported before it."""

import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest


@pytest.mark.parametrize("name", ["ckptreg", "ckptreg.toolkit", "ckptreg.transforms"])
def test_no_submodule_takes_the_place_of_an_export(name):
    package = import_module(name)
    for module in pkgutil.iter_modules(package.__path__, f"{name}."):
        if module.name.rpartition(".")[2] in package.__all__:
            import_module(module.name)
    for home, names in package._HOMES.items():
        for each in names.split():
            assert getattr(package, each) is getattr(import_module(f"ckptreg.{home}"), each)


def test_submodules_need_no_import_of_their_own():
    program = """if True:
        from ckptreg import toolkit, transforms
        assert transforms.casting.cast is transforms.cast and toolkit.flat.FlatUnit
        assert not hasattr(toolkit, "absent") and not hasattr(toolkit, "no.such")"""
    subprocess.run([sys.executable, "-c", program], check=True)
