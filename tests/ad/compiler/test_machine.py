"""The limits of containers and cluster jobs, and other builds of the libraries that we call."""

import ctypes
import ctypes.util
import os
import subprocess
import sys

import numpy as np
import pytest
from oracles import assert_same

import flatgrad as fg
from flatgrad.ad.compiler.cpu.runtime import executable, machine, toolchain
from flatgrad.ad.compiler.render import products

VERSION_2 = {
    "cgroup": "0::/jobs/7/step\n",
    "cpu.max": "max 100000",
    "jobs/7/cpu.max": "250000 100000",
    "jobs/memory.max": "4000",
    "jobs/7/memory.max": "8000",
    "jobs/7/step/memory.max": "max",
}
VERSION_1 = {
    "cgroup": "5:cpu,cpuacct:/docker/7\n4:memory:/jobs/7\n1:name=systemd:/\n",
    "cpu,cpuacct/docker/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/docker/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/jobs/7/memory.limit_in_bytes": "4000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_the_tightest_limit_of_nested_groups_holds(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(machine, "PROCESS", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "cores", lambda: set(range(64)))
    assert (machine.thread_count(), machine.memory_limit()) == (3, 3000)


@pytest.mark.skipif(sys.platform != "linux" or not ctypes.util.find_library("gomp"), reason="needs GNU OpenMP")
def test_threads_do_not_inherit_the_core_that_openmp_binds_the_caller_to():
    script = """
import ctypes, os, time, numpy as np, flatgrad as fg
cores = os.sched_getaffinity(0)
ctypes.CDLL("libgomp.so.1")
assert len(os.sched_getaffinity(0)) == 1
before = set(os.listdir("/proc/self/task"))
fg.jit(lambda x: np.tanh(x).sum())(np.ones(10**6))
helpers = set(os.listdir("/proc/self/task")) - before
assert helpers
while any(os.sched_getaffinity(int(thread)) != cores for thread in helpers):
    time.sleep(0.01)
"""
    settings = {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, timeout=60, check=True)


def test_a_blas_with_64_bit_integers(monkeypatch):
    source = """
void gemm(char *ta, char *tb, long *m, long *n, long *k, double *alpha, double *a, long *lda, double *b, long *ldb,
          double *beta, double *c, long *ldc) {
  for (long i = 0; i < *m; i++)
    for (long j = 0; j < *n; j++) {
      c[i + j * *ldc] = 1000;
      for (long p = 0; p < *k; p++) c[i + j * *ldc] += a[i + p * *lda] * b[p + j * *ldb];
    }
}"""
    gemm = ctypes.cast(toolchain.load(source, toolchain.find_compiler()).gemm, ctypes.c_void_p).value
    table = np.array([0, gemm], np.uint64)
    monkeypatch.setattr(executable.foreign, "blas", lambda: table)
    monkeypatch.setattr(products, "BLAS_FROM", 1)
    monkeypatch.setattr(products, "BLAS_TOO", 1)
    a, b = np.arange(30.0).reshape(5, 6), np.arange(42.0).reshape(6, 7)
    assert_same(fg.jit(np.matmul)(a, b), a @ b + 1000)
