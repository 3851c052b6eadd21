"""Pins the public names and signatures, which every later release must keep.

After adding a name or an optional parameter, run `python -m tests.test_public_api`. It adds the
new lines to tests/public_api.txt. A signature's older lines stay, since their calls must work.
"""

from pathlib import Path

import pytest

from tests.support.public_api import binds_alike, broken, describe

PINNED = Path(__file__).with_name("public_api.txt")


def test_no_public_name_or_signature_has_changed():
    assert broken(PINNED.read_text().splitlines()) == []


def test_every_public_name_is_pinned():
    assert sorted(set(describe()) - set(PINNED.read_text().splitlines())) == []


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, b=1, *, c=None)", True),
        ("(a, b=1, d=0, *, c=None)", True),
        ("(a=0, b=1, *, d=0, c=None)", True),
        ("(a, b=1, c=None)", True),
        ("(a, d=0, b=1, *, c=None)", False),
        ("(a, b=1, *, c=None, d)", False),
        ("(a, b=True, *, c=None)", False),
        ("(a, b, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(x, b=1, *, c=None)", False),
        ("(a, b=1)", False),
    ],
)
def test_a_signature_may_only_gain_what_old_calls_do_not_notice(new, is_compatible):
    assert binds_alike("(a, b=1, *, c=None)", new) == is_compatible


def test_a_lost_name_parameter_or_base_is_reported():
    lost = [
        "storage_core.gone()",
        "storage_core.devices(kind=None)",
        "storage_core.Storage.nbytes(self)",
        "storage_core.Storage.clone",
        "storage_core.BorrowError: KeyError, StorageError",
    ]
    assert broken([*lost, "storage_core.empty(n)"]) == lost


def pin_new_lines():
    """Put each new line after the one that precedes it in the description."""
    lines, position = PINNED.read_text().splitlines(), 0
    for line in describe():
        if line not in lines:
            lines.insert(position, line)
        position = lines.index(line) + 1
    PINNED.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    pin_new_lines()
