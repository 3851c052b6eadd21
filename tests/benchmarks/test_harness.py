"""The harness times what it claims to, and says so when a target is missed."""

import time

import pytest

from benchmarks.harness import Job, Report, Timing, measure


def test_timing_is_the_median_and_ignores_one_outlier():
    assert Timing.of([1.0, 2.0, 2.0, 2.0, 90.0]) == Timing(median=2.0, spread=0.0)


def test_setup_precedes_every_call_and_is_not_timed():
    log = []

    def setup():
        log.append("setup")
        time.sleep(0.05)

    timing = measure({"job": Job(lambda: log.append("call"), setup)}, rounds=3)["job"]
    assert log == ["setup", "call"] * (len(log) // 2)
    assert timing.median < 0.05


def test_contenders_take_turns_in_rotating_order():
    log = []

    def slow(name):
        return lambda: (log.append(name), time.sleep(0.01))

    measure({name: slow(name) for name in "abc"}, rounds=3)
    assert "".join(log).endswith("abc" + "bca" + "cab")


@pytest.mark.parametrize(("target", "verdict"), [(2, " met "), (2.1, " MISSED ")])
def test_ratio_is_to_the_fastest_peer(capsys, target, verdict):
    peers = {"slow": Timing(9, 0), "fast": Timing(2, 0)}
    assert Report().ratio("work", Timing(1, 0), peers, target=target) == 2
    assert verdict in capsys.readouterr().out


def test_figure_is_judged_by_its_bound():
    report = Report()
    report.figure("small enough", 1, at_most=2)
    report.figure("too large", 3, at_most=2)
    report.figure("too small", 1, at_least=2)
    assert (report.met, report.missed) == (["small enough"], ["too large", "too small"])
