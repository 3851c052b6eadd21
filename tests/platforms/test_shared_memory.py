"""Away from Linux, shared memory says that it is missing, and objects still travel by value."""

from tests.checkpoint.test_without_posix import LIKE_WINDOWS
from tests.support.processes import run_python


def test_to_shared_raises_a_typed_error_and_multiprocessing_still_copies():
    program = """
    import pickle, socket
    from multiprocessing.reduction import ForkingPickler

    import pytest

    for name in ("AF_UNIX", "SOCK_SEQPACKET", "MSG_CTRUNC", "send_fds", "recv_fds"):
        vars(socket).pop(name, None)
    for name in ("memfd_create", "posix_fallocate"):
        vars(os).pop(name, None)
    import storage_core as sc
    import storage_core._ipc

    storage = sc.full(3, 7, "int8")
    if sys.platform == "linux":
        sys.platform = "darwin"
    with pytest.raises(sc.DeviceUnavailableError, match=f"needs Linux, and this is {sys.platform}"):
        sc.to_shared(storage)
    assert pickle.loads(ForkingPickler.dumps(storage)).tolist() == [7, 7, 7]
    """
    run_python(LIKE_WINDOWS + program)
