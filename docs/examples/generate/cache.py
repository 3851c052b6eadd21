"""A paged KV cache: one allocation, whose pages are lent to sequences as they grow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import storage_core as sc

PAGE_SIZE = 16  # In tokens.


@dataclass
class Sequence:
    """The pages that hold a run of tokens, in order."""

    pages: list[int] = field(default_factory=list)
    length: int = 0


class PagedCache:
    """Keys and values, in a row for each layer and slot. A slot is a token's place in a page."""

    def __init__(self, layers: int, pages: int, width: int, device: str) -> None:
        self.pages = sc.empty((layers, pages, PAGE_SIZE, width), "float32", device)
        self.layers = [self.pages[layer].reshape(-1, width) for layer in range(layers)]
        self.free = list(range(pages))

    def extend(self, sequence: Sequence, count: int) -> list[int]:
        """Make room for `count` more tokens, and return their slots."""
        positions = range(sequence.length, sequence.length + count)
        sequence.length += count
        while len(sequence.pages) * PAGE_SIZE < sequence.length:
            sequence.pages.append(self.free.pop())
        return [sequence.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in positions]

    @contextmanager
    def fork(self, parent: Sequence) -> Iterator[Sequence]:
        """Give a sequence that goes on from `parent`, and take its pages back afterwards.

        The two share their full pages. The child will write to the last one, so it gets a copy.
        """
        shared, has_partial_page = divmod(parent.length, PAGE_SIZE)
        child = Sequence(parent.pages[:shared], parent.length)
        if has_partial_page:
            child.pages.append(self.free.pop())
            # One call copies the page in every layer, on the device.
            self.pages.put(child.pages[-1:], self.pages, axis=1, source_indices=parent.pages[-1:])
        try:
            yield child
        finally:
            self.free += child.pages[shared:]
