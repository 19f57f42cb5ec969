"""Compiled code comes from the disk when it is exactly right, and is compiled again when it is not."""

import sys
from types import ModuleType

import numba
import pytest
from numba.core import caching

from embedshard.code_cache import fingerprint

CALLER = """
from embedshard.compiled import compiled
import callees
from callees import shift

@compiled
def caller(x):
    return shift(x) * callees.FACTOR
"""
CALLEES = """
from embedshard.compiled import inlined
FACTOR, OFFSET = 2, 1

@inlined
def shift(x):
    return x + OFFSET
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """`start()` gives the function as a new process would have it."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    numba.config.reload_config()
    (tmp_path / "caller.py").write_text(CALLER)

    def start(callees=CALLEES, name="callees"):
        monkeypatch.setitem(sys.modules, "callees", module := ModuleType("callees"))
        exec(callees, vars(module))
        exec(compile(CALLER, tmp_path / "caller.py", "exec"), scope := {"__name__": name})
        return scope["caller"]

    yield start
    monkeypatch.undo()
    numba.config.reload_config()


def outcome(function, x=1):
    """The result, and whether the code came from the disk."""
    return function(x), bool(function.stats.cache_hits)


@pytest.mark.parametrize(
    ("old", "new", "result"), [("x +", "x -", 0), ("2, 1", "2, 5", 12), ("2, 1", "3, 1", 6)]
)
def test_an_upgrade_of_a_callee_or_a_constant_in_another_file_is_noticed(start, old, new, result):
    assert [outcome(start()), outcome(start())] == [(4, False), (4, True)]
    assert outcome(start(CALLEES.replace(old, new))) == (result, False)


def test_code_of_a_module_that_had_another_name_is_compiled_again(start, monkeypatch):
    """A file of optimizers is named after its path, so this happens when its folder is moved."""
    monkeypatch.setitem(sys.modules, "before_the_move", ModuleType("before_the_move"))
    assert outcome(start(name="before_the_move")) == (4, False)
    monkeypatch.delitem(sys.modules, "before_the_move")
    assert outcome(start()) == (4, False)


def test_code_for_another_signature_or_processor_is_never_loaded(start, tmp_path, monkeypatch):
    function = start()
    assert (function(1), function(0.5)) == (4, 3)
    with monkeypatch.context() as patch:
        patch.setattr(type(function.targetctx.codegen()), "magic_tuple", lambda _: ("another", "processor"))
        assert outcome(start()) == (4, False)
    assert outcome(start()) == (4, True)
    files = list(tmp_path.rglob("*.nbc"))
    contents = [file.read_bytes() for file in files]
    for file, content in zip(files, contents[1:] + contents[:1], strict=True):
        file.write_bytes(content)
    assert [outcome(start(), 0.5), outcome(start())] == [(3, False), (4, False)]


def test_a_file_that_is_cut_short_or_cannot_be_written_is_no_error(start, tmp_path):
    start()(1)
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(file.read_bytes()[:100])
    assert [outcome(start()), outcome(start())] == [(4, False), (4, True)]
    file.unlink()
    file.mkdir()
    assert outcome(start()) == (4, False)


def test_no_folder_need_be_writable(start, monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert outcome(start()) == (4, False)


def test_slices_among_the_constants_count():
    """Python 3.14 puts them there."""

    def holding(constant):
        function = lambda: 1  # noqa: E731
        function.__code__ = function.__code__.replace(co_consts=(None, constant))
        return fingerprint(function)

    assert holding(slice(1, None)) == holding(slice(1, None)) != holding(slice(2, None))
