"""The pages that are made from the code are current."""

import ast

import pytest

from tests.docs import api
from tests.docs.generate import GENERATED
from tests.docs.pages import Page


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_current(name):
    page = Page.named(name)
    is_current = page.text == GENERATED[name](page)  # pytest takes minutes to diff long texts
    assert is_current, f"Run: python -m tests.docs.generate {name}"


def test_every_public_function_and_class_has_a_docstring():
    missing = [
        f"{module}.{name}"
        for module, values in api.exports()
        for name, value in values.items()
        if api.is_defined(value) and not ast.get_docstring(api.definition(value))
    ]
    assert missing == []
