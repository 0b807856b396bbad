"""Reading a checkpoint that lies inside another format's folder or archive."""

from collections.abc import Callable
from typing import Any

from ckptreg.checkpoint import Checkpoint
from ckptreg.options import make_options
from ckptreg.reading.accounting import account_for
from ckptreg.reading.sidecar import Sidecar
from ckptreg.registry import registry
from ckptreg.storage.archive import ArchiveStore
from ckptreg.storage.location import Location
from ckptreg.storage.placeholders import refuse_placeholder


def read_as(format: str, location: Location, **options: Any) -> Checkpoint:
    """Read `location` with another format's reader, which gets the `options`."""
    reader = registry().reader(format).item
    checkpoint = reader.read(location, make_options(reader.Options, options, f"{format} reader"))
    return Sidecar.load(location, format).applied_to(checkpoint)


def read_archive(file: Location, read: Callable[[Location], Checkpoint]) -> Checkpoint:
    """Call `read` on a tar or zip archive as on a folder, and report the members that it leaves."""
    from ckptreg.containers.archives import members_of  # tarfile is slow to import

    refuse_placeholder(file.open())
    folder = Location(file.path, ArchiveStore(file.path, str(file), members_of(file.open())))
    return read(folder).with_notes(*account_for(folder))
