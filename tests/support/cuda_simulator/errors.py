"""What the simulator raises."""

UNKNOWN = 999
OUT_OF_MEMORY = 2


class Violation(AssertionError):
    """A use that real CUDA would refuse, or would answer with corruption or a hang.

    `Violation.seen` keeps every message, in case the code under test swallows the exception.
    """

    seen = []  # noqa: RUF012

    def __init__(self, message):
        super().__init__(message)
        self.seen.append(message)


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"simulated CUDA error {status}")
        self.status = status


class CUDARuntimeError(CudaError):
    pass


class CUDADriverError(CudaError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)
