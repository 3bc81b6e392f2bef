"""Compiled code fails as Python does, and the process stays usable."""

import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.compiler import pipeline
from flatgrad.ad.compiler.cpu.runtime import cache, toolchain

X = np.array([1.0, 2.0, 3.0])
SCRIPT = "import numpy as np, flatgrad as fg; print(fg.jit(lambda x: np.sum(x * x))(np.arange(4.0)))"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    fg.jit(np.sin)(X)  # loads the runtime, which would be a second entry
    monkeypatch.setenv("FLATGRAD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "libraries"


def run_script(script=SCRIPT):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=100, check=True
    ).stdout


def test_a_bad_index_names_the_line_and_the_member():
    read = fg.jit(lambda x, i: fg.fori_loop(0, i, lambda k, total: total + x[k], 0.0))
    with pytest.raises(IndexError, match=r"test_safety.py:\d+: index 3 is out of bounds for axis 0 with size 3$"):
        read(X, 10**9)
    assert read(X, 3) == 6
    counts = np.full((4, 20_000), 2)
    counts[2, 7] = counts[3, 1] = 4
    with pytest.raises(IndexError, match=r"batch element \(2, 7\)"):
        fg.jit(fg.vmap(fg.vmap(read, (None, 0)), (None, 0)))(X, counts)


def test_a_bad_write_is_refused():
    def write(x, i):
        x[i] = 0
        return x

    with pytest.raises(IndexError, match="index -4"):
        fg.jit(write)(X, np.array([0, -4]))


@pytest.mark.parametrize("members", [(), (50_000,)])
def test_ctrl_c_ends_an_endless_loop(members):
    def count(x):
        return fg.while_loop(lambda y: y != 0, lambda y: y - 1, x)

    f, start = fg.jit(fg.vmap(count) if members else count), np.full(members, 3.0)
    assert not f(start).any()
    start.flat[-1] = 0.5
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        f(start)
    assert not f(np.full(members, 3.0)).any()


def test_saved_values_that_exhaust_memory_suggest_checkpointing(monkeypatch):
    monkeypatch.setenv("FLATGRAD_MEMORY_LIMIT", "2e7")
    f = fg.jit(
        fg.grad(lambda x, n, policy: fg.fori_loop(0, n, lambda i, y: np.sin(y), x, policy).sum()), static_argnums=2
    )
    with pytest.raises(MemoryError, match="Periodic"):
        f(X, 10**15, None)
    assert_same(f(X, 1, None), np.cos(X))
    assert np.isfinite(f(X, 10**6, fg.Periodic(1000))).all()


def test_an_error_on_the_host_reaches_the_caller():
    f = fg.jit(lambda x: fg.debug.callback(lambda y: 1 / int(y), x))
    with pytest.raises(ZeroDivisionError):
        f(0.0)
    assert f(1.0) is None


def test_eight_threads_share_one_function():
    def work(a):
        return fg.fori_loop(0, 300, lambda i, y: np.sin(y) + a, np.ones(200)).sum()

    f, starts = fg.jit(fg.vmap(fg.grad(work))), [np.full(8, k / 10) for k in range(32)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(f, starts))
    np.testing.assert_array_equal(found, [f(a) for a in starts])
    assert f.compilations == 1


def test_a_forked_child_has_threads_of_its_own():
    script = """
import os, numpy as np, flatgrad as fg
f, x = fg.jit(lambda x: np.tanh(x).sum()), np.ones(10**6)
before = f(x)
if not os.fork():
    os._exit(int(f(x) != before))
print(os.wait()[1])
"""
    assert run_script(script) == "0\n"


@pytest.mark.parametrize("busy", ["tracing", "compiling"])
def test_a_child_that_is_forked_while_another_thread_is_busy(busy):
    script = f"""
import os, signal, threading, numpy as np, flatgrad as fg
from flatgrad.ad.compiler.cpu.runtime import toolchain
parent, entered, forked, load = os.getpid(), threading.Event(), threading.Event(), toolchain.load
def pause(stage, result):
    if stage == "{busy}" and os.getpid() == parent:
        entered.set(), forked.wait()
    return result
toolchain.load = lambda *args: pause("compiling", load)(*args)
f = fg.jit(lambda x: pause("tracing", np.sum(x * x)))
threading.Thread(target=f, args=[np.arange(4.0)]).start()
entered.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(int(f(np.arange(4.0)) != 14))
forked.set()
print(os.wait()[1])
"""
    assert run_script(script) == "0\n"


def test_no_text_or_data_reaches_the_source():
    table, text = np.array([0.123456, 7.0, 8.0]), '"); system("x"); /*'

    def f(named):
        fg.debug.check(named[text] > 0, text)
        return {text: named[text] * table}

    jitted = fg.jit(f)
    assert_same([jitted({text: X}), jitted({text: X})], [f({text: X})] * 2)
    assert "system" not in jitted.source({text: X}) and "0.123456" not in jitted.source({text: X})


