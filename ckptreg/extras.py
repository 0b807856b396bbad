"""The optional packages, and the refusal that says how to install them."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from ckptreg.errors import UnsupportedError

# As in pyproject.toml. The line names these, since `ckptreg[s3]` is on no package index.
EXTRAS = {
    "diffusers": ("accelerate>=1.1", "diffusers>=0.35", "transformers>=5"),
    "gguf": ("gguf>=0.19", "protobuf>=3.20", "sentencepiece>=0.2"),
    "orbax": ("tensorstore>=0.1.87",),
    "ray": ("ray>=2.40",),
    "s3": ("s3fs>=2024.2",),
    "transformers": ("accelerate>=1.1", "transformers>=5"),
}


class MissingPackageError(UnsupportedError, ImportError):
    """An optional package is not installed."""


def install_line(extra: str) -> str:
    """The shell command that installs an extra, or else a package, for the Python that runs."""
    # An environment that uv made has no pip.
    pip = [sys.executable, "-m", "pip", "install"]
    uv = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*(pip if find_spec("pip") else uv), *EXTRAS.get(extra, [extra])])


@contextmanager
def needs_extra(subject: str, extra: str) -> Iterator[None]:
    """Turn a failed import into a refusal that gives the command to run.

    `extra` is one of ckptreg's extras, or else a requirement such as `h5py>=3`.
    """
    try:
        yield
    except MissingPackageError:
        raise
    except ImportError as error:
        what = f"the {extra} extra" if extra in EXTRAS else extra
        raise MissingPackageError(
            f"{subject} needs {what}. Install it with `{install_line(extra)}`."
        ) from error
