"""The wheel, built from the sdist, holds the whole package and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = {"framework": "", "ad": "ad", "layers": "layers", "optim": "optim"}


def python(*arguments, cwd, **variables):
    command = [sys.executable, *arguments]
    run = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr[-3000:]
    return run.stdout


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.slow
def test_the_wheel_installs_and_runs_an_example(tmp_path):
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    python("-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=copy)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert files(ROOT / "tests") == {
            Path(*parts[2:]) for item in archive if item.isfile() and (parts := Path(item.name).parts)[1] == "tests"
        }
    shutil.rmtree(copy)

    offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    python("-m", "pip", "wheel", *offline, sdist, cwd=tmp_path)
    site = tmp_path / "site"
    python("-m", "pip", "install", *offline, "--target", site, *tmp_path.glob("*.whl"), cwd=tmp_path)
    assert files(site / "flatgrad") == {
        package / path for folder, package in PACKAGES.items() for path in files(ROOT / folder)
    }

    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    script = "import runpy, flatgrad; print(flatgrad.__file__); runpy.run_path('export_model.py', run_name='__main__')"
    output = python("-c", script, cwd=examples, PYTHONPATH=str(site))
    assert output.startswith(str(site)) and float(output.split()[-1]) < 1e-10
