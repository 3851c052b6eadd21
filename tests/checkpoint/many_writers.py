"""A training state that writers share by rows, and a way to stop a save at any of its steps."""

import itertools
import os
import signal
from contextlib import contextmanager

import numpy as np
import pytest

import storage_core as sc
from storage_core._checkpoint.stores import local, remote


def weight(step, columns=6):
    return np.arange(7 * columns, dtype=np.float32).reshape(7, columns) + 100 * step


def state(step, rank, ranks, columns=6):
    whole = weight(step, columns)
    first, last = (7 * each // ranks for each in (rank, rank + 1))
    return {"model": {"w": sc.Part(whole[first:last], whole.shape, (first, 0))}, "step": step}


def save_all(folder, step, ranks=2, **options):
    return [sc.save_parts(folder, state(step, rank, ranks), **options) for rank in range(ranks)]


def step_in(folder, **options):
    """Return the step that the folder holds, and check that all of it is of that step."""
    loaded = sc.load(folder, nested=True, **options)
    assert loaded["model"]["w"].tolist() == weight(loaded["step"]).tolist()
    return loaded["step"]


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise OSError("injected")


@contextmanager
def stopping(count, stop):
    """Call `stop` at one of the moments before, in and after each change to a folder."""
    moments = itertools.count()

    def moment():
        if next(moments) == count:
            stop()

    def watch_write(method):
        @contextmanager
        def watched(*arguments):
            with method(*arguments) as write:
                moment()
                yield write
                moment()
            moment()

        return watched

    def watch_delete(method):
        return lambda *arguments: (method(*arguments), moment())

    with pytest.MonkeyPatch.context() as patch:
        for store in (local.LocalStore, remote.S3Store):
            patch.setattr(store, "create", watch_write(store.create))
            patch.setattr(store, "delete", watch_delete(store.delete))
        patch.setattr(local.LocalStore, "replace", watch_write(local.LocalStore.replace))
        yield


def finish(folder, step, first, count, stop, options):
    """Be the second writer, and commit."""
    with stopping(count, stop):
        sc.commit_parts(
            folder, [first, sc.save_parts(folder, state(step, 1, 2), **options)], **options
        )


def die_writing(folder, columns, options):
    def progress(done, total):
        if done > total * 3 // 4:
            kill()

    sc.save_parts(folder, state(0, 0, 1, columns), progress=progress, **options)
