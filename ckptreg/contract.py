"""What a plugin provides: readers that describe, and writers that plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum, nonmember
from typing import Any, ClassVar, Literal

from attrs import field, frozen

from ckptreg.checkpoint import Checkpoint
from ckptreg.layout import Layout
from ckptreg.models.model import Model
from ckptreg.options import NoOptions
from ckptreg.plan import Plan
from ckptreg.storage.location import Location

API_VERSION = 2
"""Goes up when the contract gains something. A plugin's `CKPTREG_API` is the least it needs."""


class Confidence(IntEnum):
    """How sure a reader is that a path is in its format. The surest reader is chosen."""

    CONTAINER = 10
    """The files are of a container that this format uses, as others may."""
    FORMAT = 20
    """Names or headers are this format's own."""
    DIALECT = 30
    """The files are of a variant of another format, and that variant is this format."""

    # These are plain numbers, since programs of the first release may unpack the three members.
    RUN_FOLDER = nonmember(5)
    """The folder holds saves of this format, and may be a checkpoint of another itself."""
    STEP_FOLDER = nonmember(40)
    """The folder is a trainer's, whose parts are in other formats."""


@frozen
class Match:
    """A reader's claim to a path. `reason` completes the sentence "It is this format, as"."""

    confidence: int
    reason: str
    stands_alone: bool = False
    """Whether the formats that the reader supersedes claim this folder, but cannot read it."""


class Reader(ABC):
    """The base of a format's reader, which recognises files and says where their tensors lie."""

    name: ClassVar[str]
    Options: ClassVar[type[Any]] = NoOptions
    supersedes: ClassVar[tuple[str, ...]] = ()
    """The formats that read a part of the same folders, and serve a job that needs no more."""

    @abstractmethod
    def detect(self, location: Location) -> Match | None:
        """Decide from names and first bytes. The location need not exist: it may be a prefix."""

    @abstractmethod
    def read(self, location: Location, options: Any) -> Checkpoint:
        """Parse headers and say where the bytes lie. Read no tensor, unless it is tiny."""


Slots = Literal["any", "regrouped", "elementwise", "masters"]
Adam = Literal["torch", "torch-by-key", "fused"]


@frozen(kw_only=True)
class Abilities:
    """What a format can hold. The core drops or refuses the rest before the writer sees it."""

    optimizer: bool = False
    extra: bool = False
    rank_state: bool = False
    """If a format holds `extra` and not this, rank 0's state joins the extra state."""
    ties: bool = False
    """If false, a tied weight is written under each name and `ckptreg.json` records the tie."""
    flat: bool = False
    """Whether it takes `Flat` tensors, at their own tensor-parallel size."""
    dtypes: frozenset[str] | None = None
    """The dtypes that the format holds. None means all."""
    axes: frozenset[str] | None = frozenset()
    """The layout axes that may be larger than 1. None is any."""
    conventions: tuple[str, ...] = ()
    """The naming conventions that its loader knows. A model in another is mapped to the first."""
    fixed_names: bool = False
    """Whether its loader builds the model itself. Names that it would not take are then refused."""
    adapter: bool = False
    """Whether it holds only an adapter. A run is then cut down to that, under peft's names."""
    adam: Adam | None = None
    """The Adam that its jobs have. Groups from another format get the keys that this one reads.
    `torch-by-key` is torch's, behind a loader that asks for each key of the job's groups."""

    # The writer sees to these itself. They tell users, and `ckptreg.testing`, what to expect.
    slots: Slots = "any"
    """`regrouped`: the optimizer is keyed by name, and gets the groups and the order that the job
    builds. `elementwise`: it is keyed by name, each slot is a scalar or has its parameter's shape,
    and a group may be reordered. `masters`: also as `with_masters` makes it, with one step and the
    same slots for all."""
    empty_groups: bool = True
    """Whether a parameter group with no members is kept."""
    optimizer_extra: bool = True
    """Whether it keeps what lies beside an optimizer's state and groups, such as a loss scale."""
    adds: tuple[str, ...] = ()
    """Globs for the labels of what it makes up if the source lacks it, such as `extra/step`."""
    scheduler_key: str | None = None
    """The key of the extra state to which it moves the scheduler. None leaves it where it is."""
    names: str | None = None
    """A regular expression that each name must match. None is any."""
    even: bool = False
    """Whether a split must give every rank as much."""
    config: bool = False
    """Whether it needs the model's config."""
    options: Mapping[str, Any] = field(factory=dict, hash=False)
    """The write options without which it holds less than this."""


@frozen(kw_only=True)
class Target:
    """What a writer is asked to make."""

    name: str
    """The last part of the destination's path."""
    is_folder: bool
    """Whether the destination is a folder already, or was given with a trailing slash."""
    options: Any
    layout: Layout
    """The ranks to write for, with the user's, the source's and the family's split rules."""
    same_format: bool
    """Whether the checkpoint was read from this format."""
    keeps_layout: bool
    """Whether the layout is the source's, because the format is the same and none was asked for."""
    _model: Model | None = field(default=None, eq=False, repr=False)
    """What the conversion identified. Only the toolkit reads it."""


class Writer(ABC):
    """The base of a format's writer, which says what the format holds and plans its files."""

    name: ClassVar[str]
    Options: ClassVar[type[Any]] = NoOptions
    abilities: ClassVar[Abilities] = Abilities()
    suffixes: ClassVar[tuple[str, ...]] = ()
    """File name endings that mean this format. They choose it for a destination so named."""

    def for_source(self, checkpoint: Checkpoint, options: Any) -> "Writer":
        """The writer for one conversion. Override it if the options change the `abilities`."""
        return self

    def fit(self, checkpoint: Checkpoint, target: Target) -> Checkpoint:
        """The checkpoint as the output will read back, with a note for whatever that loses.

        Override it for what `abilities` cannot say, such as added state. `plan` gets the result.
        """
        return checkpoint

    @abstractmethod
    def plan(self, checkpoint: Checkpoint, target: Target) -> Plan:
        """Say which files to make from which bytes. Write nothing. Side files are added for you."""
