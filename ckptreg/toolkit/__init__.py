"""All that a plugin may import. docs/reference/toolkit.md describes each name."""

from ckptreg.checkpoint import (
    Checkpoint,
    Comparison,
    Envelope,
    FileSum,
    Flat,
    Foreign,
    Global,
    Optimizer,
    Role,
    Size,
    step_count,
    step_tensor,
)
from ckptreg.checkpoint.adam import ADAMW_DEFAULTS
from ckptreg.checkpoint.block_moments import BlockMoment
from ckptreg.checkpoint.foreign import settings_of
from ckptreg.checkpoint.globs import match_globs
from ckptreg.checkpoint.progress import find_progress
from ckptreg.checkpoint.renaming import rename_parameters
from ckptreg.checkpoint.saved_settings import with_saved_settings
from ckptreg.checkpoint.unread import unread_entries
from ckptreg.containers.dcp import DCP_FILES, DcpContents, load_dcp
from ckptreg.containers.dcp_writer import plan_dcp
from ckptreg.containers.faults import parsing
from ckptreg.containers.pickler import Recurring, dump_pickle
from ckptreg.containers.safetensors import (
    SAFETENSORS_DTYPES,
    is_safetensors,
    load_safetensors,
    plan_safetensors,
)
from ckptreg.containers.torch_pickle import subclass_of
from ckptreg.containers.torch_save import (
    is_torch_save,
    load_torch_save,
    plan_torch_save,
    torch_save_name,
)
from ckptreg.containers.unpickler import load_pickle
from ckptreg.containers.zip import ZipArchive, plan_zip
from ckptreg.contract import Abilities, Confidence, Match, Reader, Target, Writer
from ckptreg.errors import (
    CkptregError,
    DamagedError,
    NotFoundError,
    OptionError,
    UnsupportedError,
    some,
)
from ckptreg.extras import needs_extra
from ckptreg.hookspecs import hookimpl
from ckptreg.layout import Cut, Layout, OnlyOn, Rule, Split
from ckptreg.models import blocks
from ckptreg.models.architecture import Architecture
from ckptreg.models.config import Config, cannot_express, side_json, with_tied_head
from ckptreg.models.family import Convention, Family
from ckptreg.models.operations import Fuse, Operation, Pad, Rotary, Stack, Transpose
from ckptreg.models.settings import main_dtype, with_side_json
from ckptreg.models.tables import Row, Weight
from ckptreg.notes import Note
from ckptreg.options import option, unused_options
from ckptreg.pipeline.other_models.asking import ask_library
from ckptreg.plan import CallbackFile, Checksum, Plan, PlannedFile, Segment, lazy_file
from ckptreg.reading.rules import load_rules
from ckptreg.sizes import parse_size
from ckptreg.storage.location import Location
from ckptreg.tensor import (
    Box,
    DType,
    Leaf,
    Op,
    Parameter,
    Shard,
    Source,
    Tensor,
    as_dtype,
    chunk,
    row_major_strides,
)
from ckptreg.tensor.remainders import join_master, split_master
from ckptreg.toolkit import stages, trees
from ckptreg.toolkit.choosing import find_save, only_one
from ckptreg.toolkit.families import architecture_rules, config_file, in_convention
from ckptreg.toolkit.flat import (
    FlatUnit,
    Schema,
    cut_optimizer,
    flatten_optimizer,
    join_slices,
    rank_slice,
    with_schema,
)
from ckptreg.toolkit.masters import master_of, rounds_to, shared_step, with_masters
from ckptreg.toolkit.nested import read_archive, read_as
from ckptreg.toolkit.parameters import map_parameters, require_rules
from ckptreg.toolkit.positions import name_positions, regroup
from ckptreg.toolkit.rank_grid import RankFiles, RankGrid, find_rank_files, require_own_names
from ckptreg.toolkit.ranks import by_key, replicated, separate_rank_state, with_rank_state
from ckptreg.toolkit.running_model import RunningModel, local_config, running_config, running_model
from ckptreg.toolkit.safetensors_folders import (
    SAFETENSORS_FILES,
    find_safetensors,
    load_safetensors_folder,
    load_weight_files,
    plan_safetensors_folder,
)
from ckptreg.toolkit.saved_object import checkpoint_from_object, object_from_checkpoint
from ckptreg.toolkit.saved_tree import (
    TreeReadOptions,
    TreeWriteOptions,
    checkpoint_from_tree,
    load_param_names,
    tree_from_checkpoint,
    with_param_names,
)
from ckptreg.toolkit.schema_file import load_schema
from ckptreg.toolkit.shared_optimizer import name_shared_positions
from ckptreg.toolkit.side_files import with_side_files
from ckptreg.toolkit.trainer_table import Part, Trainer
from ckptreg.toolkit.trainers.reader import TrainerReader, TrainerReadOptions
from ckptreg.toolkit.trainers.writer import TrainerWriteOptions, TrainerWriter

