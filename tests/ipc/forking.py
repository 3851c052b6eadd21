"""Forks for the test programs. A child that hangs shows where, and fails."""

import faulthandler
import os
import signal
import sys
import threading
import traceback
import warnings

import storage_core as sc

warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


def in_child(function):
    """Run the decorated function in a forked child, at once, and assert that it succeeds."""
    child = os.fork()
    if not child:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(20)
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == 0, f"the child ended with status {status}"


def assert_refused(*calls):
    for number, call in enumerate(calls):
        try:
            call()
        except sc.DeviceUnavailableError as error:
            reason = str(error)
        else:
            reason = f"call {number} was allowed"
        assert "forked" in reason, reason


def use_cpu(n=1000):
    """Allocate, copy, convert, export and account, as a worker would."""
    source = sc.full(n, 3)
    copy = source.clone().to(dtype="float16")
    assert sc.asstorage(copy.numpy())[-2:].tolist() == [3, 3]
    del source, copy
    sc.synchronize()
    sc.empty_cache()
    assert sc.memory_stats("cpu").cached_bytes == 0


def fork_at_every_line(work, check):
    """Stop a thread at each line of the core that `work` runs, and run `check` in a child."""
    stopped, resumed = threading.Semaphore(0), threading.Semaphore(0)
    seen, lines = set(), []

    def trace(frame, event, argument):
        line = frame.f_code.co_filename, frame.f_lineno
        if not line[0].startswith(os.path.dirname(sc.__file__)):
            return None
        if line not in seen:
            seen.add(line)
            lines.append(line)
            stopped.release()
            resumed.acquire()
        return trace

    def run():
        sys.settrace(trace)
        try:
            work()
            lines.append(None)
        finally:
            stopped.release()

    threading.Thread(target=run, daemon=True).start()
    while stopped.acquire() and (line := lines.pop()) is not None:
        try:
            in_child(check)
        except AssertionError as error:
            raise AssertionError(f"forked while a thread was at {line}") from error
        resumed.release()
    return len(seen)
