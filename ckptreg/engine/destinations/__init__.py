"""The places that output goes to. `ckptreg.engine.destination` has their interface."""

from ckptreg.engine.destination import Destination, Order
from ckptreg.engine.destinations.local import LocalDestination


def destination_for(order: Order) -> Destination:
    """The destination for the order's store. Making one touches nothing."""
    return LocalDestination(order)
