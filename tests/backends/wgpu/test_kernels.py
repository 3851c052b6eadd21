"""A user's own WebGPU code beside ours."""

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_module
from tests.support.processes import run_python

wgpu = need_module("wgpu")

USAGE = "STORAGE|COPY_SRC|COPY_DST"
DOUBLE = """
@group(0) @binding(0) var<storage, read_write> values: array<f32>;
@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3<u32>) { values[id.x] *= 2.0; }
"""


def test_a_users_shader_runs_on_a_slice(device):
    storage, context = (
        sc.asstorage(np.arange(70, dtype="float32"), device=device),
        sc.runtime(device),
    )
    module = context.create_shader_module(code=DOUBLE)
    pipeline = context.create_compute_pipeline(layout="auto", compute={"module": module})
    with storage[64:67].native(write=True) as v:
        resource = {"buffer": v.buffer, "offset": v.byte_offset, "size": v.nbytes}
        group = context.create_bind_group(
            layout=pipeline.get_bind_group_layout(0), entries=[{"binding": 0, "resource": resource}]
        )
        encoder = context.create_command_encoder()
        compute = encoder.begin_compute_pass()
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, group)
        compute.dispatch_workgroups(3)
        compute.end()
        context.queue.submit([encoder.finish()])
    assert storage[63:68].tolist() == [63, 128, 130, 132, 67]


def test_a_users_buffer_is_adopted(device):
    buffer = sc.runtime(device).create_buffer_with_data(data=bytes(range(8)), usage=USAGE)
    assert sc.from_native(buffer, 5, "uint8", device, byte_offset=3).tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"size": 8, "usage": "STORAGE"}, sc.InvalidArgumentError, "COPY_SRC"),
        ({"size": 8, "mapped_at_creation": True}, sc.InvalidArgumentError, "unmap"),
        ({"size": 7}, sc.OutOfBoundsError, "whole 4-byte words"),
    ],
)
def test_an_unusable_buffer_is_refused(device, options, error, message):
    buffer = sc.runtime(device).create_buffer(**{"usage": USAGE, **options})
    with pytest.raises(error, match=message):
        sc.from_native(buffer, 7, "uint8", device)


def test_buffers_that_would_abort_wgpu_do_not(device):
    run_python(f"""
        import pytest
        import storage_core as sc

        context = sc.runtime("{device}")
        destroyed = context.create_buffer(size=8, usage="{USAGE}")
        destroyed.destroy()
        foreign = context.adapter.request_device_sync().create_buffer(size=8, usage="{USAGE}")
        for buffer in (destroyed, foreign):
            with pytest.raises(sc.StorageError, match="destroyed or belongs to another"):
                sc.from_native(buffer, 8, "uint8", "{device}")

        with sc.full(4, 9, "uint8", "{device}").native(write=False) as v:
            kept = v.buffer
        del v
        sc.empty_cache()
        assert sc.memory_stats("{device}").reserved_bytes == 0
        assert bytes(context.queue.read_buffer(kept, 0, 4)) == bytes([9] * 4)
    """)
