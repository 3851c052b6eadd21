"""Each race of the engine's benchmark runs, and its two sides give the same result."""

from benchmarks.harness import Job, Report
from tests.support.parts import need_kernels, need_module

need_module("torch")
need_module("pyopencl")
need_module("tokenizers")

from benchmarks import engine  # noqa: E402


class Untimed(Report):
    """Runs each contender once."""

    def compare(self, work, ours, peers, *, target, rounds=None):
        for job in [ours, *peers.values()]:
            (job.call if isinstance(job, Job) else job)()
        self.met.append(work)


def test_both_sides_of_each_race_do_the_same_work():
    need_kernels(engine.OPENCL)
    report = Untimed()

    engine.run(report)  # It compares the results itself.

    assert len(report.met) == 5
