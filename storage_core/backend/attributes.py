"""How a protocol declares an attribute that the core only reads.

Type checkers see a property. At run time it is not one, because a class that inherits from the
protocol could then not assign the attribute.
"""

from typing import TYPE_CHECKING

__all__ = ["attribute"]

if TYPE_CHECKING:
    from builtins import property as attribute
else:
    from functools import cached_property as attribute
