"""Hooks for mkdocs, which give the site GitHub's anchors, so that one link works in both."""

import runpy
from pathlib import Path

# mkdocs loads this file by its path, and cannot import the tests.
anchor_of = runpy.run_path(str(Path(__file__).with_name("pages.py")))["anchor_of"]


def on_config(config):
    config.mdx_configs["toc"]["slugify"] = lambda heading, _separator: anchor_of(heading)
