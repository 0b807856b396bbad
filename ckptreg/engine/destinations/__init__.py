"""The places that output goes to. `ckptreg.engine.destination` has their interface."""

from typing import TYPE_CHECKING, cast

from ckptreg.engine.destination import Destination, Order
from ckptreg.engine.destinations.local import LocalDestination
from ckptreg.storage.local import LocalStore

if TYPE_CHECKING:
    from ckptreg.storage.remote import RemoteStore
    from ckptreg.storage.s3 import S3Client


def destination_for(order: Order) -> Destination:
    """The destination for the order's store. Making one touches nothing."""
    store = order.location.store
    if isinstance(store, LocalStore):
        return LocalDestination(order)
    # Imported late, as each needs its client library.
    from ckptreg.storage.filesystems import FsspecClient

    if isinstance(client := cast("RemoteStore", store).client, FsspecClient):
        from ckptreg.engine.destinations.whole_files import WholeFileDestination

        return WholeFileDestination(order, client)
    from ckptreg.engine.destinations.s3 import S3Destination

    return S3Destination(order, cast("S3Client", client))
