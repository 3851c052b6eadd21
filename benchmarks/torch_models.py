"""torch models: generating under a limit, filling a model on meta, and resuming on other ranks.

Each race runs in a process of its own, which has transformers and no earlier peak of memory.
"""

import json
import os
import re
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

import storage_core as sc
import storage_core.torch as sct
from benchmarks.harness import MIB, Job, Timing, measure
from tests.support.parts import SMOLLM, need_checkpoint
from tests.support.processes import run_python

TOKENS = 16
RANKS, MATRICES, SIDE = 2, 32, 2048


def run(report):
    report.section(f"torch, with {SMOLLM}")
    limit = os.path.getsize(need_checkpoint(SMOLLM)) // 3

    timings, peak = apart(generating, limit)
    race(report, f"generate {TOKENS} tokens in a third of the size", timings, 2.5)
    report.figure("  memory beyond the limit", (peak - limit) / MIB, "MiB", at_most=64)

    timings, extra = apart(filling)
    cold = timings.pop("cold")
    race(report, "load_model onto meta", timings, 1.5)
    race(report, "load_model onto meta, cold", timings | {"ours": cold}, 1.5)
    report.figure("  memory beyond the weights", extra / MIB, "MiB", at_most=64)

    race(report, "resume on two ranks, rows to columns", apart(resuming)[0], 1.5)


def race(report, work, timings, target):
    peers = dict(timings)
    report.ratio(work, peers.pop("ours"), peers, target=target)


def apart(function, *arguments):
    """Return the timings and the bytes that `function` measures in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        program = f"""
            import json, pathlib
            from benchmarks.torch_models import {function.__name__} as function
            print(json.dumps(function(pathlib.Path({folder!r}), *{arguments}), default=vars))
        """
        output = run_python(program, timeout=900).stdout
    timings, nbytes = json.loads(output.splitlines()[-1])
    return {name: Timing(**fields) for name, fields in timings.items()}, nbytes


def peak_growth(call):
    """Return what `call` gives, and how far it raises the resident memory of the whole process."""

    def resident(field):
        return int(re.search(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    return call(), resident("VmHWM") - before


def on_meta():
    from accelerate import init_empty_weights
    from transformers import AutoConfig, AutoModelForCausalLM

    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SMOLLM))
    model.tie_weights()
    return model.eval()


def generating(folder, limit):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    inputs = AutoTokenizer.from_pretrained(SMOLLM)("The capital of France", return_tensors="pt")

    def generate(model):
        lengths = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
        return model.generate(**inputs, **lengths, do_sample=False)

    def load_and_generate():
        sc.set_limit("cpu", limit, spill=True)
        sct.load_model(ours, need_checkpoint(SMOLLM), lazy=True)
        return generate(ours)

    ours = on_meta()
    tokens, peak = peak_growth(load_and_generate)
    kept = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")
    places = dict.fromkeys(kept, "cpu") | {"model.layers": "disk"}
    theirs = AutoModelForCausalLM.from_pretrained(SMOLLM, device_map=places, offload_folder=folder)
    assert torch.equal(generate(theirs), tokens)
    jobs = {"ours": lambda: generate(ours), "accelerate": lambda: generate(theirs)}
    return measure(jobs, rounds=5), peak


def filling(folder):
    path, models = need_checkpoint(SMOLLM), [on_meta()]
    _, peak = peak_growth(lambda: sct.load_model(models[0], path))

    def new_model():
        models[0] = on_meta()

    def new_model_and_pool():
        new_model()
        sc.empty_cache()

    def theirs():
        model = models[0].to_empty(device="cpu")
        model.tie_weights()
        model.load_state_dict(safetensors.torch.load_file(path), strict=False)

    jobs = {
        "ours": Job(lambda: sct.load_model(models[0], path), new_model),
        "cold": Job(lambda: sct.load_model(models[0], path), new_model_and_pool),
        "safetensors": Job(theirs, new_model),
    }
    return measure(jobs), peak - os.path.getsize(path)


def resuming(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    child = os.fork()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", (folder / "ranks").as_uri(), world_size=RANKS, rank=int(not child)
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh, whole = DeviceMesh("cpu", range(RANKS)), torch.rand(SIDE, SIDE)

    def state(axis):
        return {
            f"w{n}": distribute_tensor(whole + n, mesh, [Shard(axis)], src_data_rank=None)
            for n in range(MATRICES)
        }

    sct.save(folder / "ours", state(0))
    dcp.save(state(0), checkpoint_id=folder / "theirs")
    columns, expected = state(1), state(1)
    jobs = {
        "ours": lambda: sct.load(folder / "ours", into=columns),
        "DCP": lambda: dcp.load(columns, checkpoint_id=folder / "theirs"),
    }
    # `measure` could choose different numbers of calls on the two ranks.
    seconds = {name: [] for name in jobs}
    for name, job in [*jobs.items()] * 7:
        for tensor in columns.values():
            tensor.zero_()
        dist.barrier()
        start = time.perf_counter()
        job()
        dist.barrier()
        seconds[name].append(time.perf_counter() - start)
        assert all(torch.equal(columns[n].to_local(), expected[n].to_local()) for n in columns)
    dist.destroy_process_group()
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    return {name: Timing.of(samples) for name, samples in seconds.items()}, 0
