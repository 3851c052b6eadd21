"""Backends with one fault each, and the test and rule by which the suite must catch it."""

import time
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np

from tests.testing import exporting, right

LARGE = 32 * 2**20


class Fault(NamedTuple):
    backend: type
    test: str
    rule: str


FAULTS = {}


def fault(part, method, test, rule):
    """Register a backend in which the decorated function replaces one method of one part."""

    def register(function):
        faulty = type(part.__name__, (part,), {method: function})
        if issubclass(part, exporting.Exchange):
            faulty = type("Backend", (exporting.NumberedBackend,), {"exchange": faulty})
        elif not issubclass(part, right.Backend):
            queued = part in (right.Event, right.Stream, right.Streams)
            base = right.QueuedBackend if queued else right.Backend
            faulty = type("Backend", (base,), {part.__name__.lower(): faulty})
        FAULTS[function.__name__] = Fault(faulty, f"test_{test}", rule)

    return register


@fault(right.Handle, "write", "write_changes_exactly_its_range", "write puts the right bytes")
def write_ignores_its_offset(self, offset, source, stream):
    self.at(0, source.nbytes)[:] = source


@fault(right.Handle, "read", "read_gives_exactly_its_range", "read gives the bytes at its offset")
def read_ignores_its_offset(self, offset, target, stream):
    target[:] = self.at(0, target.nbytes)


@fault(right.Handle, "copy_from", "copy_changes_exactly_its_range", "copy_from puts the right")
def copy_ignores_its_offset(self, offset, source, start, nbytes, stream):
    self.at(0, nbytes)[:] = source.at(start, nbytes)


@fault(right.Handle, "copy_from", "copy_starts_at_the_source_offset", "copy_from takes the bytes")
def copy_ignores_its_source_offset(self, offset, source, start, nbytes, stream):
    self.at(offset, nbytes)[:] = source.at(0, nbytes)


@fault(right.Handle, "write", "write_changes_exactly_its_range", "write changes nothing outside")
def write_is_rounded_up_to_four_bytes(self, offset, source, stream):
    self.at(offset, source.nbytes + -source.nbytes % 4)[:] = 0
    self.at(offset, source.nbytes)[:] = source


@fault(right.Handle, "copy_from", "copy_changes_exactly_its_range", "copy_from changes nothing")
def copy_is_rounded_up_to_four_bytes(self, offset, source, start, nbytes, stream):
    nbytes = min(nbytes + -nbytes % 4, self.nbytes - offset, source.nbytes - start)
    self.at(offset, nbytes)[:] = source.at(start, nbytes)


@fault(right.Handle, "write", "large_transfers_arrive_whole", "a large write arrives whole")
def large_write_drops_its_tail(self, offset, source, stream):
    nbytes = source.nbytes // LARGE * LARGE or source.nbytes
    self.at(offset, nbytes)[:] = source[:nbytes]


@fault(right.Handle, "read", "large_transfers_arrive_whole", "a large read arrives whole")
def large_read_drops_its_tail(self, offset, target, stream):
    nbytes = target.nbytes // LARGE * LARGE or target.nbytes
    target[:nbytes] = self.at(offset, nbytes)


@fault(right.Handle, "copy_from", "large_transfers_arrive_whole", "a large copy_from arrives")
def large_copy_drops_its_tail(self, offset, source, start, nbytes, stream):
    nbytes = nbytes // LARGE * LARGE or nbytes
    self.at(offset, nbytes)[:] = source.at(start, nbytes)


@fault(right.Handle, "read", "read_is_complete_on_return", "read is complete on return")
def read_returns_before_it_is_done(self, offset, target, stream):
    vars(self).pop("finish_read", lambda: None)()
    half = target.nbytes // 2
    target[:half] = self.at(offset, half)
    self.finish_read = lambda: right.move(target, self.at(offset, target.nbytes), None)


@fault(right.Handle, "copy_from", "copy_works_within_one_block", "copy_from works between")
def copy_within_a_block_is_skipped(self, offset, source, start, nbytes, stream):
    if source is not self:
        self.at(offset, nbytes)[:] = source.at(start, nbytes)


