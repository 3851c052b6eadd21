"""The project's checks. Plain `nox` runs lint, types, docs, install, tests and pure.

Arguments after `--` go to the tool: `nox -s tests -- -k guards`, `nox -s bench -- sweep`.
"""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "types", "docs", "install", "tests", "pure"]
nox.options.default_venv_backend = "none"

sys.path.insert(0, str(Path(__file__).with_name("tools")))
import nox_platforms  # noqa: E402 (importing it also adds its sessions)

PYPROJECT = nox.project.load_toml("pyproject.toml")
FOLDERS = [
    ".",
    *sorted(path.parent.as_posix() for path in Path().glob("backends/*/pyproject.toml")),
]
TEST_EXTRAS = {
    ".": ["dask", "hub", "remote", "gguf", "testing"],
    "backends/cuda": ["cuda12"],
    "backends/opencl": ["pocl"],
}
# Each project's folder, with the extras that the tests need.
PROJECTS = {folder: TEST_EXTRAS.get(folder, []) for folder in FOLDERS}
SIDE_BY_SIDE = ["--numprocesses=2", "--dist=loadfile"]
CORE_TESTS = [
    *(
        f"tests/{name}"
        for name in ("base", "objects", "device", "memory", "placement", "copy", "interop")
    ),
    *(f"tests/{name}" for name in ("reliability", "tracing", "compatibility")),
    *(f"tests/ipc/test_{name}.py" for name in ("fork", "pickle")),
    *(f"tests/backends/cuda/test_{name}.py" for name in ("exports", "waits")),
    "tests/test_public_api.py",
]
SHARED_ENVIRONMENT = Path(".nox/dev").resolve()


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, format and the direction of imports."""
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    run(session, "lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Check the types of the core and the plugins."""
    run(session, "mypy", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/."""
    run(session, "mkdocs", "build", "--strict", *session.posargs)


@nox.session
def install(session: nox.Session) -> None:
    """Install in every way that a user may, each time in a new environment."""
    run(session, "pytest", "-m", "install", *SIDE_BY_SIDE, *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the test suite, on the compiled core."""
    run(session, "pytest", *SIDE_BY_SIDE, *session.posargs)


@nox.session
def pure(session: nox.Session) -> None:
    """Run the core's tests again with nothing in it compiled."""
    selection = session.posargs or CORE_TESTS
    run(session, "pytest", *SIDE_BY_SIDE, *selection, STORAGE_CORE_PURE_PYTHON="1")


@nox.session
def soak(session: nox.Session) -> None:
    """Run the tests that take too long for every day."""
    run(session, "pytest", "-m", "soak", "--timeout=0", *session.posargs)


@nox.session
def checkpoints(session: nox.Session) -> None:
    """Test on a real S3 server on loopback, and on what llama.cpp wrote. It needs micromamba."""
    prefix = Path(".nox/programs").resolve()
    if not (prefix / "bin/weed").exists():
        packages = ["--channel=conda-forge", "seaweedfs", "llama.cpp=*=cpu*"]
        session.run("micromamba", "create", "--yes", f"--prefix={prefix}", *packages)
    run(
        session,
        "pytest",
        "-m",
        "programs",
        "tests/checkpoint",
        *session.posargs,
        PROGRAMS=f"{prefix}/bin",
    )


@nox.session
def hip(session: nox.Session) -> None:
    """Compile the kernels for three AMD GPUs. It needs micromamba, and fetches 450 MB of ROCm."""
    rocm = Path(".nox/rocm").resolve()
    if not (rocm / "lib/libhiprtc.so").exists():
        package = ["--channel=conda-forge", "hip-runtime-amd=6.3.3"]
        session.run("micromamba", "create", "--yes", f"--prefix={rocm}", *package)
    run(session, "python", "-m", "tests.backends.rocm.hiprtc", str(rocm))


@nox.session(venv_backend="venv", reuse_venv=True)
def sycl(session: nox.Session) -> None:
    """Test the SYCL plugin with dpnp, on Intel's runtime for processors. It installs 3 GB."""
    tools = ["dpnp", "intel-opencl-rt", "hypothesis", "pytest", "pytest-timeout"]
    session.install("--no-compile", *tools, "--editable=.", "--editable=backends/sycl[dpctl]")
    driver = Path(session.bin).resolve().with_name("lib") / "libintelocl.so"
    env = {"OCL_ICD_FILENAMES": str(driver), "CI": "true"}
    session.run("storage-core", "check", "sycl", env=env)
    session.run("pytest", "tests/backends/sycl", "-m", "sycl", *session.posargs, env=env)


@nox.session
def bench(session: nox.Session) -> None:
    """Time us against NumPy, torch and PyOpenCL. With `-- --chart`, redraw the chart."""
    run(session, "python", "-m", "benchmarks", *session.posargs)


@nox.session(venv_backend="venv")
def wheels(session: nox.Session) -> None:
    """Build the sdist and the wheel of every project into dist/."""
    projects = [nox.project.load_toml(f"{folder}/pyproject.toml") for folder in FOLDERS]
    session.install("build", *(text for p in projects for text in p["build-system"]["requires"]))
    for folder in FOLDERS:
        # Each wheel is built from its sdist, so that it holds no path of this checkout.
        session.run("python", "-m", "build", "--no-isolation", "--outdir=dist", folder)
    version = PYPROJECT["project"]["version"]
    session.log(f'Install with: pip install --find-links dist "storage-core[cpu]=={version}"')


@nox.session
@nox.parametrize(
    ("version", "lowest"),
    [("3.11", True), ("3.12", False), ("3.13", False)],
    ids=["lowest", "3.12", "3.13"],
)
def compat(session: nox.Session, version: str, lowest: bool) -> None:
    """Run the tests on a newer Python, or at the lowest versions that we declare."""
    base = nox_platforms.conda_prefix(session, version, f"python={version}", "pip") / "bin/python"
    tools = session.cache_dir.resolve() / f"compat-{version}" / "bin"
    session.run(base, "-m", "venv", "--clear", tools.parent)
    nox_platforms.copy_checkout(session, version)
    env = {"PATH": os.pathsep.join([str(tools), os.environ["PATH"]]), "CI": "true"}
    if lowest:
        session.run(tools / "pip", "install", *pip_arguments("test", "torch"), *floors())
    else:  # torch takes gigabytes there. Any other part that is missing fails its tests.
        session.run(tools / "pip", "install", *pip_arguments("test"))
        env["LEFT_OUT"] = "accelerate lightning omegaconf torch transformers"
    session.run(tools / "pytest", "-rfEs", *SIDE_BY_SIDE, *session.posargs, env=env)


def run(session: nox.Session, tool: str, *arguments: str, **variables: str) -> None:
    """Run a tool in the one environment that the sessions share, since it takes gigabytes."""
    tools = SHARED_ENVIRONMENT / "bin"
    stamp = SHARED_ENVIRONMENT / "fingerprint"
    if not stamp.exists() or stamp.read_text() != fingerprint():
        session.run(sys.executable, "-m", "venv", SHARED_ENVIRONMENT)
        session.run(tools / "pip", "install", "--quiet", *pip_arguments("dev"))
        stamp.write_text(fingerprint())
    path = os.pathsep.join([str(tools), os.environ["PATH"]])
    session.run(tools / tool, *arguments, env={"PATH": path, **variables})


def fingerprint() -> str:
    """Digest the files that an editable install does not follow: metadata, and what is compiled."""
    patterns = ["pyproject.toml", "backends/*/pyproject.toml", "backends/cpu/**/*.[ch]"]
    paths = sorted(path for pattern in patterns for path in Path().glob(pattern))
    for c_types in sorted(Path("storage_core").rglob("*.pxd")):
        paths += [c_types, c_types.with_suffix(".py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def pip_arguments(*groups: str) -> list[str]:
    """Make pip install some dependency groups, and all our projects as editable."""
    editable = [
        f"--editable={folder}[{','.join(extras)}]" if extras else f"--editable={folder}"
        for folder, extras in PROJECTS.items()
    ]
    # Compiling all of torch, JAX and SciPy takes longer than installing them.
    return ["--no-compile", *editable, *nox.project.dependency_groups(PYPROJECT, *groups)]


def floors() -> Iterator[str]:
    """Pin each requirement of our projects to the lowest version that it admits."""
    for folder, extras in PROJECTS.items():
        project = nox.project.load_toml(f"{folder}/pyproject.toml")["project"]
        optional = [text for extra in extras for text in project["optional-dependencies"][extra]]
        for requirement in project["dependencies"] + optional:
            if floor := re.match(r"(.+?)>=([^,;]+)", requirement):
                yield f"{floor[1]}=={floor[2]}"
