"""CI's check that every test file is run."""

import subprocess
import sys

from tests.uncollected import uncollected


def test_files_that_pytest_passes_over_are_named(tmp_path, monkeypatch):
    missed = ["other/test_outside.py", "tests/build/test_skipped.py", "tests/misnamed.py"]
    for name in [*missed, "tests/test_run.py"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("def test_it(): ...\n")
    (tmp_path / "tests/support.py").write_text("VALUE = 1\n")
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    command = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "--rootdir=.", "tests"]
    assert uncollected(subprocess.check_output(command, text=True)) == missed
