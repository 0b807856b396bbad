"""Faulty and clashing plugins: each is named, and none breaks the rest."""

import sys
import textwrap

import attrs
import pytest

import ckptreg
from ckptreg import toolkit as kit
from ckptreg.errors import PluginError
from ckptreg.registry import registry
from tests.support.corpus import Case

SOUND = Case("full-fsdp1").entry
TEMPLATE = """
from ckptreg import toolkit as kit

CKPTREG_API = {api}

class Reader(kit.Reader):
    name = {format!r}

    def detect(self, location):
        return {detect}

    def read(self, location, options):
        half = kit.Tensor.from_bytes(b"ab", "uint8", (2,))
        return {read}

class Writer(kit.Writer):
    name = {format!r}

    def plan(self, checkpoint, target):
        return {plan}

@kit.hookimpl
def ckptreg_readers():
    return [Reader()]

@kit.hookimpl
def ckptreg_writers():
    return [Writer()]

{rest}
"""
DEFAULTS = {
    "api": 1,
    "format": "mine",
    "detect": "None",
    "read": "kit.Checkpoint({'w': half})",
    "plan": "kit.Plan([kit.PlannedFile('data', [b'mine'])])",
    "rest": "",
}
CLAIMS = "kit.Match(kit.Confidence.DIALECT, 'it claims all')"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution as pip does, so that it is found by its entry point."""
    (site := tmp_path / "site").mkdir()
    modules = []

    def install(plugin, **parts):
        modules.append(module := f"{plugin}_module")
        (site / f"{module}.py").write_text(TEMPLATE.format(**DEFAULTS | parts))
        (info := site / f"{plugin}_dist-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {plugin}-dist\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[ckptreg]\n{plugin} = {module}\n")
        monkeypatch.syspath_prepend(site)
        registry.cache_clear()

    yield install
    for module in modules:
        sys.modules.pop(module, None)
    registry.cache_clear()


def assert_refused(result, *parts):
    assert result.code == 2, result
    line = result.err.splitlines()[-1]
    assert line.startswith("error: ")
    assert all(part in line for part in parts), line


BAD_OPTIONS = """
    import attrs

    @attrs.frozen
    class Options:
        level: "Undefined" = None

    Reader.Options = Options
