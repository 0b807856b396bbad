"""Trees: dicts, lists, tuples and inert records, nested around plain values and lazy tensors."""

import reprlib
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ckptreg import limits
from ckptreg.checkpoint.foreign import Foreign, Global
from ckptreg.errors import OptionError, UnsupportedError
from ckptreg.tensor import DTYPES, Tensor

Path = tuple[Any, ...]

_PARENTS = (dict, list, tuple, Foreign)
# Besides tensors and plain containers, `torch.load(weights_only=True)` accepts these.
HARMLESS = {
    *(Global("torch", name) for name in [*DTYPES, "device"]),
    Global("torch.serialization", "_get_layout"),
}


def dotted(path: Path) -> str:
    """Join a path's keys with dots."""
    return ".".join(map(str, path))


def brief(node: Any) -> str:
    """A short spelling of any node, however large."""
    try:
        return reprlib.repr(node)
    except ValueError:
        return "an integer too long to print"


def children(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each part of a container or record, with its key."""
    if isinstance(node, dict):
        yield from node.items()
    elif isinstance(node, list | tuple):
        yield from enumerate(node)
    elif isinstance(node, Foreign):
        for part in ("maker", "args", "state", "items", "entries"):
            yield part, getattr(node, part)


def walk(tree: Any) -> Iterator[tuple[Path, Any]]:
    """Every node and its path, parents first. A record, which may hold itself, is entered once."""
    entered: set[int] = set()
    pending: list[tuple[Path, Any]] = [((), tree)]
    spare = limits.TREE_NODES
    while pending:
        path, node = pending.pop()
        if len(path) > limits.NESTING:
            raise UnsupportedError(f"{dotted(path[:5])} is nested over {limits.NESTING} deep.")
        yield path, node
        if not isinstance(node, _PARENTS) or id(node) in entered:
            continue
        if isinstance(node, Foreign):
            entered.add(id(node))
        spare -= 1 if isinstance(node, Foreign) else len(node)
        if spare < 0:
            raise UnsupportedError(f"The saved state has over {limits.TREE_NODES} objects.")
        pending += reversed([((*path, key), child) for key, child in children(node)])


def tensors(tree: Any) -> Iterator[tuple[Path, Tensor]]:
    """Yield each tensor in the tree, with its path."""
    return ((path, node) for path, node in walk(tree) if isinstance(node, Tensor))


def has_structure(items: list[Any]) -> bool:
    """Whether a list holds dicts or tensors, at any depth. DCP saves any other as one value."""
    return any(
        isinstance(item, dict | Tensor) or (isinstance(item, list) and has_structure(item))
        for item in items
    )


def foreign_names(tree: Any) -> list[str]:
    """The classes and functions in `tree` for which `weights_only=True` would refuse it."""
    found: set[str] = set()
    for _, node in walk(tree):
        if isinstance(node, Global) and node not in HARMLESS:
            found.add(str(node))
        elif isinstance(node, frozenset):
            found.add("builtins.frozenset")
        if isinstance(node, (dict, set, frozenset)):
            found.update(*(foreign_names(key) for key in node if not isinstance(key, (str, int))))
    return sorted(found)


def like(mapping: Mapping[Any, Any], items: Any) -> dict[Any, Any]:
    """A dict of the same kind as `mapping`, with its attributes, that holds `items`."""
    if isinstance(mapping, Counter):
        return Counter(dict(items))
    if isinstance(mapping, OrderedDict):
        ordered = OrderedDict(items)
        vars(ordered).update(vars(mapping))
        return ordered
    return dict(items)


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree` with `change` applied to all but its containers and records."""
    records: dict[int, Foreign] = {}

    def copy(node: Any) -> Any:
        if isinstance(node, dict):
            return like(node, ((key, copy(value)) for key, value in node.items()))
        if type(node) in (list, tuple):
            return type(node)(map(copy, node))
        if not isinstance(node, Foreign):
            return change(node)
        if id(node) not in records:
            record = records[id(node)] = Foreign(node.maker, new=node.new)
            record.args, record.state = copy(node.args), copy(node.state)
            record.items, record.entries = copy(node.items), copy(node.entries)
        return records[id(node)]

    return copy(tree)


def map_tensors(tree: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_leaves(tree, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors hold the same bits. It reads both whole, so it is for tiny ones."""
    return a == b or ((a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes())


def same(a: Any, b: Any, same_tensors: Callable[[Tensor, Tensor], bool] = same_bits) -> bool:
    """Whether two trees hold the same types and bits. The order and kind of dicts do not count."""
    assumed: set[tuple[int, int]] = set()

    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return same_tensors(a, b)
        if isinstance(a, dict) and isinstance(b, dict):
            if any(isinstance(key, Foreign) for key in a):
                return equal(list(a.items()), list(b.items()))
            return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
        if type(a) is not type(b):
            return False
        if isinstance(a, list | tuple):
            return len(a) == len(b) and all(map(equal, a, b))
        if isinstance(a, Foreign):
            if (id(a), id(b)) in assumed:
                return True
            assumed.add((id(a), id(b)))
            return a.new == b.new and equal(list(children(a)), list(children(b)))
        if isinstance(a, float | complex):
            return struct.pack("<dd", a.real, a.imag) == struct.pack("<dd", b.real, b.imag)
        return bool(a == b)

    return equal(a, b)


def get(tree: Any, path: Path) -> Any:
    """Return the node at `path`."""
    for key in path:
        tree = tree[key]
    return tree


def has(tree: Any, path: Path) -> bool:
    for key in path:
        is_item = isinstance(tree, list | tuple) and type(key) is int and key < len(tree)
        if not (is_item or (isinstance(tree, dict) and key in tree)):
            return False
        tree = tree[key]
    return True


def replaced(tree: Any, path: Path, node: Any) -> Any:
    """`tree` with `node` at `path`, in place of what was there. Missing containers are made."""
    if not path:
        return node
    key, rest = path[0], path[1:]
    inner = replaced(tree[key] if has(tree, (key,)) else None, rest, node)
    if isinstance(key, int) and not isinstance(tree, dict):
        items = tree if isinstance(tree, list | tuple) else []
        return type(items)([*items[:key], inner, *items[key + 1 :]])
    return like(tree, {**tree, key: inner}) if isinstance(tree, dict) else {key: inner}


def without(tree: Any, path: Path) -> Any:
    """`tree` less the node at `path`, and less the containers that held nothing else."""
    key, *rest = path
    inner = without(tree[key], tuple(rest)) if rest else None
    if isinstance(tree, dict):
        return like(
            tree, ((k, inner if k == key else v) for k, v in tree.items() if k != key or inner)
        )
    return type(tree)([*tree[:key], *([inner] if inner else []), *tree[key + 1 :]])


def inserted(tree: Any, path: Path, node: Any) -> Any:
    """The inverse of `without`. Where containers are missing, an integer key makes a list."""
    key, *rest = path
    if tree is None:
        tree = [] if isinstance(key, int) else {}
    if isinstance(tree, list | tuple) and isinstance(key, int):
        if not rest:
            return type(tree)([*tree[:key], node, *tree[key:]])
        inner = inserted(tree[key] if key < len(tree) else None, tuple(rest), node)
        return type(tree)([*tree[:key], inner, *tree[key + 1 :]])
    if not isinstance(tree, dict) or (not rest and key in tree):
        raise OptionError(
            f"Two parts of the checkpoint would both be saved under {key!r}. "
            "Give the writer another model_key or optimizer_key."
        )
    return like(tree, {**tree, key: inserted(tree.get(key), tuple(rest), node) if rest else node})


def merged(base: Mapping[Any, Any], over: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries of both. Dicts under one key are merged in turn; otherwise `over` wins."""
    both = {**base, **over}
    for key in base.keys() & over.keys():
        if isinstance(base[key], dict) and isinstance(over[key], dict):
            both[key] = merged(base[key], over[key])
    return like(base, both)
