import os
import subprocess
import sys

import pytest

from flatgrad.ad.core import files

SAVES = """
import sys
from pathlib import Path
from flatgrad.ad.core import files
for n in range(150):
    with files.replacing(Path(sys.argv[1])) as (draft,):
        draft.write_text(str(n))
"""


def test_only_the_folders_of_the_dead_are_removed(tmp_path):
    for name in (".saving-abc", ".saving-elsewhere@new", ".saving-elsewhere@old", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "partial").touch()
    os.utime(tmp_path / ".saving-elsewhere@old", (0, 0))
    (tmp_path / ".saving-link").symlink_to(tmp_path / "other")
    with files.scratch(tmp_path, ".saving-") as live, files.scratch(tmp_path, ".saving-"):
        assert live.is_dir()
    assert sorted(os.listdir(tmp_path)) == [".saving-elsewhere@new", ".saving-link", "other"]
    assert os.listdir(tmp_path / "other") == ["partial"]


@pytest.mark.sampled
def test_processes_that_save_side_by_side_never_remove_each_others_folders(tmp_path):
    processes = [subprocess.Popen([sys.executable, "-c", SAVES, tmp_path / name]) for name in "aab"]
    assert [process.wait(100) for process in processes] == [0, 0, 0]
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "149", "b": "149"}


@pytest.mark.parametrize("before", [{}, {"a": "old", "b": "old"}])
def test_files_are_replaced_all_or_none(before, monkeypatch, tmp_path):
    def replace(draft, target, original=os.replace):
        if (draft.name, target.name) == ("partial", "b"):
            raise KeyboardInterrupt
        original(draft, target)

    for name, text in before.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "a", tmp_path / "b") as drafts:
        for draft in drafts:
            draft.write_text("new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == before