__all__ = [
    "ADAMW_DEFAULTS",
    "DCP_FILES",
    "SAFETENSORS_DTYPES",
    "SAFETENSORS_FILES",
    "Abilities",
    "Architecture",
    "BlockMoment",
    "Box",
    "CallbackFile",
    "Checkpoint",
    "Checksum",
    "CkptregError",
    "Comparison",
    "Confidence",
    "Config",
    "Convention",
    "Cut",
    "DType",
    "DamagedError",
    "DcpContents",
    "Envelope",
    "Family",
    "FileSum",
    "Flat",
    "FlatUnit",
    "Foreign",
    "Fuse",
    "Global",
    "Layout",
    "Leaf",
    "Location",
    "Match",
    "NotFoundError",
    "Note",
    "OnlyOn",
    "Op",
    "Operation",
    "Optimizer",
    "OptionError",
    "Pad",
    "Parameter",
    "Part",
    "Plan",
    "PlannedFile",
    "RankFiles",
    "RankGrid",
    "Reader",
    "Recurring",
    "Role",
    "Rotary",
    "Row",
    "Rule",
    "RunningModel",
    "Schema",
    "Segment",
    "Shard",
    "Size",
    "Source",
    "Split",
    "Stack",
    "Target",
    "Tensor",
    "Trainer",
    "TrainerReadOptions",
    "TrainerReader",
    "TrainerWriteOptions",
    "TrainerWriter",
    "Transpose",
    "TreeReadOptions",
    "TreeWriteOptions",
    "UnsupportedError",
    "Weight",
    "Writer",
    "ZipArchive",
    "architecture_rules",
    "as_dtype",
    "ask_library",
    "blocks",
    "by_key",
    "cannot_express",
    "checkpoint_from_object",
    "checkpoint_from_tree",
    "chunk",
    "config_file",
    "cut_optimizer",
    "dump_pickle",
    "find_progress",
    "find_rank_files",
    "find_safetensors",
    "find_save",
    "flatten_optimizer",
    "hookimpl",
    "in_convention",
    "is_safetensors",
    "is_torch_save",
    "join_master",
    "join_slices",
    "lazy_file",
    "load_dcp",
    "load_param_names",
    "load_pickle",
    "load_rules",
    "load_safetensors",
    "load_safetensors_folder",
    "load_schema",
    "load_torch_save",
    "load_weight_files",
    "local_config",
    "main_dtype",
    "map_parameters",
    "master_of",
    "match_globs",
    "name_positions",
    "name_shared_positions",
    "needs_extra",
    "object_from_checkpoint",
    "only_one",
    "option",
    "parse_size",
    "parsing",
    "plan_dcp",
    "plan_safetensors",
    "plan_safetensors_folder",
    "plan_torch_save",
    "plan_zip",
    "rank_slice",
    "read_archive",
    "read_as",
    "regroup",
    "rename_parameters",
    "replicated",
    "require_own_names",
    "require_rules",
    "rounds_to",
    "row_major_strides",
    "running_config",
    "running_model",
    "separate_rank_state",
    "settings_of",
    "shared_step",
    "side_json",
    "some",
    "split_master",
    "stages",
    "step_count",
    "step_tensor",
    "subclass_of",
    "torch_save_name",
    "tree_from_checkpoint",
    "trees",
    "unread_entries",
    "unused_options",
    "with_masters",
    "with_param_names",
    "with_rank_state",
    "with_saved_settings",
    "with_schema",
    "with_side_files",
    "with_side_json",
    "with_tied_head",
]
