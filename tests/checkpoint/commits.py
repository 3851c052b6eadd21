"""Breaks a save at each of its steps, and checks what the folder then holds."""

import json

import numpy as np

import storage_core as sc
from tests.support.processes import run_python

SHARDED, SINGLE = 8, 2**20
INDEX = "model.safetensors.index.json"
CHANGES = [(SHARDED, SHARDED), (SHARDED, SINGLE), (SINGLE, SHARDED), (SINGLE, SINGLE)]

# Each save runs in a child that was forked before any client was made. The child fails or dies
# before the n-th call that changes the store, and the sweep ends when a save needs fewer.
SWEEP = """
import itertools, os, signal, sys, tempfile
import storage_core as sc
from storage_core._checkpoint.sources import local
from tests.checkpoint import commits

local._TICK = 0  # No file is written in place, so none need be waited for.

def in_child(function, *arguments):
    if not (child := os.fork()):
        try:
            function(*arguments)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def broken_save(size, step, how):
    calls = itertools.count()
    def breaking(call):
        def broken(*arguments, **keywords):
            if changes(*arguments) and next(calls) == step:
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(5, "broken")
            return call(*arguments, **keywords)
        return broken
    for owner, name in steps:
        setattr(owner, name, breaking(getattr(owner, name)))
    try:
        commits.save(folder, 2, size, options)
    except OSError:
        os._exit(3)
    os._exit(0 if next(calls) <= step else 4)

def check_and_start_over(status):
    found = commits.version(folder, options)
    assert found == 2 if status in (0, 4) else found in (1, 2), (status, found)
    start_over()
    os._exit(10 + found)

def start_over():
    commits.save(folder, 1, old, options)
    assert commits.version(folder, options) == 1
    assert commits.strays(folder, options) == []

# Each child would otherwise have to import all that these need.
with tempfile.TemporaryDirectory() as other:
    commits.save(other, 1, 8)
    assert (commits.version(other), commits.strays(other)) == (1, [])
assert in_child(start_over) == 0
for how in ("kill", "fail"):
    seen = set()
    for step in itertools.count():
        status = in_child(broken_save, new, step, how)
        assert status in (0, 3, 4, -signal.SIGKILL), (how, step)
        seen.add(in_child(check_and_start_over, status))
        if status == 0:
            break
    assert seen == {11, 12}, (how, seen)
"""
LOCAL_STEPS = """
import os
steps = [(os, name) for name in ("fsync", "link", "replace", "unlink")]
changes = lambda *arguments: True
"""
S3_STEPS = """
import aiobotocore.client, s3fs
steps = [(aiobotocore.client.AioBaseClient, "_make_api_call")]
changes = lambda client, request, *rest: not request.startswith(("Get", "Head", "List"))
"""


def save(folder, version, size, options=None, **more):
    tree = {"version": str(version), "w": [np.full(1, version) for _ in range(2)]}
    return sc.save(folder, tree, max_shard_size=size, storage_options=options, **more)


def version(folder, options=None):
    """Return which save the folder holds, and require that all of it is from that one."""
    tree = sc.load(folder, nested=True, storage_options=options)
    assert [tensor.tolist() for tensor in tree["w"]] == [[int(tree["version"])]] * 2
    return int(tree["version"])


def strays(folder, options=None):
    """List the files that are no part of the checkpoint."""
    import fsspec

    system, path = fsspec.url_to_fs(str(folder), skip_instance_cache=True, **options or {})
    names = {name.rpartition("/")[2] for name in system.ls(path, detail=False)}
    if INDEX not in names:
        return sorted(names - {"model.safetensors"})
    index = json.loads(system.cat_file(f"{path}/{INDEX}"))
    return sorted(names - {INDEX, *index["weight_map"].values()})


def sweep(folder, old, new, steps, options=None):
    settings = f"folder, old, new, options = {(str(folder), old, new, options)!r}\n"
    run_python(settings + steps + SWEEP, timeout=280)
