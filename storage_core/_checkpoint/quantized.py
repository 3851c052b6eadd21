"""Decides which scaled weights a load decodes, and keeps every scale from being cast."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from storage_core._base import dtypes
from storage_core._base.dtypes import DType
from storage_core._checkpoint import fp4, scales
from storage_core._checkpoint.formats.entries import Entry
from storage_core._checkpoint.shards import Shards
from storage_core._checkpoint.text import quoted
from storage_core._memory.view import StridedView
from storage_core.errors import DTypeMismatchError, InvalidArgumentError

_DECODED = ("float16", "bfloat16", "float32", "float64")


@dataclass
class Quantized:
    """What one load does about the quantized weights of a checkpoint.

    Attributes:
        given: The load's targets, whose dtypes count before `dtype`.
        uncast: The scales and packed codes, which `dtype` leaves alone.
        applied: The scales that decoding reads.
        renamed: The name in the result of each decoded weight that is stored under another.
    """

    shards: Shards
    dtype: DType | None
    given: Mapping[str, StridedView]
    uncast: set[str] = field(default_factory=set)
    applied: set[str] = field(default_factory=set)
    renamed: dict[str, str] = field(default_factory=dict)

    def entries(self, names: list[str] | None) -> dict[str, Entry]:
        """Describe those of `names` that exist, or else all but the scales that are applied."""
        shards = self.shards
        if self.dtype is None and not self.given:
            if names is None:
                return shards.entries()
            return {name: shards.entry(name) for name in names if shards.has(name)}
        entries = {}
        for name in shards.names() if names is None else names:
            stored = name if shards.has(name) else fp4.stored_name(shards, name)
            if not shards.has(stored):
                continue
            entry = shards.entry(stored)
            if (decoded := self._decoded(name, stored, entry)) is not None:
                is_renamed = decoded.encoding is not None and name not in self.given
                plain = fp4.plain_name(stored) if is_renamed else name
                if plain != name:
                    self.renamed[name] = plain
                entries[plain] = decoded
            elif name == stored:
                entries[name] = entry
        for name in self.applied if names is None else ():
            del entries[name]
        return entries

    def stored_names(self, entries: dict[str, Entry]) -> Collection[str]:
        """Return the name in the checkpoint of every tensor that is read for these entries."""
        if not self.applied:
            return entries
        return {fp4.stored_name(self.shards, name) for name in entries} | self.applied

    def is_known(self, name: str) -> bool:
        """Say whether `name` is a tensor's, or is what `dtype` would make of an FP4 weight's."""
        if self.shards.has(name):
            return True
        stored = fp4.stored_name(self.shards, name)
        is_codes = self.shards.has(stored) and fp4.may_hold_codes(self.shards.entry(stored))
        return is_codes and self.dtype is not None and bool(fp4.scale_of(self.shards, stored))

    def _decoded(self, name: str, stored: str, entry: Entry) -> Entry | None:
        """Describe a weight with its scales, if it has some and is to change its dtype."""
        wanted = self.given[name].dtype if name in self.given else self.dtype
        if wanted is None or wanted is entry.dtype or self._is_kept(name, stored, entry, wanted):
            return None
        whole: Entry | None = entry
        if scales.is_fp8(entry.dtype) and name == stored:
            scale = scales.scale_of(self.shards, stored)
        elif fp4.may_hold_codes(entry) and dtypes.is_floating(wanted):
            scale, whole = fp4.scale_of(self.shards, stored), fp4.elements_of(entry, stored)
        else:
            return None
        if scale is None or whole is None:
            return None
        as_stored = entry.dtype or "uint8"
        if dtypes.name_of(wanted) not in _DECODED:
            raise InvalidArgumentError(
                f"Tensor {quoted(stored)} cannot become {wanted}, which its scale "
                f"{quoted(scale.name)} was not made for. Load it as {as_stored}, or decode "
                f"it to one of {', '.join(_DECODED)}."
            )
        for used in (scale, scale.second) if scale.second else (scale,):
            if name in self.given and used.name in self.given:
                raise InvalidArgumentError(
                    f"Tensor {quoted(name)} is decoded for its {wanted} target, so a target "
                    f"for {quoted(used.name)} would have that scale applied twice. Leave the "
                    f"scale out of `into`, or give {quoted(stored)} a {as_stored} target."
                )
            self.applied.add(used.name)
        return scales.scaled(self.shards, stored, scale, whole)

    def _is_kept(self, name: str, stored: str, entry: Entry, wanted: DType) -> bool:
        """Say whether a tensor must keep its values, and refuse a target that would not."""
        dtype = entry.dtype
        if dtype is None or name != stored:
            return False
        if scales.is_scale(self.shards, name):
            is_exact = wanted.kind == "f" and wanted.itemsize > max(dtype.itemsize, 2)
            if name in self.given and not is_exact:
                raise DTypeMismatchError(
                    f"The scale {quoted(name)} is {dtype}, and its target in `into` is "
                    f"{wanted}. A scale is never rounded: give it a target of its own dtype.",
                    wanted,
                    dtype,
                )
        # bitsandbytes may keep its 4-bit codes in a tensor of any dtype.
        elif not self.shards.has(scale_name := f"{name}.absmax"):
            return False
        elif name in self.given:
            raise DTypeMismatchError(
                f"Tensor {quoted(name)} holds packed codes for {quoted(scale_name)}, "
                f"which we do not decode. Give it a {dtype} target, not {wanted}.",
                wanted,
                dtype,
            )
        self.uncast.add(name)
        return True
