"""Architectures: what the files of a model family do not say about themselves."""

from ckptreg.architecture.base import Architecture

__all__ = ["Architecture"]
