"""Builds the C code without Python, and runs it under AddressSanitizer and UBSan."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.parts import missing
from tests.support.processes import ROOT

SOURCES = ROOT / "backends" / "cpu" / "csrc"
DRIVER = Path(__file__).with_name("exercise_kernels.c")
FLAGS = ["-std=gnu11", "-Og", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def run(*command, folder):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def compiler_with_sanitizers(folder):
    compiler = shutil.which("cc")
    (folder / "probe.c").write_text("int main(void) { return 0; }\n")
    if not compiler or run(compiler, *FLAGS, "probe.c", folder=folder).returncode:
        missing("there is no C compiler with AddressSanitizer and UBSan")
    return compiler


def test_kernels_stay_in_bounds_at_odd_sizes_and_alignments(native, tmp_path):
    compiler = compiler_with_sanitizers(tmp_path)

    def build(*arguments):
        result = run(compiler, *FLAGS, "-pthread", f"-I{SOURCES}", *arguments, folder=tmp_path)
        assert result.returncode == 0, result.stderr

    files = [DRIVER, *(file for file in SOURCES.glob("*/*.c") if file.parent.name != "python")]
    with ThreadPoolExecutor() as executor:
        list(executor.map(lambda file: build("-c", file), files))
    build(*tmp_path.glob("*.o"), "-lm", "-o", "exercise")

    result = run(tmp_path / "exercise", folder=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == native.kernel_sets()
