"""Names each kernel that can be compiled, and puts its text together from the files in source/."""

import functools
from importlib import resources
from typing import NamedTuple

_FILES = {
    "fill": ("fill",),
    "convert": ("floats", "convert"),
    "copy_strided": ("axes", "copy_strided"),
    "transpose": ("axes", "transpose"),
    "copy_batch": ("copy_batch",),
}


class Variant(NamedTuple):
    """A kernel with its macros chosen. Each is a program of its own, compiled when first needed."""

    name: str
    macros: str = ""

    @classmethod
    def of(cls, name: str, **macros: object) -> "Variant":
        return cls(name, "".join(f"#define {key} {value}\n" for key, value in macros.items()))

    def text(self, header: str, group_size: int) -> str:
        """Return the whole program, given the header for a language."""
        body = (read(__package__, f"source/{name}.h") for name in ("common", *_FILES[self.name]))
        return "\n".join([f"#define GROUP_SIZE {group_size}", self.macros, header, *body])


@functools.cache
def read(package: str, path: str) -> str:
    """Return a file of kernel text that a package ships."""
    return resources.files(package).joinpath(path).read_text("ascii")
