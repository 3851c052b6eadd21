"""The first program that a user runs."""

import re

from tests.packaging.environment import QUICKSTART
from tests.support.processes import run_python


def test_quickstart_uses_on_each_device_what_meta_predicts():
    output = run_python(QUICKSTART.read_text()).stdout
    used = dict(re.findall(r"(\S+) \w+ ([\d,]+) bytes", output))
    predicted = used.pop("meta")

    assert predicted != "0"
    assert set(used.values()) == {predicted}
    assert output.endswith("bit for bit.\n")
