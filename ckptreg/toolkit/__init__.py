"""All that a plugin may import. docs/reference/toolkit.md describes each name."""

from typing import TYPE_CHECKING

from ckptreg.exports import lazy_exports

if TYPE_CHECKING:
    from ckptreg.checkpoint import (
        Checkpoint as Checkpoint,
        Comparison as Comparison,
        Envelope as Envelope,
        FileSum as FileSum,
        Flat as Flat,
        Foreign as Foreign,
        Global as Global,
        Optimizer as Optimizer,
        Role as Role,
        Size as Size,
        step_count as step_count,
        step_tensor as step_tensor,
    )
    from ckptreg.checkpoint.adam import ADAMW_DEFAULTS as ADAMW_DEFAULTS
    from ckptreg.checkpoint.block_moments import BlockMoment as BlockMoment
    from ckptreg.checkpoint.foreign import settings_of as settings_of
    from ckptreg.checkpoint.globs import match_globs as match_globs
    from ckptreg.checkpoint.progress import find_progress as find_progress
    from ckptreg.checkpoint.renaming import rename_parameters as rename_parameters
    from ckptreg.checkpoint.saved_settings import with_saved_settings as with_saved_settings
    from ckptreg.checkpoint.unread import unread_entries as unread_entries
    from ckptreg.containers.dcp import (
        DCP_FILES as DCP_FILES,
        DcpContents as DcpContents,
        load_dcp as load_dcp,
    )
    from ckptreg.containers.dcp_writer import plan_dcp as plan_dcp
    from ckptreg.containers.faults import parsing as parsing
    from ckptreg.containers.pickler import Recurring as Recurring, dump_pickle as dump_pickle
    from ckptreg.containers.safetensors import (
        SAFETENSORS_DTYPES as SAFETENSORS_DTYPES,
        is_safetensors as is_safetensors,
        load_safetensors as load_safetensors,
        plan_safetensors as plan_safetensors,
    )
    from ckptreg.containers.torch_pickle import subclass_of as subclass_of
    from ckptreg.containers.torch_save import (
        is_torch_save as is_torch_save,
        load_torch_save as load_torch_save,
        plan_torch_save as plan_torch_save,
        torch_save_name as torch_save_name,
    )
    from ckptreg.containers.unpickler import load_pickle as load_pickle
    from ckptreg.containers.zip import ZipArchive as ZipArchive, plan_zip as plan_zip
    from ckptreg.contract import (
        Abilities as Abilities,
        Confidence as Confidence,
        Match as Match,
        Reader as Reader,
        Target as Target,
        Writer as Writer,
    )
    from ckptreg.errors import (
        CkptregError as CkptregError,
        DamagedError as DamagedError,
        NotFoundError as NotFoundError,
        OptionError as OptionError,
        UnsupportedError as UnsupportedError,
        some as some,
    )
    from ckptreg.extras import needs_extra as needs_extra
    from ckptreg.hookspecs import hookimpl as hookimpl
    from ckptreg.layout import (
        Cut as Cut,
        Layout as Layout,
        OnlyOn as OnlyOn,
        Rule as Rule,
        Split as Split,
    )
    from ckptreg.models import blocks as blocks
    from ckptreg.models.architecture import Architecture as Architecture
    from ckptreg.models.config import (
        Config as Config,
        cannot_express as cannot_express,
        side_json as side_json,
        with_tied_head as with_tied_head,
    )
    from ckptreg.models.family import Convention as Convention, Family as Family
    from ckptreg.models.operations import (
        Fuse as Fuse,
        Operation as Operation,
        Pad as Pad,
        Rotary as Rotary,
        Stack as Stack,
        Transpose as Transpose,
    )
    from ckptreg.models.settings import main_dtype as main_dtype, with_side_json as with_side_json
    from ckptreg.models.tables import Row as Row, Weight as Weight
    from ckptreg.notes import Note as Note
    from ckptreg.options import option as option, unused_options as unused_options
    from ckptreg.pipeline.other_models.asking import ask_library as ask_library
    from ckptreg.plan import (
        CallbackFile as CallbackFile,
        Checksum as Checksum,
        Plan as Plan,
        PlannedFile as PlannedFile,
        Segment as Segment,
        lazy_file as lazy_file,
    )
    from ckptreg.reading.rules import load_rules as load_rules
    from ckptreg.sizes import parse_size as parse_size
    from ckptreg.storage.location import Location as Location
    from ckptreg.tensor import (
        Box as Box,
        DType as DType,
        Leaf as Leaf,
        Op as Op,
        Parameter as Parameter,
        Shard as Shard,
        Source as Source,
        Tensor as Tensor,
        as_dtype as as_dtype,
        chunk as chunk,
        row_major_strides as row_major_strides,
    )
    from ckptreg.tensor.remainders import join_master as join_master, split_master as split_master
    from ckptreg.toolkit import stages as stages, trees as trees
    from ckptreg.toolkit.choosing import find_save as find_save, only_one as only_one
    from ckptreg.toolkit.families import (
        architecture_rules as architecture_rules,
        config_file as config_file,
        in_convention as in_convention,
    )
    from ckptreg.toolkit.flat import (
        FlatUnit as FlatUnit,
        Schema as Schema,
        cut_optimizer as cut_optimizer,
        flatten_optimizer as flatten_optimizer,
        join_slices as join_slices,
        rank_slice as rank_slice,
        with_schema as with_schema,
    )
    from ckptreg.toolkit.masters import (
        master_of as master_of,
        rounds_to as rounds_to,
        shared_step as shared_step,
        with_masters as with_masters,
    )
    from ckptreg.toolkit.nested import read_archive as read_archive, read_as as read_as
    from ckptreg.toolkit.parameters import (
        map_parameters as map_parameters,
        require_rules as require_rules,
    )
    from ckptreg.toolkit.positions import name_positions as name_positions, regroup as regroup
    from ckptreg.toolkit.rank_grid import (
        RankFiles as RankFiles,
        RankGrid as RankGrid,
        find_rank_files as find_rank_files,
        require_own_names as require_own_names,
    )
    from ckptreg.toolkit.ranks import (
        by_key as by_key,
        replicated as replicated,
        separate_rank_state as separate_rank_state,
        with_rank_state as with_rank_state,
    )
    from ckptreg.toolkit.running_models import (
        RunningModel as RunningModel,
        local_config as local_config,
        running_config as running_config,
        running_model as running_model,
    )
    from ckptreg.toolkit.safetensors_folders import (
        SAFETENSORS_FILES as SAFETENSORS_FILES,
        find_safetensors as find_safetensors,
        load_safetensors_folder as load_safetensors_folder,
        load_weight_files as load_weight_files,
        plan_safetensors_folder as plan_safetensors_folder,
    )
    from ckptreg.toolkit.saved_object import (
        checkpoint_from_object as checkpoint_from_object,
        object_from_checkpoint as object_from_checkpoint,
    )
    from ckptreg.toolkit.saved_tree import (
        TreeReadOptions as TreeReadOptions,
        TreeWriteOptions as TreeWriteOptions,
        checkpoint_from_tree as checkpoint_from_tree,
        load_param_names as load_param_names,
        tree_from_checkpoint as tree_from_checkpoint,
        with_param_names as with_param_names,
    )
    from ckptreg.toolkit.schema_file import load_schema as load_schema
    from ckptreg.toolkit.shared_optimizer import name_shared_positions as name_shared_positions
    from ckptreg.toolkit.side_files import with_side_files as with_side_files
    from ckptreg.toolkit.trainer_table import Part as Part, Trainer as Trainer
    from ckptreg.toolkit.trainers.reader import (
        TrainerReader as TrainerReader,
        TrainerReadOptions as TrainerReadOptions,
    )
    from ckptreg.toolkit.trainers.writer import (
        TrainerWriteOptions as TrainerWriteOptions,
        TrainerWriter as TrainerWriter,
    )

