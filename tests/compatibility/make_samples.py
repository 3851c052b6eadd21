"""How samples/ was made, by the first release. It stays as it is, so this refuses to overwrite it.

git worktree add ../release 5a55cf7
python -m tests.compatibility.make_samples ../release NEW_FOLDER
"""

import argparse
import inspect
import json
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "5a55cf7"
PROTOCOLS = (2, 4, 5)


def write_samples(checkout, folder):
    # Imported only now that the checkout is first on the path.
    import storage_core as sc
    from tests.compatibility import originals
    from tests.support import public_api

    assert Path(sc.__file__).is_relative_to(checkout), f"{sc.__file__} is not the release"
    (folder / "public_api.txt").write_text("\n".join(public_api.describe()) + "\n")

    named = {path: value for path, value in public_api.exported().items() if callable(value)}
    members = {
        f"{path}.{name}": member
        for path, value in named.items()
        if public_api.has_own_members(value)
        for name, member in public_api.members(value).items()
        if inspect.isroutine(member) or isinstance(member, property)
    }
    documented = [path for path, value in (named | members).items() if value.__doc__]
    (folder / "documented.txt").write_text("\n".join(documented) + "\n")

    methods = {path: value for path, value in members.items() if inspect.isfunction(value)}
    groups = {"name": named, "method": methods, "instance": originals.instances()}
    # Latin-1 maps bytes to characters one to one, so the names in a pickle stay searchable.
    records = [
        json.dumps([group, label, pickle.dumps(value, protocol).decode("latin-1")])
        for group, values in groups.items()
        for label, value in values.items()
        for protocol in PROTOCOLS
    ]
    (folder / "pickles.jsonl").write_text("\n".join(records) + "\n")

    tensors = {name: sc.astensor(array) for name, array in originals.arrays().items()}
    sc.save(folder / "every_dtype.safetensors", tensors, metadata={"made by": RELEASE})
    sc.save(folder / "nothing.safetensors", {})

    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-B", "-m", "storage_core", "new-backend", "npu"]
        subprocess.run([*command, "--dir", scratch], cwd=checkout, check=True)
        written = Path(scratch, "storage-core-npu", "storage_core_npu", "__init__.py")
        shutil.copy(written, folder / "new_backend.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)
    if not commit.startswith(RELEASE):
        parser.error(f"{checkout} is at {commit[:7]}, not {RELEASE}")
    arguments.folder.mkdir()
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(checkout))
    write_samples(checkout, arguments.folder)


if __name__ == "__main__":
    main()
