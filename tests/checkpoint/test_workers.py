"""The threads of a load stop together, and never outlive it."""

import signal
import threading
import time

import pytest

from storage_core._checkpoint.workers import share


def test_an_error_in_another_thread_reaches_the_caller():
    caller, both = threading.get_ident(), threading.Barrier(2)

    def work(job):
        both.wait(60)
        return [job // (threading.get_ident() == caller)]

    with pytest.raises(ZeroDivisionError):
        share(range(2), work, lambda result: None, 2)


@pytest.mark.posix("pthread_kill")
def test_ctrl_c_during_the_last_wait_is_held_until_the_jobs_have_ended():
    caller, both, ended = threading.get_ident(), threading.Barrier(2), []

    def work(job):
        both.wait(60)
        if threading.get_ident() != caller:
            time.sleep(0.05)
            signal.pthread_kill(caller, signal.SIGINT)
            time.sleep(0.05)
            ended.append(job)
        return [job]

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            share(range(2), work, lambda result: None, 2)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert ended
