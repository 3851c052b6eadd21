"""Fails unless the installed core is fit for a release. cibuildwheel runs it on each wheel.

A build goes ahead as pure Python with no compiler, and a build from a checkout writes the
checkout's path into the extras. Both are right for a user, and wrong for an index.
"""

import sys
from importlib.metadata import requires

from storage_core._base.build import DESCRIPTION, IS_COMPILED

problems = [
    f"It requires {text}. Build it from the sdist."
    for text in requires("storage-core") or []
    if "://" in text
]
if not IS_COMPILED:
    problems.append(f"Its core is {DESCRIPTION}.")
if problems:
    sys.exit("\n".join(["This wheel must not be released.", *problems]))
