"""A new virtual environment, used from a folder where the checkout cannot be imported."""

import os
import shutil
import subprocess
import venv

from tests.support.processes import ROOT

QUICKSTART = ROOT / "docs/examples/quickstart.py"
# A copy needs no kernel, so only a conversion or a gather shows what a driver's compiler does.
CONVERSION = """
import numpy as np
import storage_core as sc

values = np.linspace(-9, 9, 35, dtype="float32").reshape(5, 7)
for device in sc.devices():
    halves = sc.astensor(values, device=device).to(dtype="float16").T.contiguous()
    assert halves.tobytes() == values.astype("float16").T.tobytes(), device
"""
ASK_FOR_OPENCL = """
import storage_core as sc

try:
    sc.empty(1, device="opencl")
except sc.DeviceUnavailableError as error:
    print(error)
"""


def run(*command, **options):
    """Run a command, assert that it succeeds, and return what it printed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result.stdout


def commit_everything(folder):
    """Make `folder` a git repository with one commit, and return that commit."""
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    run("git", *identity, "commit", "--allow-empty", "--no-gpg-sign", "-m", "Test", cwd=folder)
    return run("git", "rev-parse", "HEAD", cwd=folder).strip()


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.tools = folder / "venv/bin"
        self.variables = {**os.environ, "PIP_CACHE_DIR": str(folder / "pip-cache")}
        self.variables.pop("PYTHONPATH", None)
        # Compiling the core takes half a minute, so only the tests about that do it.
        self.variables["STORAGE_CORE_PURE_PYTHON"] = "1"
        venv.create(folder / "venv", symlinks=True, with_pip=True)
        # With the machine's OpenCL drivers hidden, a device can only come from what was installed.
        (folder / "no-drivers").mkdir()
        self.variables["OCL_ICD_VENDORS"] = str(folder / "no-drivers")

    def run(self, tool, *arguments):
        return run(self.tools / tool, *arguments, cwd=self.folder, env=self.variables)

    def install(self, *arguments):
        return self.run("pip", "install", "--no-compile", *arguments)

    def uninstall(self, *names):
        self.run("pip", "uninstall", "--yes", *names)

    def follow_advice_for_opencl(self):
        """Run the command in the message for the missing plugin, as a shell would."""
        command = self.run("python", "-c", ASK_FOR_OPENCL).partition(" Run: ")[2]
        run(command, shell=True, cwd=self.folder, env=self.variables)

    def plugins(self):
        """Return the distributions that `storage-core devices` names, the core aside."""
        report = self.run("storage-core", "devices", "--json")
        kinds = (folder.name for folder in (ROOT / "backends").iterdir())
        return {kind for kind in kinds if f"storage-core-{kind}" in report}

    def run_quickstart(self):
        """Run the main job and a checked conversion, and return the kinds of device they used."""
        self.run("python", "-c", CONVERSION)
        output = self.run("python", shutil.copy(QUICKSTART, self.folder))
        assert output.endswith("bit for bit.\n")
        devices = [line.split()[0] for line in output.splitlines() if " holds " in line]
        return {device.partition(":")[0] for device in devices}
