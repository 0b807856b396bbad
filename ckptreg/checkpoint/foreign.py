"""Inert records of pickled objects. They are data: nothing that they name is imported or called."""

from collections.abc import Mapping
from typing import Any

from attrs import Factory, define, frozen


@frozen(repr=False, cache_hash=True)
class Global:
    """A class, function or constant that a pickle names."""

    module: str
    name: str

    def __call__(self, *args: Any) -> "Foreign":
        """The record of a call of this function or class."""
        return Foreign(self, args)

    def instance(self, state: Any = None, args: tuple[Any, ...] = ()) -> "Foreign":
        """The record of an object of this class, made without `__init__` and given `state`."""
        return Foreign(self, args, new=True, state=state)

    def __repr__(self) -> str:
        return f"{self.module}.{self.name}"


@define(eq=False, repr=False)
class Foreign:
    """A pickled object that was not built: a record of the steps that would build it.

    It is mutable because objects can refer to themselves, and so it compares by identity;
    `trees.same` compares by content.
    """

    maker: "Global | Foreign"
    args: tuple[Any, ...] = ()
    new: bool = False
    """Whether `maker.__new__` is called, and not `maker`."""
    state: Any = None
    items: list[Any] = Factory(list)
    entries: list[tuple[Any, Any]] = Factory(list)

    @property
    def attributes(self) -> dict[str, Any]:
        """The instance's attributes, where its state has one of the two default forms."""
        parts = self.state if type(self.state) is tuple and len(self.state) == 2 else [self.state]
        return {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}

    def __repr__(self) -> str:
        return f"<{self.maker if isinstance(self.maker, Global) else 'foreign'} object>"


class Size(tuple[int, ...]):
    """A tuple that is saved as a `torch.Size`."""

    __slots__ = ()


def settings_of(node: Any) -> Mapping[str, Any]:
    """The entries of a dict, an `argparse.Namespace`, a dataclass or an omegaconf `DictConfig`.

    Any other object gives an empty mapping. Changing the result does not change `node`.
    """
    if isinstance(node, Foreign):
        node = node.attributes.get("_content") if is_omegaconf(node) else node.attributes
    if not isinstance(node, Mapping):
        return {}
    return {
        key: value.attributes.get("_val", value) if is_omegaconf(value) else value
        for key, value in node.items()
    }


def is_omegaconf(node: Any) -> bool:
    maker = node.maker if isinstance(node, Foreign) else None
    return isinstance(maker, Global) and maker.module.startswith("omegaconf.")
