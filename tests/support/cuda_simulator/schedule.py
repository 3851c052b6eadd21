"""Decides when queued work runs: only when something needs it, and then nothing else.

Operations form a graph whose edges are exactly the orderings that CUDA guarantees.
"""

import itertools
import threading
from dataclasses import dataclass, field

from tests.support.cuda_simulator.errors import require

# Like CUDA's own queues, ours is finite: beyond this, the oldest work runs.
MAX_PENDING = 512
QUERIES_UNTIL_DONE = 3
HANG_SECONDS = 20


@dataclass(eq=False)
class Queue:
    """The state of one stream. A blocking one is ordered with its device's legacy stream."""

    device: int
    blocking: bool
    last: "Operation | None" = None


@dataclass(eq=False)
class Operation:
    number: int
    device: int
    after: list
    action: object = None
    blocks: list = field(default_factory=list)
    held: bool = False  # nothing gets past it
    slow: bool = False  # only a wait on the host gets past it
    queries: int = 0
    done: bool = False


class Schedule:
    """Every method needs `lock` to be held."""

    def __init__(self, devices):
        self.lock = threading.Condition(threading.RLock())
        self.legacy = [Queue(device, blocking=False) for device in range(devices)]
        self.pending = {}
        self._busy_blocking_queues = [set() for _ in range(devices)]
        self._numbers = itertools.count()

    def add(self, queue, action=None, spans=(), after=None):
        if len(self.pending) >= MAX_PENDING:
            self._run_if_free(next(iter(self.pending.values())), past_slow=True)
        for block in (span.block for span in spans if span.block):
            exists = block.queue in (None, queue) or block.allocation.done
            require(exists, "memory is used on another stream before its allocation has run")
        earlier = [after, *(other.last for other in self._ordered_with(queue))]
        operation = queue.last = Operation(
            next(self._numbers),
            queue.device,
            [other for other in earlier if other and not other.done],
            action,
            [span.block for span in spans if span.block],
        )
        for block in operation.blocks:
            block.users += 1
        self.pending[operation.number] = operation
        return operation

    def query(self, operation):
        operation.queries += 1
        if operation.queries >= QUERIES_UNTIL_DONE:
            self._run_if_free(operation, past_slow=False)
        return operation.done

    def finish(self, operation):
        ran = self.lock.wait_for(lambda: self._run_if_free(operation, past_slow=True), HANG_SECONDS)
        require(ran, "the host waits for a stream that is held back")

    def finish_device(self, device):
        for operation in list(self.pending.values()):
            if operation.device == device:
                self.finish(operation)

    def release(self, operation):
        operation.held = False
        self.lock.notify_all()

    def _ordered_with(self, queue):
        legacy, busy = self.legacy[queue.device], self._busy_blocking_queues[queue.device]
        if queue.blocking:
            busy.add(queue)
            return [queue, legacy]
        if queue is legacy:
            queues = [queue, *busy]
            busy.clear()
            return queues
        return [queue]

    def _run_if_free(self, goal, past_slow):
        needed, unvisited = {}, [goal]
        while unvisited:
            operation = unvisited.pop()
            if operation.done or operation.number in needed:
                continue
            if operation.held or (operation.slow and not past_slow):
                return False
            needed[operation.number] = operation
            unvisited += operation.after
        for number in sorted(needed):
            self._run(self.pending.pop(number))
        return True

    def _run(self, operation):
        action = operation.action
        for block in operation.blocks:
            block.users -= 1
        operation.done, operation.action, operation.after, operation.blocks = True, None, (), ()
        if action:
            action()
