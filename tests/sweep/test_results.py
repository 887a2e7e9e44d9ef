"""A folder of results is replaced as a whole, and the commands' frame survives what goes wrong around it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from jaxsweep import results
from jaxsweep.errors import InputError
from jaxsweep.results import LEDGER, ResultFolder, ResultKind

KIND = ResultKind("report", ("old.txt",))


def save(folder, files, kind=KIND, subject="", **options):
    with (ResultFolder(folder, **options) if options else ResultFolder.of(folder)).replacing(
        kind, subject
    ) as to:
        for name, text in files.items():
            (to / name).parent.mkdir(exist_ok=True)
            (to / name).write_text(text)


def held(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != LEDGER)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


def test_earlier_results_go_and_all_else_stays(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    save(tmp_path, {"other.txt": "0"}, ResultKind("other"))
    save(tmp_path, {"a.txt": "1", "sub/b.txt": "1"})
    save(tmp_path, {"a.txt": "2"}, subject="x")
    assert not (tmp_path / "sub").exists()
    save(tmp_path, {"c.txt": "2"}, subject="x")
    assert held(tmp_path) == {"notes.txt": "mine", "other.txt": "0", "a.txt": "2", "c.txt": "2"}


def test_a_failure_leaves_the_earlier_results(tmp_path):
    save(tmp_path, {"a.txt": "1"})
    with pytest.raises(TypeError):
        save(tmp_path, {"a.txt": "2", "b.txt": None})
    assert held(tmp_path) == {"a.txt": "1"}


def test_ctrl_c_waits_until_the_swap_is_whole(tmp_path, monkeypatch):
    save(tmp_path, {"a.txt": "1"})
    monkeypatch.setattr(results, "_digest", lambda path, real=results._digest: (interrupt(), real(path))[1])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt():
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, {"b.txt": "2"})
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert held(tmp_path) == {"b.txt": "2"}


def test_a_file_edited_during_long_work_costs_neither_it_nor_the_work(tmp_path):
    save(tmp_path, {"a.txt": "1"})
    (folder := ResultFolder(tmp_path)).reserve(KIND)
    (tmp_path / "a.txt").write_text("edited")
    with pytest.raises(InputError, match=r"a\.txt has been changed.*new results are in .*unsaved"):
        save(folder, {"a.txt": "2"})
    assert sorted(held(tmp_path).values()) == ["2", "edited"]


def test_force_replaces_inputs_but_never_just_deletes_one(tmp_path):
    save(tmp_path, {"a.txt": "1", "sub/b.txt": "1"})
    (tmp_path / "old.txt").write_text("from before the ledger")
    inputs = [tmp_path / "a.txt", tmp_path / "sub"]
    with pytest.raises(InputError, match=r"a\.txt is an input of this command \(and 2 more"):
        save(tmp_path, {"a.txt": "2"}, inputs=inputs)
    save(tmp_path, {"a.txt": "2"}, inputs=inputs, force=True)
    assert held(tmp_path) == {"a.txt": "2", "sub/b.txt": "1"}


def test_a_ledger_vouches_for_nothing_outside_or_when_damaged(tmp_path):
    save(tmp_path, {"a.txt": "1"})
    ledger = json.loads((tmp_path / LEDGER).read_text())
    (inner := tmp_path / "inner").mkdir()
    (inner / LEDGER).write_text(json.dumps(ledger | {"files": {"../a.txt": ledger["files"]["a.txt"]}}))
    save(inner, {"b.txt": "1"}, force=True)
    assert (tmp_path / "a.txt").exists()
    (inner / LEDGER).write_text('{"version": 1, "fi')
    with pytest.raises(InputError, match="not recorded"):
        save(inner, {"b.txt": "2"})


def test_a_truncated_entry_of_the_compile_cache_is_compiled_again(tmp_path):
    script = (
        "from jaxsweep.ui.cli import _use_compile_cache; _use_compile_cache()\n"
        "import jax, pathlib, sys\n"
        "assert jax.jit(lambda x: x + 1)(1) == 2\n"
        "[entry] = pathlib.Path(sys.argv[1]).glob('*lambda*-cache')\n"
        "entry.write_bytes(entry.read_bytes()[:20]); jax.clear_caches()\n"
        "assert jax.jit(lambda x: x + 1)(1) == 2 and entry.stat().st_size > 20"
    )
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    environment.pop("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", None)
    done = subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
