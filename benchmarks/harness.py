"""Times our work against the peers', interleaved, and prints how it stands to a target.

Only the standard library is needed, so that a bare GPU machine can run it:

    def run(report):
        report.section("Copies")
        report.compare("clone", storage.clone, {"NumPy": array.copy}, target=2.5,
                       cold=sc.empty_cache)
        report.figure("memory beyond the result", 96, "MiB", at_most=128)

A call must be complete when it returns: end work on a device with a synchronization.
"""

import gc
import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

KIB, MIB, GIB = 2**10, 2**20, 2**30

_TURN_SECONDS = 0.005
# Longer than a scheduler tick, which is when the time of other threads gets counted.
_IDLE_SECONDS = 0.012
_MOST_IDLE_WAITS = 25

LEGEND = """\
Times are medians of interleaved turns, with half the interquartile range after the ±.
A ratio is the fastest peer's time over ours: above 1x we are faster.
"Cold" empties our pool with empty_cache() before each call. Other rows have it warm."""


@dataclass(frozen=True)
class Job:
    """A call to time. If there is a `setup`, it runs untimed before every call.

    The cycle collector is off meanwhile, unless it `collects`: for work that keeps it busy.
    """

    call: Callable[[], object]
    setup: Callable[[], object] | None = None
    collects: bool = False


@dataclass(frozen=True)
class Timing:
    """The median seconds of one call, and half the interquartile range as a share of that."""

    median: float
    spread: float

    @classmethod
    def of(cls, samples):
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, (high - low) / 2 / median)

    def __str__(self):
        return f"{format_seconds(self.median)} ±{self.spread:.0%}"


def measure(jobs, *, rounds=9):
    """Time a dict of calls or Jobs in rotating turns, and return a Timing for each name."""
    jobs = {name: job if isinstance(job, Job) else Job(job) for name, job in jobs.items()}
    calls = {name: _calls_per_turn(job) for name, job in jobs.items()}
    samples = {name: [] for name in jobs}
    order = list(jobs)
    for _ in range(rounds):
        for name in order:
            samples[name].append(_take_turn(jobs[name], calls[name]))
        order.append(order.pop(0))
    return {name: Timing.of(seconds) for name, seconds in samples.items()}


def _calls_per_turn(job):
    """Warm the job up, and find how many calls it takes to rise well above the clock's noise."""
    _time_job(job, 1)
    calls = 1
    while True:
        start = time.perf_counter()
        _time_job(job, calls)
        elapsed = time.perf_counter() - start
        if elapsed > _TURN_SECONDS / 8:
            return math.ceil(calls * _TURN_SECONDS / elapsed)
        calls *= 4


def _take_turn(job, calls):
    _wait_until_idle()
    if calls > 1:
        # Short work runs in loops, where threads are awake and the processor's caches are filled.
        _time_job(job, 1)
    return _time_job(job, calls)


def _wait_until_idle():
    """Outwait the last job's worker threads, which may spin on the cores that the next needs."""
    for _ in range(_MOST_IDLE_WAITS):
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - before < _IDLE_SECONDS / 10:
            return


def _time_job(job, calls):
    if not job.setup:
        return _time_calls(job, calls)
    seconds = []
    for _ in range(calls):
        job.setup()
        seconds.append(_time_calls(job, 1))
    return statistics.fmean(seconds)


def _time_calls(job, calls):
    call = job.call
    if not job.collects:
        gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        # Held past the clock: a pool unmaps later, so a peer is not charged for unmapping either.
        _result = call()
        return (time.perf_counter() - start) / calls
    finally:
        gc.enable()


class Report:
    """Prints rows as they are measured, and remembers the ratios and which targets were met."""

    def __init__(self):
        self.met = []
        self.missed = []
        self.ratios = {}

    def section(self, title):
        print(f"\n{title}\n{'-' * len(title)}", flush=True)

    def note(self, text):
        print(text, flush=True)

    def compare(self, work, ours, peers, *, target=None, cold=None, cold_target=None, rounds=9):
        """Time `ours` against a dict of `peers`, print the row, and return every Timing.

        `target` is the least ratio that we accept. `cold` is a setup that empties our pool: it
        adds a row beneath, from the same run. Our Timings are named "ours" and "cold".
        """
        jobs = {"ours": ours, **peers}
        if cold:
            jobs["cold"] = replace(ours if isinstance(ours, Job) else Job(ours), setup=cold)
        timings = measure(jobs, rounds=rounds)
        theirs = {name: timings[name] for name in peers}
        self.ratio(work, timings["ours"], theirs, target=target)
        if cold:
            self.ratio(f"{work}, cold", timings["cold"], theirs, target=cold_target)
        return timings

    def ratio(self, work, ours, peers, *, target=None):
        """Print and return the ratio of Timings already taken: ours, and a dict of the peers'."""
        ratio = self.ratios[work] = min(peer.median for peer in peers.values()) / ours.median
        verdict = "" if target is None else self._judge(work, f">= {target:g}x", ratio >= target)
        times = ", ".join(f"{name} {timing}" for name, timing in {"ours": ours, **peers}.items())
        self._row(work, f"{ratio:.2f}x", verdict, times)
        return ratio

    def figure(self, work, value, unit="", *, at_most=None, at_least=None, detail=""):
        """Print a row for a figure that is no race, such as memory, with its bound if any."""
        verdict = ""
        if at_most is not None:
            verdict = self._judge(work, f"<= {_quantity(at_most, unit)}", value <= at_most)
        elif at_least is not None:
            verdict = self._judge(work, f">= {_quantity(at_least, unit)}", value >= at_least)
        self._row(work, _quantity(value, unit), verdict, detail)

    def summary(self):
        print(f"\n{len(self.met)} of {len(self.met) + len(self.missed)} targets met")
        for work in self.missed:
            print(f"MISSED: {work}")

    def _judge(self, work, target, is_met):
        (self.met if is_met else self.missed).append(work)
        return f"{target:<11} {'met' if is_met else 'MISSED'}"

    def _row(self, work, result, verdict, detail):
        print(f"{work:<48} {result:>9}  {verdict:<18}  {detail}".rstrip(), flush=True)


def describe_machine():
    processor, cores = platform.machine(), os.cpu_count()
    if platform.system() == "Linux":
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        processor, cores = model[1] if model else processor, len(os.sched_getaffinity(0))
    return f"{processor}, {cores} cores, Python {platform.python_version()}"


def _quantity(value, unit):
    separator = "" if unit in ("", "x", "%") else " "
    return f"{round(value, 2):g}{separator}{unit}"


def format_seconds(seconds):
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_bytes(nbytes):
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if nbytes >= size:
            return f"{nbytes / size:g} {unit}"
    return f"{nbytes} B"
