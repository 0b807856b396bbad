"""What publication may replace, on any store. Each destination supplies the facts."""

from collections.abc import Collection, Iterable, Sequence

from ckptreg.errors import DestinationError, every, some
from ckptreg.storage.location import natural_order
from ckptreg.storage.staging.destination import WriteRequest


def check_kind(request: WriteRequest, is_folder: bool) -> None:
    """Refuse to put a file in the place of an existing folder, or a folder in that of a file."""
    if is_folder == request.plan.single_file:
        found, wanted = ("folder", "file") if is_folder else ("file", "folder")
        raise DestinationError(f"{request.location} is a {found}, and the output is a {wanted}.")


def check_no_source(request: WriteRequest, clashes: Sequence[object]) -> None:
    """Refuse to replace `clashes`, which are files of the source, even with `--overwrite`."""
    if clashes:
        raise DestinationError(
            f"Writing to {request.location} would replace the source's own {some(clashes, 3)}."
        )


def check_folder(
    request: WriteRequest,
    entries: Sequence[str],
    old: Collection[str],
    holds_source: bool,
    unfinished: bool,
) -> None:
    """Refuse to make a checkpoint of a folder whose `entries` show that it has another use.

    `old` are the files that would go. `unfinished` says that a stopped publication left files.
    """
    if request.plan.shares_folder or not entries:
        return
    shown = request.location
    if holds_source:
        raise DestinationError(f"{shown} holds the source. Write to a folder of its own.")
    # Files of this kind that no reader accepts are a damaged checkpoint, which may be replaced.
    damaged = any(map(request.is_own, old)) or request.names[-1] in old
    if not (request.holds_checkpoint or damaged or unfinished):
        raise DestinationError(
            f"{shown} is not a checkpoint, so --overwrite leaves it alone: it holds "
            f"{some(entries, 3)}. Write to a new or empty folder."
        )
    require_overwrite(request, old)


class ExistsError(DestinationError, FileExistsError):
    """There is a checkpoint at the destination already."""


def require_overwrite(request: WriteRequest, old: Iterable[str]) -> None:
    """Refuse unless `--overwrite` is given, and say which of the `old` files that would cost."""
    if not request.overwrite:
        single = request.plan.single_file
        cost = "replace it" if single else describe_losses(request, old, "replace", "delete")
        raise ExistsError(
            f"{request.location} already exists. Pass --overwrite to {cost or 'add to its files'}."
        )


def describe_losses(request: WriteRequest, old: Iterable[str], replace: str, delete: str) -> str:
    """Return a phrase such as "replace a and delete b, c", with the two verbs as given."""
    new, names = set(request.names), sorted(old, key=natural_order)
    lists = {
        replace: [name for name in names if name in new],
        delete: [name for name in names if name not in new],
    }
    return " and ".join(f"{verb} {every(names)}" for verb, names in lists.items() if names)
