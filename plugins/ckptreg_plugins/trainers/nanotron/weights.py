"""nanotron's weights: a folder for each module, and a file for each rank's piece of a tensor."""

import re
from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from ckptreg import toolkit as kit
from ckptreg.toolkit import Box, Location, Shard, Tensor

Place = tuple[int, int]
"""A rank's tensor-parallel and expert-parallel coordinates."""

_FILE = re.compile(
    r"model_(?P<leaf>.+?)(_pp-rank-\d+-of-\d+_tp-rank-(?P<tp>\d+)-of-(?P<tps>\d{1,4})"
    r"(_exp-rank-(?P<exp>\d+)-of-\d+)?)?\.safetensors"
)
_DEEPEST = 32


@frozen
class Piece:
    data: Tensor
    boxes: Sequence[tuple[Box, Box]]
    """Pairs of a box of `data` and its place in the whole tensor."""
    shape: tuple[int, ...]
    """The shape of the whole tensor."""


@frozen
class Weight:
    name: str
    pieces: Mapping[Place, Piece]

    def piece(self, place: Place) -> Piece:
        """The piece that a rank holds. An axis that does not cut the weight has only index 0."""
        places = (place, (place[0], 0), (0, 0))
        return next(self.pieces[each] for each in places if each in self.pieces)

    def whole(self) -> Tensor:
        return self.joined([(place, piece.data) for place, piece in self.pieces.items()], self.name)

    def joined(self, tensors: Sequence[tuple[Place, Tensor]], label: str) -> Tensor:
        """Join tensors that are cut like this weight. Several of one piece are replicas."""
        shards = [
            Shard(whole, tensor.region(local), place[0])
            for place, tensor in tensors
            for local, whole in self.piece(place).boxes
        ]
        return Tensor.from_shards(tensors[0][1].dtype, self.piece((0, 0)).shape, shards, label)


def load_weights(folder: Location) -> dict[str, Weight]:
    files: dict[str, dict[Place, Location]] = {}
    sizes = set()
    for modules, file in _files(folder, ()):
        if match := _FILE.fullmatch(file.name):
            name = ".".join([*modules, match["leaf"]])
            place = int(match["tp"] or 0), int(match["exp"] or 0)
            if (other := files.setdefault(name, {}).setdefault(place, file)) is not file:
                raise kit.DamagedError(f"{other} and {file.name} hold the same piece of {name}.")
            sizes |= {(name, int(match["tps"]))} if match["tp"] else set()
    if not files:
        raise kit.NotFoundError(f"{folder} has none of nanotron's weight files.")
    for name, size in sorted(sizes):
        if missing := [tp for tp in range(size) if (tp, 0) not in files[name]]:
            first = next(iter(files[name].values()))
            names = (re.sub(r"tp-rank-\d+", f"tp-rank-{tp}", first.name) for tp in missing)
            raise kit.NotFoundError(f"{first.parent} lacks {kit.some(names)}.")
    every = [file for each in files.values() for file in each.values()]
    pieces = dict(zip(every, folder.map(_load_piece, every), strict=True))
    return {
        name: Weight(name, {place: pieces[file] for place, file in each.items()})
        for name, each in files.items()
    }


def _files(folder: Location, above: Sequence[str]) -> Iterator[tuple[Sequence[str], Location]]:
    if len(above) > _DEEPEST:
        raise kit.DamagedError(f"{folder} lies more than {_DEEPEST} folders deep in the model.")
    for entry in folder.children():
        yield from _files(entry, [*above, entry.name]) if entry.is_dir() else [(above, entry)]


def _load_piece(file: Location) -> Piece:
    tensors, metadata = kit.load_safetensors(file.open())
    with kit.parsing(file, "a piece of a nanotron weight"):
        data = tensors["data"]
        if "_tp-rank-" not in file.name:
            return Piece(data, [(Box.whole(data.shape),) * 2], data.shape)
        # Under NumPy 2, nanotron prints a size as np.int64(8).
        shape = tuple(map(int, re.findall(r"\b\d+", metadata["unsharded_shape"])))
        pairs = (pair.split("#") for pair in metadata["local_global_slices_pairs"].split(";"))
        return Piece(data, [(_box(own, data.shape), _box(at, shape)) for own, at in pairs], shape)


def _box(text: str, shape: Sequence[int]) -> Box:
    """Parse slices such as `0,8,None|None,None,None`."""
    slices = [
        slice(*(None if n == "None" else int(n) for n in s.split(","))) for s in text.split("|")
    ]
    slices += [slice(None)] * (len(shape) - len(slices))
    spans = [range(size)[each] for each, size in zip(slices, shape, strict=True)]
    if any(span.step != 1 for span in spans):
        raise ValueError(f"the slices {text} have a step")
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))
