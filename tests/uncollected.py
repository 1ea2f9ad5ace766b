"""Fail if the repository has a test file that is not in pytest's listing, read from standard input.

CI runs this outside pytest, since a test could itself be passed over.
"""

import re
import subprocess
import sys
from pathlib import Path

_TEST_NAME = re.compile(r"test_.*|.*_test")
_TEST_CODE = re.compile(r"^(def test_|async def test_|class Test[A-Z_])", re.MULTILINE)


def uncollected(listing: str) -> list[str]:
    """Files under the working folder that are named as tests or define some, and are not listed."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py"]
    names = subprocess.check_output(command, text=True).split("\0")
    collected = {line.partition("::")[0] for line in listing.splitlines()}
    return sorted(name for name in set(names) - collected if _is_test(Path(name)))


def _is_test(path: Path) -> bool:
    if not path.is_file():
        return False
    return bool(_TEST_NAME.fullmatch(path.stem) or _TEST_CODE.search(path.read_text("utf-8")))


if __name__ == "__main__":
    listing = sys.stdin.read()
    if missed := uncollected(listing):
        print(listing[-5_000:])  # pytest ends with any errors in collecting
        sys.exit("`make test` collects no test from:\n" + "\n".join(missed))
