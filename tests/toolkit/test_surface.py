"""The toolkit is kept for good, so a change to it must be deliberate, and documented."""

import inspect
import re
from operator import attrgetter

import attrs
import pytest

from ckptreg import hookspecs, toolkit as kit
from tests.docs.pages import Page

FIRST_RELEASE = """
    DCP_FILES SAFETENSORS_DTYPES SAFETENSORS_FILES Abilities Architecture Box CallbackFile
    Checkpoint Checksum CkptregError Comparison Confidence Config Cut DType DamagedError DcpContents
    Envelope FileSum Flat FlatUnit Foreign Fuse Global Layout Location Match NotFoundError Note
    Operation Optimizer OptionError Pad Parameter Plan PlannedFile RankFiles Reader Rotary Row Rule
    Schema Segment Shard Size Source Split Target Tensor TreeReadOptions TreeWriteOptions
    UnsupportedError Weight Writer ZipArchive architecture_rules as_dtype by_key
    checkpoint_from_tree chunk config_file cut_optimizer dump_pickle find_rank_files
    find_safetensors find_save hookimpl is_safetensors is_torch_save join_slices load_dcp
    load_param_names load_pickle load_rules load_safetensors load_safetensors_folder load_schema
    load_torch_save map_parameters master_of only_one option parse_size parsing plan_dcp
    plan_safetensors plan_safetensors_folder plan_torch_save plan_zip rank_slice replicated
    require_own_names require_rules rounds_to row_major_strides separate_rank_state settings_of
    shared_step side_json some step_count step_tensor subclass_of torch_save_name
    tree_from_checkpoint trees with_masters with_param_names with_rank_state with_schema
    with_side_files with_tied_head
"""
ADDED = """
    ADAMW_DEFAULTS BlockMoment Convention Family Leaf OnlyOn Op Part RankGrid Recurring Role
    RunningModel Stack Trainer TrainerReadOptions TrainerReader TrainerWriteOptions TrainerWriter
    Transpose ask_library blocks cannot_express checkpoint_from_object find_progress
    flatten_optimizer in_convention join_master lazy_file load_weight_files local_config main_dtype
    match_globs name_positions name_shared_positions needs_extra object_from_checkpoint read_archive
    read_as regroup rename_parameters running_config running_model split_master stages
    unread_entries unused_options with_saved_settings with_side_json
"""
EXPORTS = FIRST_RELEASE + ADDED
TREES = "Path children dotted get has_structure like map_leaves merged replaced same tensors walk"
REFERENCE, CONTRACT = Page.named("toolkit.md"), Page.named("contract.md")
TRAINERS = Page.named("adding-a-trainer.md")
ENTRIES = [
    entry
    for cell in re.findall(r"^\| (`.*?) \| ", REFERENCE.prose, re.M)
    for entry in re.findall(r"`([\w.]+)(\(.*?\))?`", cell)
]


def test_the_exports_are_pinned():
    assert sorted(kit.__all__) == sorted(EXPORTS.split())
    assert sorted(kit.trees.__all__) == sorted(TREES.split())


def test_every_export_is_documented():
    named = set(re.findall(r"`([\w.]+)", REFERENCE.prose + TRAINERS.prose))
    named |= {name.partition(".")[0] for name in named}
    assert not {*kit.__all__, *(f"trees.{name}" for name in kit.trees.__all__)} - named


def test_every_function_has_its_signature():
    functions = {name for name in kit.__all__ if inspect.isfunction(getattr(kit, name))}
    functions -= set(re.findall(r"^\| `(\w+)\(", TRAINERS.prose, re.M))
    assert not functions - {name for name, signature in ENTRIES if signature}


def test_what_is_documented_exists_with_those_arguments():
    for name, signature in ENTRIES:
        found = attrgetter(name)(kit)
        if signature:
            arguments = [each for each in inspect.signature(found).parameters if each != "self"]
            assert f"({', '.join(arguments)})" == signature, name


@pytest.mark.parametrize("kind", [kit.Reader, kit.Writer, kit.Abilities, kit.Target, kit.Plan])
def test_every_member_of_the_contract_is_documented(kind):
    members = attrs.fields_dict(kind) if attrs.has(kind) else {*vars(kind), *kind.__annotations__}
    rows = set(re.findall(r"^\| `(\w+)", CONTRACT.prose, re.M))
    assert not {name for name in members if name[0] != "_"} - rows


def test_every_hook_is_documented():
    hooks = {name for name in vars(hookspecs) if name.startswith("ckptreg_")}
    assert set(re.findall(r"^\| `(ckptreg_\w+)", CONTRACT.prose, re.M)) == hooks