@fault(right.Handle, "write", "threads_can_change_neighbouring_bytes", "threads may change")
def write_merges_words_without_a_lock(self, offset, source, stream):
    words = self.at(offset - offset % 4, (offset % 4 + source.nbytes + 3) // 4 * 4)
    merged = words.copy()
    merged[offset % 4 :][: source.nbytes] = source
    time.sleep(0.001)
    words[:] = merged


@fault(right.Backend, "allocate", "allocations_do_not_alias", "live allocations share no memory")
def allocations_of_one_size_alias(self, index, nbytes):
    return right.Handle(vars(self).setdefault(f"block{nbytes}", np.empty(nbytes, "uint8")))


@fault(right.Backend, "allocate", "allocate_gives_at_least_the_size_asked_for", "a handle's nbytes")
def allocation_is_rounded_down(self, index, nbytes):
    return right.Handle(np.empty(nbytes // 4 * 4, "uint8"))


@fault(right.Backend, "allocate", "allocate_raises_memory_error_when_full", "allocate raises Mem")
def full_device_raises_the_drivers_error(self, index, nbytes):
    if nbytes > 2**40:
        raise RuntimeError("status 2")
    return right.Handle(np.empty(nbytes, "uint8"))


FILLS_UP = "a_device_that_fills_up_raises_memory_error"


@fault(right.SmallBackend, "refuse", FILLS_UP, "a full device raises MemoryError")
def small_device_raises_the_drivers_error(self):
    raise RuntimeError("status 2")


@fault(right.SmallBackend, "refuse", FILLS_UP, "a full device raises MemoryError")
def small_device_fails_on_first_use(self):
    handle = right.Handle(np.empty(1, "uint8"))
    handle.write = Mock(side_effect=RuntimeError("status 4"))
    return handle


@fault(right.SmallBackend, "release", FILLS_UP, "free gives a full device its memory back")
def small_device_leaks(self, nbytes):
    pass


MAPPED = "mapped_ranges_are_written_after_earlier_work"


@fault(right.Capabilities, "map_for_writing", MAPPED, "a mapped range is written after earlier")
def mapping_is_a_copy_that_is_never_written_back(self, target, offset, nbytes, stream):
    return memoryview(
        bytearray(right.Capabilities.map_for_writing(self, target, offset, nbytes, stream))
    )


@fault(right.Capabilities, "map_for_writing", MAPPED, "with keeps_contents, a mapped range shows")
def mapping_discards_the_contents(self, target, offset, nbytes, stream):
    view = right.Capabilities.map_for_writing(self, target, offset, nbytes, stream)
    view[:] = bytes(nbytes)
    return view


@fault(right.Capabilities, "map_for_writing", MAPPED, "map_for_writing returns exactly its range")
def mapping_runs_to_the_end_of_the_block(self, target, offset, nbytes, stream):
    return memoryview(target.native[offset:])


@fault(right.Capabilities, "fill", "fill_changes_exactly_its_range", "fill changes nothing outside")
def fill_overruns(self, target, offset, nbytes, pattern, stream):
    right.Capabilities.fill(self, target, offset, nbytes + len(pattern), pattern, stream)


@fault(right.Capabilities, "fill", "fill_changes_exactly_its_range", "fill puts the right bytes")
def fill_repeats_only_the_first_byte(self, target, offset, nbytes, pattern, stream):
    target.at(offset, nbytes)[:] = pattern[0]


@fault(right.Capabilities, "fill", "fill_changes_exactly_its_range", "fill changes nothing when")
def fill_declines_after_starting(self, target, offset, nbytes, pattern, stream):
    target.at(offset, 1)[:] = pattern[0]
    return NotImplemented


@fault(right.Capabilities, "cast", "convert_matches_astype[float32]", "a conversion gives the same")
def bfloat16_ties_round_away_from_zero(self, values, dtype):
    result = values.astype(dtype)
    if (values.dtype, dtype) == ("float32", "bfloat16"):
        rounded = ((values.view("uint32") + 0x8000) >> 16).astype("uint16").view(dtype)
        return np.where(np.isnan(values), result, rounded)
    return result


@fault(right.Capabilities, "cast", "convert_matches_astype[float64]", "a conversion gives the same")
def float64_is_rounded_twice(self, values, dtype):
    return (values.astype("float32") if dtype == "bfloat16" else values).astype(dtype)


@fault(right.Capabilities, "cast", "convert_matches_astype[float16]", "a conversion gives the same")
def subnormals_are_flushed(self, values, dtype):
    if (values.dtype, dtype) == ("float16", "float32"):
        values = np.where(abs(values) < 2**-14, values * 0, values)
    return values.astype(dtype)


@fault(
    right.Capabilities,
    "copy_strided",
    "a_strided_copy_changes_exactly_its_elements[pack reversed]",
    "copy_strided changes exactly",
)
def packing_loses_the_sign_of_a_stride(self, *arguments):
    *others, strides, itemsize, shape, stream = arguments
    right.Capabilities.copy_strided(
        self, *others, tuple(map(abs, strides)), itemsize, shape, stream
    )


@fault(
    right.Capabilities,
    "copy_strided",
    "a_strided_copy_changes_exactly_its_elements[rows]",
    "copy_strided changes exactly",
)
def a_strided_copy_clears_the_gaps(self, target, offset, strides, *others):
    target.native[offset : offset + strides[0]] = 0
    right.Capabilities.copy_strided(self, target, offset, strides, *others)


@fault(
    right.Capabilities, "copy_batch", "a_batch_changes_exactly_its_pieces[False]", "copy_batch c"
)
def a_batch_moves_whole_words(self, *arguments):
    *others, nbytes, stream = arguments
    right.Capabilities.copy_batch(self, *others, nbytes + -nbytes % 4, stream)


@fault(right.Capabilities, "cast", "convert_matches_astype[float32]", "a conversion gives the same")
def a_later_dtype_is_taken_for_its_namesake(self, values, dtype):
    return values.astype(dtype.replace("e4m3fnuz", "e4m3fn")).view(dtype)


@fault(right.Capabilities, "put_product", "blocks_decode_as_ggml_defines_them", "decoding rounds")
def decoding_multiplies_in_float16(self, target, dtype, codes, scales):
    with np.errstate(all="ignore"):
        target[:] = (codes.astype("f2") * scales).astype(dtype).tobytes()


@fault(
    right.Capabilities,
    "decode_scaled",
    "each_code_is_multiplied_by_its_own_scale[float8_e4m3fn]",
    "decoding rounds",
)
def decoding_ignores_its_origin(self, *arguments):
    return right.Capabilities.decode_scaled(self, *arguments[:-1], (0, 0))


@fault(right.Capabilities, "problem", "a_compiler_gives_one_steady_answer", "Compiler.problem ret")
def compiler_problem_is_a_flag(self):
    return False


@fault(right.Capabilities, "call_as_current", "call_as_current_is_transparent", "call_as_current c")
def call_as_current_drops_the_result(self, function):
    function()


@fault(right.Capabilities, "copy_peer", "a_peer_copy_changes_exactly_its_range", "copy_peer puts")
def peer_copy_swaps_its_offsets(self, target, offset, source, start, nbytes, stream):
    target.copy_from(start, source, offset, nbytes, stream)


@fault(right.Capabilities, "view", "a_host_view_is_the_blocks_own_memory", "HostMemory.view shows")
def host_view_is_a_copy(self, handle):
    return handle.native.copy().data


@fault(right.Capabilities, "adopt", "an_adopted_buffer_is_not_copied", "adopt wraps the buffer")
def adoption_copies(self, buffer, nbytes):
    return right.Handle(buffer.copy())


@fault(right.Capabilities, "locate", "locate_shows_which_handles_overlap", "locate gives one place")
def locate_names_the_handle_and_not_the_buffer(self, handle):
    return id(handle), 0


@fault(right.Capabilities, "allocate", "pinned_memory_is_aligned_and_takes_copies", "pinned memory")
def pinned_memory_is_misaligned(self, nbytes):
    return right.Pinned(nbytes, misalignment=16)


@fault(right.Stream, "wait", "a_stream_waits_for_an_event_of_another", "Stream.wait holds later")
def wait_is_ignored(self, event):
    pass


@fault(right.Event, "done", "an_event_becomes_done_when_its_work_ends", "an event is done only")
def event_is_always_done(self):
    return True


@fault(right.Streams, "synchronize", "the_device_can_be_synchronized", "Streams.synchronize waits")
def synchronize_misses_a_stream(self):
    self.all[0].synchronize()


NAMED = "an_export_holds_back_the_consumers_stream"
UNNAMED = "an_export_holds_back_a_consumer_that_names_no_stream"


@fault(exporting.Numbers, "numbered_stream", NAMED, "an export makes the stream that the consumer")
def every_number_names_a_new_stream(self, number):
    return self.streams.create()


@fault(exporting.Numbers, "numbered_stream", UNNAMED, "an export with stream=None makes one")
def none_names_a_stream_that_nobody_uses(self, number):
    return self.streams.create() if number is None else self.streams.all[number]


@fault(exporting.Numbers, "dl_type", UNNAMED, "with no shared default stream, an export waits")
def one_api_device_does_not_wait_on_the_host(self):
    return exporting.ONE_API


@fault(exporting.Objects, "named_stream", NAMED, "an export makes the stream that the consumer")
def every_object_names_our_default_stream(self, argument):
    return self.streams.all[0]


@fault(exporting.Objects, "stream_argument", "stream_objects_lead_back_to_the_stream", "named_str")
def every_stream_is_named_as_the_default(self, stream):
    return self.streams.all[0]


@fault(exporting.Objects, "named_stream", "named_stream_refuses_what_is_not_a_stream", "named_str")
def anything_names_a_stream(self, argument):
    return self.streams.create()


@fault(exporting.Objects, "wait_on_host", "wait_on_host_is_a_flag", "HostWait.wait_on_host is True")
def wait_on_host_is_a_method(self):
    return False