"""
BROKEN = {
    "import": ({"rest": "import no_such_library"}, "No module named 'no_such_library'"),
    "syntax": ({"rest": "def ("}, "SyntaxError"),
    "exit": ({"rest": "raise SystemExit(3)"}, "SystemExit: 3"),
    "newer": ({"api": 3}, "needs plugin API 3; this ckptreg has 2"),
    "version": ({"api": "'1.0'"}, "CKPTREG_API is '1.0'"),
    "no hook": ({"rest": "del ckptreg_readers, ckptreg_writers"}, "no hook"),
    "typo": ({"rest": "ckptreg_reader = kit.hookimpl(lambda: [])"}, "'ckptreg_reader'"),
    "class": ({"rest": "ckptreg_writers = kit.hookimpl(lambda: [Writer])"}, "not an instance"),
    "nameless": ({"rest": "del Writer.name"}, "Writer has no name"),
    "abilities": ({"rest": "Writer.abilities = {}"}, "Writer.abilities"),
    "options": ({"rest": textwrap.dedent(BAD_OPTIONS)}, "'Undefined' is not defined"),
    "twice": ({"rest": "ckptreg_writers = kit.hookimpl(lambda: [Writer(), Writer()])"}, "twice"),
}


@pytest.mark.parametrize(("parts", "cause"), BROKEN.values(), ids=BROKEN)
@pytest.mark.slow
def test_a_broken_plugin_is_listed_and_breaks_nothing_else(parts, cause, install, cli, tmp_path):
    bundled = set(ckptreg.formats())
    install("acme", **parts)
    listed = cli("formats", "--json")
    (broken,) = listed.json["broken"]
    assert (listed.code, broken["plugin"], broken["distribution"]) == (0, "acme", "acme-dist")
    assert cause in broken["error"]
    assert set(listed.json["formats"]) == bundled  # not even its sound half is registered
    assert f"broken plugin: acme of acme-dist: {broken['error']}" in cli("formats").err
    assert cli("inspect", SOUND).code == 0
    assert_refused(cli("convert", SOUND, tmp_path / "out", "--to", "acme"), "acme-dist", cause)


def test_a_format_that_is_unknown_may_be_a_broken_plugins(install, cli, tmp_path):
    install("acme", rest="import no_such_library")
    (file := tmp_path / "data.mine").write_text("something")
    assert_refused(cli("inspect", file), "broken: acme")
    assert_refused(cli("inspect", file, "--from", "mine"), "broken: acme")
    assert_refused(cli("convert", SOUND, tmp_path / "out", "--to", "mine"), "broken: acme")


def test_register_refuses_a_newer_api():
    class Future:
        CKPTREG_API = 3

    with pytest.raises(PluginError, match="Plugin Future needs plugin API 3"):
        ckptreg.register(Future())


def test_a_shared_name_needs_its_distribution(install, cli, tmp_path):
    install("acme", format="dcp")
    assert {"acme-dist:dcp", "ckptreg:dcp"} <= {*cli("formats").out.split()}
    assert "dcp" not in ckptreg.formats()
    out = tmp_path / "out"
    assert_refused(cli("convert", SOUND, out, "--to", "dcp"), "acme-dist:dcp or ckptreg:dcp")
    assert cli("convert", SOUND, out, "--to", "acme-dist:dcp").code == 0
    assert (out / "data").read_bytes() == b"mine"
    assert cli("convert", SOUND, tmp_path / "real", "--to", "ckptreg:dcp", "--verify").code == 0
    assert (tmp_path / "real/.metadata").exists()
    assert cli("convert", SOUND, tmp_path / "other.pt").code == 0


@pytest.mark.parametrize(("second", "choice"), [("yours", "yours"), ("mine", "zenith-dist:mine")])
def test_a_detection_tie_lists_the_candidates(second, choice, install, cli):
    install("acme", detect=CLAIMS)
    install("zenith", detect=CLAIMS, format=second)
    named = "plugin acme of acme-dist", "plugin zenith of zenith-dist", "it claims all"
    assert_refused(cli("inspect", SOUND), *named, f"--from {choice}")
    assert cli("inspect", SOUND, "--from", choice).code == 0


def test_the_surer_reader_wins(install):
    install("acme", detect=CLAIMS)
    assert ckptreg.read(SOUND).origin.format == "mine"


@pytest.mark.parametrize(("detect", "cause"), [("1 / 0", "ZeroDivision"), ("True", "not a Match")])
def test_a_detect_that_fails_is_passed_over(detect, cause, install, cli, tmp_path):
    install("acme", detect=detect)
    result = cli("convert", SOUND, tmp_path / "out.pt", "--strict")
    assert result.code == 0
    assert "plugin acme of acme-dist" in result.err
    assert cause in result.err
    (file := tmp_path / "notes.txt").write_text("something")
    assert_refused(cli("inspect", file), "not a checkpoint", "plugin acme of acme-dist", cause)
    with pytest.raises(kit.NotFoundError, match="absent does not exist"):
        ckptreg.read(tmp_path / "absent")


def joined(*offsets):
    shards = ", ".join(f"kit.Shard(kit.Box(({at},), (2,)), half)" for at in offsets)
    return f"kit.Checkpoint({{'w': kit.Tensor.from_shards('uint8', (6,), [{shards}], 'w')}})"


MISREAD = {
    "hole": (joined(0, 4), "w of shape (6,) is not whole"),
    "overlap": (joined(0, 1, 4), "w of shape (6,) is not whole"),
    "no data": ("kit.Checkpoint({'w': kit.Tensor(half.dtype, (6,))})", "model/w"),
    "a dict": ("{'w': half}", "not a Checkpoint"),
    "no tensor": ("kit.Checkpoint({'w': b'ab'})", "not a named lazy Tensor"),
    "lost tie": ("kit.Checkpoint({'w': half}, aliases={'v': 'w'})", "ties v to w"),
    "crash": ("{}['header']", "KeyError: 'header'"),
}


@pytest.mark.parametrize(("read", "cause"), MISREAD.values(), ids=MISREAD)
def test_a_reader_that_breaks_the_contract_is_named(read, cause, install, cli, tmp_path):
    install("acme", detect=CLAIMS, read=read)
    out = tmp_path / "out"
    assert_refused(cli("convert", SOUND, out, "--to", "dcp"), "plugin acme of acme-dist", cause)
    assert not out.exists()
    assert "plugin acme of acme-dist" in cli("check", SOUND, "--json").out


def callback(write):
    return f"kit.Plan([kit.PlannedFile('a', [b'1']), kit.CallbackFile('sub/b', {write})])"


MISPLANNED = {
    "nothing": ("None", "not a Plan"),
    "no files": ("kit.Plan([])", "its plan has the files []"),
    "outside": ("kit.Plan([kit.PlannedFile('../a', [b'1'])])", "outside the destination: ../a"),
    "segment": ("kit.Plan([kit.PlannedFile('a', ['text'])])", "str"),
    "failing lazy file": ("kit.Plan([kit.lazy_file('a', lambda: 1 / 0)])", "ZeroDivisionError"),
    "lazy segment": ("kit.Plan([kit.lazy_file('a', lambda: ['text'])])", "str"),
    "failing callback": (callback("lambda path: 1 / 0"), "ZeroDivisionError"),
    "idle callback": (callback("lambda path: None"), "made no file"),
}


@pytest.mark.parametrize(("plan", "cause"), MISPLANNED.values(), ids=MISPLANNED)
def test_a_writer_that_breaks_the_contract_is_named(plan, cause, install, cli, tmp_path):
    install("acme", plan=plan)
    out = tmp_path / "out"
    assert_refused(cli("convert", SOUND, out, "--to", "mine"), "plugin acme of acme-dist", cause)
    assert not out.exists()


def test_a_callback_runs_staged_beside_the_planned_files(tmp_path):
    out, seen = tmp_path / "out", []

    def write(path):
        seen.append(out.exists())
        path.write_bytes((path.parents[1] / "data").read_bytes()[::-1])

    @attrs.frozen
    class Plugin(kit.Writer):
        name = "reversed"

        def plan(self, checkpoint, target):
            data = kit.PlannedFile("data", [checkpoint.model["w"]])
            return kit.Plan([data, kit.CallbackFile("sub/back", write)], replaces="data|sub/back")

        @kit.hookimpl
        def ckptreg_writers(self):
            return [self]

    checkpoint = kit.Checkpoint({"w": kit.Tensor.from_bytes(b"abc", "uint8", (3,))})
    remove = ckptreg.register(Plugin())
    try:
        ckptreg.write(checkpoint, out, "reversed", dry_run=True)
        assert not seen
        report = ckptreg.write(checkpoint, out, "reversed")
    finally:
        remove()
    assert seen == [False]
    assert (out / "sub/back").read_bytes() == b"cba"
    assert list(report.files) == ["data", "sub/back"]
    assert "reversed" not in ckptreg.formats()