_HOMES = {
    "checkpoint": (
        "Checkpoint Comparison Envelope FileSum Flat Foreign Global Optimizer Role Size "
        "step_count step_tensor"
    ),
    "checkpoint.adam": "ADAMW_DEFAULTS",
    "checkpoint.block_moments": "BlockMoment",
    "checkpoint.foreign": "settings_of",
    "checkpoint.globs": "match_globs",
    "checkpoint.progress": "find_progress",
    "checkpoint.renaming": "rename_parameters",
    "checkpoint.saved_settings": "with_saved_settings",
    "checkpoint.unread": "unread_entries",
    "containers.dcp": "DCP_FILES DcpContents load_dcp",
    "containers.dcp_writer": "plan_dcp",
    "containers.faults": "parsing",
    "containers.pickler": "Recurring dump_pickle",
    "containers.safetensors": "SAFETENSORS_DTYPES is_safetensors load_safetensors plan_safetensors",
    "containers.torch_pickle": "subclass_of",
    "containers.torch_save": "is_torch_save load_torch_save plan_torch_save torch_save_name",
    "containers.unpickler": "load_pickle",
    "containers.zip": "ZipArchive plan_zip",
    "contract": "Abilities Confidence Match Reader Target Writer",
    "errors": "CkptregError DamagedError NotFoundError OptionError UnsupportedError some",
    "extras": "needs_extra",
    "hookspecs": "hookimpl",
    "layout": "Cut Layout OnlyOn Rule Split",
    "models.blocks": "",
    "models.architecture": "Architecture",
    "models.config": "Config cannot_express side_json with_tied_head",
    "models.family": "Convention Family",
    "models.operations": "Fuse Operation Pad Rotary Stack Transpose",
    "models.settings": "main_dtype with_side_json",
    "models.tables": "Row Weight",
    "notes": "Note",
    "options": "option unused_options",
    "pipeline.other_models.asking": "ask_library",
    "plan": "CallbackFile Checksum Plan PlannedFile Segment lazy_file",
    "reading.rules": "load_rules",
    "sizes": "parse_size",
    "storage.location": "Location",
    "tensor": "Box DType Leaf Op Parameter Shard Source Tensor as_dtype chunk row_major_strides",
    "tensor.remainders": "join_master split_master",
    "toolkit.stages": "",
    "toolkit.trees": "",
    "toolkit.choosing": "find_save only_one",
    "toolkit.families": "architecture_rules config_file in_convention",
    "toolkit.flat": (
        "FlatUnit Schema cut_optimizer flatten_optimizer join_slices rank_slice with_schema"
    ),
    "toolkit.masters": "master_of rounds_to shared_step with_masters",
    "toolkit.nested": "read_archive read_as",
    "toolkit.parameters": "map_parameters require_rules",
    "toolkit.positions": "name_positions regroup",
    "toolkit.rank_grid": "RankFiles RankGrid find_rank_files require_own_names",
    "toolkit.ranks": "by_key replicated separate_rank_state with_rank_state",
    "toolkit.running_models": "RunningModel local_config running_config running_model",
    "toolkit.safetensors_folders": (
        "SAFETENSORS_FILES find_safetensors load_safetensors_folder load_weight_files "
        "plan_safetensors_folder"
    ),
    "toolkit.saved_object": "checkpoint_from_object object_from_checkpoint",
    "toolkit.saved_tree": (
        "TreeReadOptions TreeWriteOptions checkpoint_from_tree load_param_names "
        "tree_from_checkpoint with_param_names"
    ),
    "toolkit.schema_file": "load_schema",
    "toolkit.shared_optimizer": "name_shared_positions",
    "toolkit.side_files": "with_side_files",
    "toolkit.trainer_table": "Part Trainer",
    "toolkit.trainers.reader": "TrainerReader TrainerReadOptions",
    "toolkit.trainers.writer": "TrainerWriteOptions TrainerWriter",
}

if not TYPE_CHECKING:  # a type checker would take these to mean that any name exists
    __all__, __getattr__, __dir__ = lazy_exports(__name__, _HOMES)