def test_a_failing_compiler_is_an_error_and_the_next_call_works(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain.tempfile, "tempdir", str(tmp_path))
    f = fg.jit(np.cos)
    for command, message in [
        ("no-such-compiler", "CC names 'no-such-compiler'"),
        ("false", r"failed with status 1 on /\S+program.c"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(toolchain.CompileError, match=message) as caught:
            patch.setenv("CC", command)
            f(X)
    assert "cos" in caught.value.source and not os.listdir(tmp_path)
    assert_same(f(X), np.cos(X))


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_python_alone_leaves_no_compiler_and_no_folder(sent, monkeypatch, tmp_path):
    """The compiler's driver has a child and a temporary file. Both hold a pipe open for as long as they live."""
    (folder := tmp_path / "tmp").mkdir()
    os.mkfifo(pipe := tmp_path / "alive")
    (compiler := tmp_path / "cc").write_text(
        f"#!/bin/sh\nexec 9>{pipe}\nmktemp\nsleep {100 if sent == signal.SIGINT else 0.5} &\necho >&9\nwait\n"
    )
    compiler.chmod(0o700)
    program = f"import {toolchain.__name__} as t; t.load('int x;', t.find_compiler(), meanwhile=print)"
    environment = os.environ | {"CC": str(compiler), "TMPDIR": str(folder)}
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-u", "-c", program], **options) as python, pipe.open("rb", 0) as alive:
        assert alive.read(1) and python.stdout.readline()
        python.send_signal(sent)
        assert select.select([alive], [], [], 30)[0] and not alive.read(1)
    if sent == signal.SIGKILL:
        assert os.listdir(folder)
        monkeypatch.setattr(toolchain.tempfile, "tempdir", str(folder))
        toolchain.load("int x;", toolchain.find_compiler())
    assert not os.listdir(folder)


def test_without_a_compiler_it_warns_once_and_runs_on_numpy(monkeypatch):
    monkeypatch.setattr(toolchain, "find_compiler", lambda: None)
    pipeline._warn_of_no_compiler.cache_clear()
    f = fg.jit(lambda x, k: (fg.fori_loop(0, k, lambda i, y: y * x, x), k + 1))
    with pytest.warns(UserWarning, match="no C compiler") as caught:
        assert_same([f(X, 2), f(X, 0)], [(X**3, 3), (X, 1)])
    assert len(caught) == 1


def test_the_cache_is_private_and_hit_whatever_the_data(empty_cache):
    for table in (X, 2 * X):
        assert_same(fg.jit(lambda x, table=table: x * fg.asarray(table))(X), X * table)
    assert len(list(empty_cache.iterdir())) == 1
    assert empty_cache.stat().st_mode & 0o077 == 0


def test_the_cache_drops_what_was_used_longest_ago(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 250)
    for age, key in enumerate("ab"):
        os.utime(cache.store(key * 64, bytes(100)).path, (age, age))
    assert cache.find("a" * 64)
    cache.store("c" * 64, bytes(100))
    assert [bool(cache.find(key * 64)) for key in "abc"] == [True, False, True]


def test_no_process_depends_on_a_file_that_another_may_replace(empty_cache):
    f = fg.jit(np.tanh)
    f(X)
    (path,) = empty_cache.iterdir()
    before = path.stat().st_ino
    assert cache.store(path.name, path.read_bytes()).path.stat().st_ino == before
    path.write_bytes(b"")  # as NFS treats a removed file
    assert_same(f(X), np.tanh(X))


@pytest.mark.sampled
def test_processes_share_an_empty_cache_and_rebuild_a_damaged_one(empty_cache):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run_script, [SCRIPT] * 3)) == ["14.0\n"] * 3
    for path in empty_cache.iterdir():
        path.write_bytes(path.read_bytes()[:5000])
    assert run_script() == "14.0\n"
    assert all(path.stat().st_size > 5000 for path in empty_cache.iterdir())


@pytest.mark.parametrize("trouble", ["not a folder", "open to others", "full"])
def test_an_unusable_cache_only_costs_time(empty_cache, monkeypatch, trouble):
    empty_cache.mkdir(parents=True)
    if trouble == "not a folder":
        empty_cache.rmdir()
        empty_cache.touch()
    elif trouble == "open to others":
        empty_cache.chmod(0o777)
    else:
        monkeypatch.setattr(cache.Path, "write_bytes", lambda *_: os.write(os.open("/dev/full", os.O_WRONLY), b"x"))
    assert_same(fg.jit(np.exp)(X), np.exp(X))
    assert not list(empty_cache.parent.rglob("*.so"))
