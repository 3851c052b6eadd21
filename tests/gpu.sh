#!/usr/bin/env bash
# Runs the device tests and the CUDA benchmark on a GPU, offline. CONTRIBUTING.md has the steps.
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
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python3}")") || exit
wheels=$(realpath -m "${WHEELS:-build/gpu-wheels}")
deadline=465
export PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 HF_HUB_OFFLINE=1
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# What a GPU machine may lack, or have too old. They are installed without their dependencies.
carried=("ml_dtypes>=0.7" importlib-metadata zipp platformdirs pytest-timeout safetensors
    pyopencl pytools siphash24 typing-extensions gguf)
builders=(hatchling setuptools cython)

# The wheels serve Python 3.12 on the GPU machine, and this Python in a rehearsal.
prepare() {
    local version own download
    own=$("$python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
    for version in $(printf '%s\n' 3.12 "$own" | uniq); do
        download=("$python" -m pip download --quiet --dest "$wheels" --only-binary :all:
            --python-version "$version" --platform manylinux_2_28_x86_64
            --platform manylinux2014_x86_64)
        "${download[@]}" "${builders[@]}" && "${download[@]}" --no-deps "${carried[@]}" || return
    done
    echo "Carry $wheels along with the checkout."
}

# Runs Python for at most $1 seconds, and never past the deadline.
within() {
    local left=$((deadline - SECONDS))
    ((left > 0)) && timeout --verbose --kill-after 5 $((left < $1 ? left : $1)) "$python" "${@:2}"
}

# Installs into a scratch folder, so that neither the machine nor the checkout changes.
add() {
    within 100 -m pip install --quiet --no-index --find-links "$wheels" --no-compile --no-deps \
        --no-warn-conflicts --target "$(mktemp -d "$scratch/site.XXXX")" "$@"
}

install() {
    if ! compgen -G "$wheels/*.whl" >/dev/null; then
        echo "No wheels in $wheels. Run tests/gpu.sh --prepare on a machine with a network."
        return 1
    fi
    mkdir "$scratch/source" "$scratch/run"
    cp -r pyproject.toml hatch_*.py README.md storage_core backends "$scratch/source"
    # Away from the checkout, the tests import the core that is compiled here.
    cp -r pyproject.toml tests benchmarks docs "$scratch/run"
    cd "$scratch/run" || return
    add "$scratch/source/backends/cpu" ||
        echo "WARNING: the cpu plugin did not build, so staging and loading will be slower." &
    add "${carried[@]}" "$scratch"/source/backends/{gpu,cuda,rocm,opencl} &
    local plugins=$!
    if ! add "$scratch/source"; then
        echo "WARNING: the core did not compile in time, so small calls will be slower."
        STORAGE_CORE_PURE_PYTHON=1 add "$scratch/source" || return
    fi
    wait "$plugins" && wait || return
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

# A fault in a kernel ruins its process, so no two suites share one.
suite() {
    CI=${CI-1} within "$1" -m pytest -q -rfEs --tb=short --maxfail=20 --timeout=60 \
        -p no:cacheprovider "${@:2}"
}

opencl() {
    # A container often has NVIDIA's OpenCL library, but not the file that registers it.
    if ! compgen -G "/etc/OpenCL/vendors/*.icd" >/dev/null; then
        mkdir "$scratch/vendors" && echo libnvidia-opencl.so.1 >"$scratch/vendors/nvidia.icd"
        export OCL_ICD_VENDORS=$scratch/vendors
    fi
    if ! within 30 -c '
import pyopencl as cl, storage_core as sc
from tests.support.cuda_simulator import ON_GPU
device = sc.runtime("opencl:0").devices[0] if sc.is_available("opencl") else None
print(device)
raise SystemExit(device is None or (ON_GPU and not device.type & cl.device_type.GPU))'; then
        echo "SKIPPED: the card's driver offers no OpenCL."
        return
    fi
    # The suite skips what needs a second device.
    CI='' suite 70 tests/backends/gpu tests/test_conformance.py::TestOpenCL -k opencl
}

benchmark() {
    program 240 'from benchmarks.__main__ import main; main()' cuda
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
        # The most telling come first, since the deadline may cut the last ones short.
        local cuda=tests/backends/cuda
        local exchange=("$cuda"/test_{with_cupy,with_torch,exports,exchange,waits}.py)
        step kernels suite 60 tests/backends/gpu/test_kernels.py "$cuda/test_kernels.py" \
            -m "" -k "not opencl and not its_own_kernel"
        step exchange suite 60 "${exchange[@]}"
        step conformance suite 60 tests/test_conformance.py::TestCuda
        step "engine and checkpoints" suite 60 -k "cuda and not cuda:1" \
            tests/backends/gpu/test_workloads.py tests/objects/test_writes.py \
            tests/{placement/test_spilling,copy/test_strided}.py tests/checkpoint/test_slices_and_into.py
        step "other CUDA tests" suite 60 "$cuda" "${exchange[@]/#/--ignore=}" \
            --ignore="$cuda"/test_{kernels,nvrtc,simulator}.py
        step OpenCL opencl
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
