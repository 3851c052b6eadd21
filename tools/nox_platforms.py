"""The sessions for other systems, processors and Pythons. CI runs none of them.

Each installs what it needs, with micromamba and on Debian with apt.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nox

COMPILED = {"storage_core": ".", "storage_core_cpu": "backends/cpu"}
MINGW = "x86_64-w64-mingw32-gcc"
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout"]
FILE_TOOLS = ["fsspec[http]", "gguf", "psutil", "urllib3"]
CORE_FOLDERS = [
    "base",
    "objects",
    "device",
    "memory",
    "placement",
    "copy",
    "interop",
    "reliability",
    "tracing",
]
PORTABLE_TESTS = [f"tests/{name}" for name in (*CORE_FOLDERS, "backends/cpu", "platforms")]
# Without CI, a test that needs torch, JAX or a driver that is not there is listed as a skip.
PYTEST = ["-m", "pytest", "-rfEs", "-k", "not sanitizers"]


@nox.session(name="python314")
@nox.parametrize(
    "build", ["python=3.14.*=*_cp314", "python-freethreading=3.14"], ids=["gil", "free-threaded"]
)
def newest_python(session: nox.Session, build: str) -> None:
    """Test the core, files and plugins on Python 3.14: compiled, or free-threaded and pure."""
    is_free = "freethreading" in build
    name = "3.14t" if is_free else "3.14"
    apt_install(session, "pocl-opencl-icd")
    python = conda_prefix(session, name, build, "pip") / "bin/python"
    copy_checkout(session, name)
    projects = [".", "backends/cpu", "backends/gpu", "backends/cuda", "backends/opencl"]
    tools, tests = [*TEST_TOOLS, *FILE_TOOLS], [*PORTABLE_TESTS, "tests/ipc"]
    if not is_free:  # The files' tests compare with safetensors, which has no free-threaded wheel.
        tools, tests = [*tools, "safetensors"], [*tests, "tests/checkpoint"]
    pip_install(session, python, *tools, *(f"--editable={folder}" for folder in projects))
    wanted = "not sys._is_gil_enabled()" if is_free else "build.IS_COMPILED"
    program = "import sys, storage_core as sc; from storage_core._base import build; sc.zeros(1)"
    session.run(python, "-c", f"{program}; assert {wanted}")
    for kind in ("cpu", "opencl"):
        session.run(python, "-m", "storage_core", "check", kind)
    # Another library's extension could otherwise bring the GIL back, and hide a race.
    env = {"CI": None, "PYTHON_GIL": "0" if is_free else None}
    session.run(python, *PYTEST, *(session.posargs or tests), env=env)
    if is_free:  # And as users have it, with PyOpenCL bringing the GIL back.
        as_usual = ["-Wignore:The global interpreter lock:RuntimeWarning", "tests/reliability"]
        session.run(python, *PYTEST, *as_usual, env={"CI": None})


@nox.session
def windows(session: nox.Session) -> None:
    """Build the cpu plugin with mingw, and test it, the core and files under Wine."""
    apt_install(session, "gcc-mingw-w64-x86-64-win32", "wine", "wine64")
    # From 3.12 on, Python's `platform` module makes a call that Wine 8 aborts on.
    prefix = conda_prefix(session, "windows", "--platform=win-64", "python=3.11")
    site = prefix / "Lib/site-packages"
    copy_checkout(session, "windows")
    wheels = ["--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:"]
    into_site = [f"--target={site}", "--upgrade"]
    core = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    # pip reads markers for the system that it runs on, so it leaves out pytest's colorama.
    tools = [*core, *TEST_TOOLS, *FILE_TOOLS, "safetensors", "colorama"]
    pip_install(session, sys.executable, *into_site, *wheels, *tools)
    pure = ["--no-deps", ".", "./backends/gpu", "./backends/cuda"]
    pip_install(session, sys.executable, *into_site, *pure, STORAGE_CORE_PURE_PYTHON="1")
    install_cpu_plugin_for_windows(session, prefix, site)
    library = "bcryptprimitives"
    session.run(MINGW, "-shared", f"tests/platforms/{library}.c", f"-o{prefix}/{library}.dll")

    env = {
        "WINEPREFIX": str(prefix.with_name("wine")),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b",  # Wine's own C library lacks what NumPy calls.
        "CI": None,
    }
    # Python starts under Wine only if its standard streams are pipes.
    piped = ["bash", "-o", "pipefail", "-c", 'true | wine "$@" 2>&1 | cat', "-"]
    python = [*piped, str(prefix / "python.exe")]
    session.run(*python, "-m", "storage_core", "check", "cpu", env=env)
    session.run(
        *python, *PYTEST, *(session.posargs or [*PORTABLE_TESTS, "tests/checkpoint"]), env=env
    )


def install_cpu_plugin_for_windows(session: nox.Session, prefix: Path, site: Path) -> None:
    """Do the work of its `setup.py`, since setuptools cannot build for another system."""
    source, package = Path("backends/cpu"), site / "storage_core_cpu"
    shutil.copytree(source / package.name, package, dirs_exist_ok=True)
    session.run(
        MINGW,
        *("-shared", "-std=gnu11", "-O3", "-Wall", "-Werror", "-Wa,-muse-unaligned-vector-move"),
        *("-DPy_LIMITED_API=0x030B0000", f"-I{source}/csrc", f"-I{prefix}/include"),
        *sorted(source.glob("csrc/*/*.c")),
        *("-static-libgcc", f"-L{prefix}/libs", "-lpython3", f"-o{package}/_native.pyd"),
    )
    project = nox.project.load_toml(source / "pyproject.toml")["project"]
    info = site / f"{package.name}-{project['version']}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    [(group, entries)] = project["entry-points"].items()
    (info / "entry_points.txt").write_text(f"[{group}]\ncpu = {entries['cpu']}\n")


@nox.session
def aarch64(session: nox.Session) -> None:
    """Build the cpu plugin for 64-bit ARM and test it under qemu."""
    apt_install(session, "gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user")
    prefix = conda_prefix(session, "aarch64", "--platform=linux-aarch64", "python=3.12", "pip")

    # With this script as sys.executable, Python's own subprocesses are emulated too.
    python = prefix / "bin/emulated"
    qemu = 'qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "$0"'
    python.write_text(f'#!/bin/sh\nexec {qemu} {shlex.quote(str(prefix / "bin/python"))} "$@"\n')
    python.chmod(0o755)

    compiler = "aarch64-linux-gnu-gcc"
    env = {"CC": compiler, "LDSHARED": f"{compiler} -shared", "CFLAGS": "-Wall -Werror"}
    pip_install(session, python, *TEST_TOOLS, ".", "./backends/cpu", **env)
    session.run(python, "-P", "-m", "storage_core", "check", "cpu")
    # qemu ignores advice on pages, and aborts if a forked child starts a thread.
    # The sanitizers' test would build for the host.
    tests = ["tests/backends/cpu", "-k", "not (huge_pages or forked or sanitizers)", "-rs"]
    session.run(python, "-m", "pytest", *tests, *session.posargs, env={**env, "CI": None})


@nox.session(venv_backend="venv")
def manylinux(session: nox.Session) -> None:
    """Take cibuildwheel's steps for this Python with no container: build, repair and test."""
    session.install("--quiet", "abi3audit", "auditwheel", "build", "cibuildwheel", "patchelf")
    work = Path(session.create_tmp()).resolve()
    shutil.rmtree(work)
    for folder in COMPILED.values():
        session.run("cibuildwheel", "--print-build-identifiers", "--platform=linux", folder)
        session.run("python", "-m", "build", f"--outdir={work}/built", folder, silent=True)
    session.run("auditwheel", "repair", f"--wheel-dir={work}/repaired", *work.glob("built/*.whl"))
    session.run("abi3audit", "--strict", *work.glob("repaired/*-abi3-*.whl"))
    root = Path.cwd()
    session.chdir(work)
    # The core is tested before the plugin is there, as it is under cibuildwheel.
    for name, folder in COMPILED.items():
        settings = nox.project.load_toml(root / folder / "pyproject.toml")["tool"]["cibuildwheel"]
        (wheel,) = work.glob(f"repaired/{name}-*.whl")
        session.install("--quiet", str(wheel), *settings["test-requires"])
        for command in settings["test-command"]:
            session.run(*(word.format(project=root) for word in command.split()))


