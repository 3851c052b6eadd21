"""Compiles the core's hot modules with Cython, from the same `.py` files that work without it.

`python hatch_compile.py FOLDER` writes what `storage_core/_base/build.py` expects to find in
`storage_core/_compiled`. The build hook runs it in a process of its own. With no C compiler
it exits with `NO_COMPILER`, the one failure that the hook accepts.
"""

import os
import re
import shlex
import shutil
import sys
import sysconfig
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Distribution, Extension
from setuptools.errors import PlatformError

PACKAGE = Path(__file__).resolve().with_name("storage_core")
NO_COMPILER = 77
CORES = os.cpu_count() or 1
# The sources import a stand-in for `cython`, so that they need none to run.
STAND_IN = re.compile(rb"^(from storage_core._base import )cython(, )?", re.MULTILINE)
DIRECTIVES = {
    "language_level": 3,
    # Annotations are for mypy, which knows no `numpy.int64`. C types are in the `.pxd` files.
    "annotation_typing": False,
    # Only public functions need what `inspect` reads, and their modules ask for it in a comment.
    "binding": False,
    "overflowcheck": True,
    # A field that was never set is None, as in a subclass of Tensor that skips `__init__`.
    "nonecheck": True,
    "auto_pickle": False,
}


def sources() -> list[Path]:
    """List each `.pxd` file, and beside it the module that it asks to have compiled."""
    return [
        path.with_suffix(suffix).relative_to(PACKAGE)
        for path in sorted(PACKAGE.rglob("*.pxd"))
        for suffix in (".py", ".pxd")
    ]


def use_real_cython(match: re.Match[bytes]) -> bytes:
    return b"import cython; " + match[1] if match[2] else b"import cython"


def require_c_compiler(work: Path) -> None:
    """Fail at once, and not after Cython has translated everything."""
    command = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    if sys.platform != "win32" and shutil.which(command[0]) is None:
        sys.exit(NO_COMPILER)
    (work / "probe.c").write_text("#include <Python.h>\nvoid *PyInit_probe(void) { return 0; }\n")
    os.chdir(work)
    try:
        build([Extension("probe", ["probe.c"])], "probed")
    except PlatformError:  # How setuptools says that Windows has no Visual C++.
        sys.exit(NO_COMPILER)


def build(extensions: list[Extension], folder: str) -> None:
    distribution = Distribution({"ext_modules": extensions})
    options = {"build_lib": folder, "parallel": str(CORES)}
    distribution.get_option_dict("build_ext").update({k: (__file__, v) for k, v in options.items()})
    distribution.run_command("build_ext")


def compile_into(folder: Path, work: Path) -> None:
    require_c_compiler(work)
    # A copy keeps the checkout clean, and the checksums true if someone edits it meanwhile.
    copy = work / PACKAGE.name
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("_compiled", "__pycache__"))
    names = sources()
    modules = [Path(PACKAGE.name, name) for name in names if name.suffix == ".py"]
    lines = [f"{name.as_posix()} {zlib.crc32((copy / name).read_bytes())}\n" for name in names]
    for path in modules:
        path.write_bytes(STAND_IN.sub(use_real_cython, path.read_bytes()))
    # Most of the time goes to calls into Python, which are shorter with no linkage table.
    flags = [] if sys.platform == "win32" else ["-O2", "-fno-plt", "-g0", "-w"]
    extensions = [
        Extension(".".join(path.with_suffix("").parts), [str(path)], extra_compile_args=flags)
        for path in modules
    ]
    translate: Callable[..., list[Extension]] = cythonize
    translated = translate(extensions, nthreads=CORES, quiet=True, compiler_directives=DIRECTIVES)
    build(translated, "built")
    built = work / "built" / PACKAGE.name
    (built / "sources.txt").write_text("".join(lines), encoding="utf-8")
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(built, folder)


if __name__ == "__main__":
    target, home = Path(sys.argv[1]).resolve(), Path.cwd()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            compile_into(target, Path(scratch))
        finally:
            os.chdir(home)
