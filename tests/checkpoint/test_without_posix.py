"""`load` and `save` need no call or flag that Windows lacks."""

import numpy as np

from tests.checkpoint.writers import KINDS, write
from tests.support.processes import run_python

LIKE_WINDOWS = """
    import errno, mmap, os, sys
    import numpy

    absent = (
        "O_NONBLOCK O_DIRECTORY O_TMPFILE O_CLOEXEC O_NOFOLLOW pread preadv pwrite pwritev readv "
        "fchmod fchown chown fdatasync posix_fadvise sched_getaffinity sysconf geteuid fork "
        "register_at_fork"
    )
    for name in absent.split():
        vars(os).pop(name, None)
    for name in [name for name in vars(mmap) if name.startswith(("PROT_", "MAP_", "MADV_"))]:
        delattr(mmap, name)
    sys.modules.update(resource=None, fcntl=None)

    def without_folders(call):
        def checked(path, *arguments, **options):
            if any(key.endswith("dir_fd") for key in options):
                raise NotImplementedError("dir_fd is unavailable on this platform")
            if call.__name__ == "open" and os.path.isdir(path):
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return call(path, *arguments, **options)
        return checked

    for name in ("open", "replace", "rename", "unlink", "link"):
        setattr(os, name, without_folders(getattr(os, name)))
"""


def test_every_format_loads_and_a_save_replaces_its_file(tmp_path):
    for kind in KINDS:
        write(kind, tmp_path / kind, {"w": np.arange(6, dtype="f4").reshape(2, 3), "n": np.ones(1)})
    program = f"""
    import storage_core as sc

    os.chdir({str(tmp_path)!r})
    for name in os.listdir():
        for options in ({{}}, {{"mmap": True}}, {{"dtype": "float16"}}):
            tensors = sc.load(name, slices={{"w": (..., slice(1, 3))}}, **options)
            assert [tensors[key].storage.tolist() for key in "wn"] == [[1, 2, 4, 5], [1]]
    os.mkdir("out")
    large = numpy.arange(5 * 2**20, dtype="i4")
    for tensors in ({{"old": [1]}}, {{"a": large, "b": large[::-1]}}):
        sc.save("out/model.safetensors", tensors)
    assert os.listdir("out") == ["model.safetensors"]
    assert (sc.load("out")["b"].numpy() == large[::-1]).all()
    """
    run_python(LIKE_WINDOWS + program)