def conda_prefix(session: nox.Session, name: str, *packages: str) -> Path:
    """Return the folder of a Python from conda-forge, which is downloaded once."""
    prefix = session.cache_dir.resolve() / f"python-{name}"
    if not any(prefix.glob("conda-meta/python-*.json")):
        create = ["micromamba", "create", "--yes", "--quiet", "--channel=conda-forge"]
        session.run(*create, f"--prefix={prefix}", *packages)
    return prefix


def copy_checkout(session: nox.Session, name: str) -> None:
    """Go on in a copy, so that what is built for one Python is not in the way of another."""
    copy = session.cache_dir.resolve() / f"checkout-{name}"
    shutil.rmtree(copy, ignore_errors=True)
    built = (".nox", ".venv", "*cache__", ".*_cache", "_compiled", "*.so", "build", "dist", "site")
    shutil.copytree(".", copy, ignore=shutil.ignore_patterns(*built))
    session.chdir(copy)


def pip_install(session: nox.Session, python: Path | str, *arguments: str, **env: str) -> None:
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "--root-user-action=ignore"]
    session.run(python, *install, *arguments, env=env)


def apt_install(session: nox.Session, *packages: str) -> None:
    """Install Debian packages, which takes root only if some are missing."""
    if subprocess.run(["dpkg", "--status", *packages], capture_output=True).returncode:
        session.run("apt-get", "update", "-qq")
        install = ["apt-get", "install", "-qq", "--no-install-recommends", *packages]
        session.run(*install, env={"DEBIAN_FRONTEND": "noninteractive"})
