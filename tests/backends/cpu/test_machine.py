"""How many threads and how much memory the backend believes it has."""

import os
import sys

import pytest

from tests.support.parts import need_module

plugin = need_module("storage_core_cpu")
machine = plugin.machine


@pytest.fixture(autouse=True)
def cgroup(tmp_path, monkeypatch):
    """Make this a process with six usable cores, and give its empty control group."""
    monkeypatch.delenv("STORAGE_CORE_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)), raising=False)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    return tmp_path


def test_threads_follow_the_affinity_mask_up_to_the_most():
    assert (machine.thread_count(256), machine.thread_count(4)) == (6, 4)


@pytest.mark.parametrize(
    ("limit", "threads"),
    [("max 100000", 6), ("250000 100000", 3), ("1000 100000", 1), ("900000 100000", 6)],
)
def test_threads_follow_a_containers_quota(cgroup, limit, threads):
    (cgroup / "cpu.max").write_text(f"{limit}\n")
    assert machine.thread_count(256) == threads


@pytest.mark.parametrize(("setting", "threads"), [("1", 1), (" 12 ", 12), ("", 6)])
def test_the_variable_overrides_unless_empty(monkeypatch, setting, threads):
    monkeypatch.setenv("STORAGE_CORE_NUM_THREADS", setting)
    assert machine.thread_count(256) == threads


@pytest.mark.parametrize("setting", ["0", "-2", "1.5", "many", "257"])
def test_a_bad_setting_is_named_in_the_error(monkeypatch, setting):
    monkeypatch.setenv("STORAGE_CORE_NUM_THREADS", setting)
    with pytest.raises(ValueError, match=f"STORAGE_CORE_NUM_THREADS is '{setting}'.*1 to 256"):
        plugin.CpuBackend()


def test_total_bytes_is_the_smaller_of_machine_and_container(backend, cgroup, monkeypatch):
    monkeypatch.setattr(
        os, "sysconf", {"SC_PHYS_PAGES": 1000, "SC_PAGE_SIZE": 4096}.get, raising=False
    )
    for limit, total in [("max", 4_096_000), ("9000000", 4_096_000), ("8192", 8192)]:
        (cgroup / "memory.max").write_text(f"{limit}\n")
        assert backend.devices()[0].total_bytes == total


def test_total_bytes_is_none_where_the_system_does_not_say(monkeypatch):
    def sysconf(name):
        raise ValueError("unrecognized configuration name")

    monkeypatch.setattr(os, "sysconf", sysconf, raising=False)
    assert machine.total_bytes() is None


def test_the_backend_starts_without_posix_calls(monkeypatch):
    monkeypatch.delattr(os, "sysconf", raising=False)
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 5)
    assert machine.thread_count(256) == 5
    total = machine.total_bytes()
    assert total > 2**28 if sys.platform == "win32" else total is None
