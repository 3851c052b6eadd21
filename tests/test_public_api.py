"""Compares the public names and signatures with their snapshot.

After changing them on purpose, run `python -m tests.test_public_api` and review the difference.
"""

from pathlib import Path

from tests.support.public_api import describe

SNAPSHOT = Path(__file__).with_name("public_api.txt")


def test_the_public_api_matches_its_snapshot():
    assert list(describe()) == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in describe()))
