"""What is built can be installed and used away from the checkout."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def build(kind, source, folder):
    command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", str(folder)]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    (built,) = folder.iterdir()
    return built


def test_a_wheel_built_from_the_sdist_has_the_whole_package(tmp_path):
    with tarfile.open(build("sdist", ROOT, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    with zipfile.ZipFile(build("wheel", source, tmp_path / "wheel")) as wheel:
        wheel.extractall(tmp_path / "site")

    def files(root):
        found = (path for path in (root / "pmjoint").rglob("*") if path.is_file())
        return {str(path.relative_to(root)) for path in found if "__pycache__" not in path.parts}

    assert files(tmp_path / "site") == files(ROOT) >= {"pmjoint/py.typed", "pmjoint/__init__.pyi"}
    code = "import pmjoint; print(pmjoint.__file__, len(pmjoint.datasets.pbc()[0]))"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path / "site", text=True
    )
    assert printed.split() == [str(tmp_path / "site" / "pmjoint" / "__init__.py"), "1945"]
    version = source.name.removeprefix("pmjoint-")
    assert f"version: {version}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    assert f"## {version}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
