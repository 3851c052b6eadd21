#!/usr/bin/env bash
# Runs the device tests and the CUDA benchmark on a GPU, offline. docs/cuda.md has the steps.
set -uo pipefail

usage() {
    cat <<'END'
usage: tests/gpu.sh             test and measure on cuda:0, offline, in under 8 minutes
       tests/gpu.sh --rehearse  the same steps on the simulator, which proves nothing about a GPU
       tests/gpu.sh --prepare   online: download the wheels to carry along

PYTHON names the interpreter (python3), and WHEELS the folder of wheels (build/gpu-wheels).
END
}

cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
wheels=${WHEELS:-build/gpu-wheels}
deadline=465
export PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

prepare() {
    "$python" -m pip download --quiet --dest "$wheels" --only-binary :all: \
        --python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        hatchling setuptools importlib-metadata platformdirs pytest-timeout safetensors &&
        echo "Carry $wheels along with the checkout."
}

# Runs Python for at most $1 seconds, and never past the deadline.
within() {
    local left=$((deadline - SECONDS))
    ((left > 0)) && timeout --verbose --kill-after 5 $((left < $1 ? left : $1)) "$python" "${@:2}"
}

# Installs into a scratch folder, so that neither the machine nor the checkout changes.
add() {
    within 90 -m pip install --quiet --no-index --find-links "$wheels" --no-compile \
        --no-warn-conflicts --target "$(mktemp -d "$scratch/site.XXXX")" "$@"
}

install() {
    if ! compgen -G "$wheels/*.whl" >/dev/null; then
        echo "No wheels in $wheels. Run tests/gpu.sh --prepare on a machine with a network."
        return 1
    fi
    mkdir "$scratch/source"
    cp -r pyproject.toml hatch_build.py README.md storage_core backends "$scratch/source"
    add importlib-metadata platformdirs || return
    add --no-deps pytest-timeout safetensors "$scratch"/source{,/backends/gpu,/backends/cuda} || return
    add --no-deps "$scratch/source/backends/cpu" ||
        echo "WARNING: the cpu plugin did not build, so staging and loading will be slower."
    local sites=("$scratch"/site.*)
    PYTHONPATH=$(IFS=:; echo "${sites[*]}")${PYTHONPATH:+:$PYTHONPATH}
    export PYTHONPATH
}

# Runs a program with the simulator in place if this is a rehearsal.
program() {
    within "$1" -c "
from tests.support import cuda_simulator
cuda_simulator.install_unless_on_gpu()
$2" "${@:3}"
}

devices() {
    program 60 '
import cupy, numpy, storage_core as sc
from storage_core._cli import main
print(f"CuPy {cupy.__version__}, NumPy {numpy.__version__}")
main(["devices"])
raise SystemExit(not sc.backends()["cuda"].available)'
}

# A fault in a kernel ruins its process, so the two suites do not share one.
suite() {
    CI=1 within "$1" -m pytest -q -rfEs --tb=short --maxfail=20 --timeout=60 \
        -p no:cacheprovider "$2"
}

benchmark() {
    program 180 'from tests.benchmarks.__main__ import main; main()' cuda
}

step() {
    echo "== $1 (at $SECONDS s)"
    "${@:2}" && return
    failed+=("$1")
    return 1
}

run() {
    scratch=$(mktemp -d) || return
    trap 'rm -rf "$scratch"' EXIT
    failed=()
    if step install install && step devices devices; then
        step conformance suite 60 tests/test_conformance.py::TestCuda
        step "CUDA tests" suite 180 tests/backends/cuda
        step benchmark benchmark
    fi
    if ((${#failed[@]})); then
        echo "FAILED after $SECONDS s: ${failed[*]}"
        return 1
    fi
    echo "$1 ($SECONDS s)"
}

case "$*" in
"")
    STORAGE_CORE_TEST_GPU=1 run "The tests passed on a GPU. The benchmark lists any missed target."
    ;;
--rehearse)
    STORAGE_CORE_TEST_GPU=0 run "The rehearsal is complete. Nothing ran on a GPU." 2>&1 |
        sed -u 's/^/[simulator, no GPU] /'
    ;;
--prepare) prepare ;;
-h | --help) usage ;;
*)
    usage >&2
    exit 2
    ;;
esac
