"""What a killed save leaves behind is removed by the next, and a running save is left alone."""

import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr

import pmjoint as pj
from pmjoint.posterior.replacing import replacing

WRITER = """
import pathlib, sys
from pmjoint.posterior.replacing import replacing
with replacing(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("patients")
    print(flush=True)
    input()
"""


@pytest.fixture(scope="module")
def fit():
    return pj.load(Path(__file__).with_name("saved") / "format_1.nc")


def halfway(path):
    """Another process, in the middle of a save until it is sent a line."""
    command = [sys.executable, "-c", WRITER, str(path)]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert writer.stdout.readline() == "\n"
    return writer


@pytest.mark.parametrize("name", ["fit.nc", "fit[1]" + "x" * 240])
def test_the_next_save_removes_what_a_killed_one_left(fit, tmp_path, name):
    path = tmp_path / name
    path.write_text("old")
    with halfway(path) as writer:
        writer.kill()
    assert path.read_text() == "old"
    assert "patients" in [found.read_text() for found in tmp_path.iterdir()]
    pj.save(fit, path)
    assert list(tmp_path.iterdir()) == [path]
    xr.testing.assert_equal(pj.load(path), fit)


@pytest.mark.parametrize("name", ["fit.nc", "other.nc"])
def test_a_save_that_is_running_in_another_process_finishes(fit, tmp_path, name):
    with halfway(tmp_path / name) as writer:
        pj.save(fit, tmp_path / "fit.nc")
        writer.communicate("\n")
    assert (writer.returncode, (tmp_path / name).read_text()) == (0, "patients")
    assert {found.name for found in tmp_path.iterdir()} == {"fit.nc", name}


def test_a_save_that_is_running_in_this_process_finishes(fit, tmp_path):
    with replacing(tmp_path / "fit.nc") as temporary:
        temporary.write_text("patients")
        pj.save(fit, tmp_path / "fit.nc")
    assert [found.read_text() for found in tmp_path.iterdir()] == ["patients"]


def test_a_missing_folder_is_not_created(fit, tmp_path):
    with pytest.raises(pj.StorageError, match="no folder"):
        pj.save(fit, tmp_path / "missing" / "fit.nc")
    assert not list(tmp_path.iterdir())
