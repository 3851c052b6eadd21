"""What an inference engine does for each token, against the same work with no library.

After each race, the results of both sides are compared.
"""

import math

import numpy as np
import pyopencl as cl

import storage_core as sc
from benchmarks.harness import KIB, Job
from benchmarks.operands import OPENCL, opencl_queue, weights
from docs.examples.generate.cache import PAGE_SIZE, Sequence
from docs.examples.generate.chat import TURN, Chat
from docs.examples.generate.kernels import GROUP_SIZE
from storage_core._base.trees import leaves
from tests.support.parts import SMOLLM, need_checkpoint, need_model_folder

# Small calls are queued this many at a time and then awaited, as an engine queues them.
BURST = 256

KERNELS = """
kernel void add(global const float *x, global const float *w, global float *y) {
    y[get_global_id(0)] = x[get_global_id(0)] + w[get_global_id(0)];
}
kernel void embed(global const ushort *table, global uint *x, long token) {
    x[get_global_id(0)] = (uint)table[token * get_global_size(0) + get_global_id(0)] << 16;
}
"""


def run(report):
    queue = opencl_queue()
    report.section(f"An engine's work on {queue.device.name}")
    launch(report, queue)
    write_position(report, queue)
    put_pages(report, queue)
    decoding_step(report, queue)
    spill_and_return(report, queue)


def bare_copy(queue, tensor):
    """Make a plain PyOpenCL buffer with the bytes of `tensor`."""
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(queue.context, flags, hostbuf=tensor.tobytes())


def bare_kernel(queue, name, types):
    kernel = cl.Kernel(cl.Program(queue.context, KERNELS).build(), name)
    kernel.set_scalar_arg_dtypes(types)
    return kernel


def require_same_bytes(queue, tensor, buffer):
    theirs = bytearray(buffer.size)
    cl.enqueue_copy(queue, theirs, buffer)
    assert tensor.tobytes() == theirs, "the two sides did not do the same work"


def launch(report, queue):
    add = bare_kernel(queue, "add", [None] * 3)
    x, w, y = (sc.full(16, value, "float32", OPENCL) for value in (1, 2, 0))
    bare_x, bare_w, bare_y = (bare_copy(queue, storage) for storage in (x, w, y))

    def ours():
        for _ in range(BURST):
            with sc.native(read=[x, w], write=[y]) as (vx, vw, vy):
                add(vy.stream, (16,), None, vx.buffer, vw.buffer, vy.buffer)
        sc.synchronize(OPENCL)

    def bare():
        for _ in range(BURST):
            add(queue, (16,), None, bare_x, bare_w, bare_y)
        queue.finish()

    work = f"sc.native over three, and a tiny kernel, x{BURST}"
    report.compare(work, ours, {"PyOpenCL": bare}, target=0.7)
    require_same_bytes(queue, y, bare_y)


def write_position(report, queue):
    cache = sc.zeros((8, 512, 64), "float32", OPENCL)
    key = sc.Tensor(weights(2 * KIB).storage.to(OPENCL), (8, 64))
    bare_cache, bare_key = bare_copy(queue, cache), bare_copy(queue, key)
    row = 64 * 4

    def ours():
        for _ in range(BURST):
            cache[:, 7] = key
        sc.synchronize(OPENCL)

    def bare():
        for _ in range(BURST):
            cl.enqueue_copy(
                queue,
                bare_cache,
                bare_key,
                src_origin=(0, 0),
                dst_origin=(7 * row, 0),
                region=(row, 8),
                src_pitches=(row,),
                dst_pitches=(512 * row,),
            )
        queue.finish()

    report.compare(f"cache[:, 7] = key, x{BURST}", ours, {"a rectangular copy": bare}, target=0.7)
    require_same_bytes(queue, cache, bare_cache)


def put_pages(report, queue):
    count, page = 2048, 8 * KIB
    source = weights(count * page)
    pages, rows = sc.Tensor(source.storage, (count, page // 4)), source.array.reshape(count, -1)
    cache = sc.zeros((4 * count, page // 4), "float32", OPENCL)
    bare_cache = bare_copy(queue, cache)
    indices = np.random.default_rng(0).permutation(len(cache))[:count].tolist()

    def ours():
        cache.put(indices, pages, axis=0)
        sc.synchronize(OPENCL)

    def bare():
        # PyOpenCL waits for a copy whose event is dropped, so the events are kept.
        events = [
            cl.enqueue_copy(queue, bare_cache, row, dst_offset=index * page, is_blocking=False)
            for index, row in zip(indices, rows, strict=True)
        ]
        events[-1].wait()

    work = "put of 2,048 pages of 8 KiB, from the host"
    report.compare(work, ours, {"a loop of enqueue_copy": bare}, target=2.5)
    require_same_bytes(queue, cache, bare_cache)


def decoding_step(report, queue):
    chat = Chat(need_model_folder(SMOLLM), OPENCL, context=256)
    model = chat.model
    with model.cache.fork(chat.system) as sequence:
        prompt = chat.tokenizer.encode(TURN.format("What is the capital of France?")).ids
        token = int(model.forward(prompt, sequence).argmax())
        pages, position = sequence.pages, sequence.length
        assert position % PAGE_SIZE, "the repeated step must not take a new page"
        bare_model = BareModel(model, queue)

        def ours():
            return model.forward([token], Sequence(pages, position))

        def bare():
            return bare_model.step(token, pages, position)

        work = "one decoding step of the example"
        report.compare(work, ours, {"PyOpenCL": bare}, target=0.9, rounds=25)
        assert np.array_equal(ours(), bare()), "the two sides did not do the same work"


class BareModel:
    """The example's kernels on plain buffers. All is allocated ahead, and nothing is guarded."""

    def __init__(self, model, queue):
        def scratch(floats):
            return cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4 * floats)

        self.queue = queue
        self.kernels, self.kv_width = model.kernels, model.kv_width
        self.embed = bare_kernel(queue, "embed", [None, None, np.int64])
        self.embedding, self.norm = bare_copy(queue, model.embedding), bare_copy(queue, model.norm)
        self.layers = [[bare_copy(queue, w) for w in leaves(vars(each))] for each in model.layers]
        self.cache = bare_copy(queue, model.cache.pages)
        self.vocabulary, self.width = model.embedding.shape
        self.qkv_width, self.mlp_width = sum(map(len, model.layers[0].qkv)), len(model.layers[0].up)
        self.x, self.y = scratch(self.width), scratch(self.width)
        self.qkv, self.hidden = scratch(self.qkv_width), scratch(self.mlp_width)
        self.logits, self.page_table = scratch(self.vocabulary), scratch(model.cache.pages.shape[1])

    def launch(self, name, items, *arguments):
        group = math.gcd(items, GROUP_SIZE), 1
        self.kernels.compiled[name](self.queue, (items, 1), group, *arguments)

    def step(self, token, pages, position):
        queue, launch, width, heads = self.queue, self.launch, self.width, self.kernels.heads
        x, y, qkv, hidden, cache = self.x, self.y, self.qkv, self.hidden, self.cache
        pairs = (heads + self.kernels.kv_heads) * self.kernels.head_size // 2
        row = 4 * self.kv_width
        slot = pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE

        cl.enqueue_copy(queue, self.page_table, np.array(pages, np.int32))
        self.embed(queue, (width,), None, self.embedding, x, token)
        starts = range(0, cache.size, cache.size // len(self.layers))
        for start, layer in zip(starts, self.layers, strict=True):
            attention_norm, q, k, v, output, mlp_norm, gate, up, down = layer
            launch("rms_norm", 1, x, 0, attention_norm, 0, y, 0, width)
            launch("project", self.qkv_width, y, 0, q, 0, k, 0, v, 0, qkv, 0, width)
            launch("rope", pairs, qkv, 0, position)
            to = start + slot * row
            cl.enqueue_copy(queue, cache, qkv, byte_count=row, src_offset=4 * width, dst_offset=to)
            launch("attend", heads, qkv, 0, cache, start, self.page_table, 0, y, 0, position)
            launch("add_linear", width, y, 0, output, 0, x, 0, width)
            launch("rms_norm", 1, x, 0, mlp_norm, 0, y, 0, width)
            launch("swiglu", self.mlp_width, y, 0, gate, 0, up, 0, hidden, 0, width)
            launch("add_linear", width, hidden, 0, down, 0, x, 0, self.mlp_width)
        launch("rms_norm", 1, x, 0, self.norm, 0, y, 0, width)
        launch("linear", self.vocabulary, y, 0, self.embedding, 0, self.logits, 0, width)
        logits = np.empty(self.vocabulary, np.float32)
        cl.enqueue_copy(queue, logits, self.logits)
        return logits


def spill_and_return(report, queue):
    model = list(sc.load(need_checkpoint(SMOLLM), OPENCL).values())
    buffers = [bare_copy(queue, tensor) for tensor in model]
    pairs = [(buffer, np.ones(buffer.size, np.uint8)) for buffer in buffers]

    def mark_written():
        """Without this, only the first spill would have to download."""
        with sc.native(write=model):
            pass
        sc.synchronize(OPENCL)

    def ours():
        sc.spill(model)
        sc.prefetch(model)
        sc.synchronize(OPENCL)

    def bare():
        events = [cl.enqueue_copy(queue, host, buffer, is_blocking=False) for buffer, host in pairs]
        events[-1].wait()
        events = [cl.enqueue_copy(queue, buffer, host, is_blocking=False) for buffer, host in pairs]
        events[-1].wait()

    work = "spill of a model just written, and its return"
    report.compare(work, Job(ours, mark_written), {"downloads and uploads": bare}, target=0.9)

    mark_written()
    before = sc.memory_stats(OPENCL)
    ours()
    after, nbytes = sc.memory_stats(OPENCL), sum(tensor.nbytes for tensor in model)
    assert after.downloaded_bytes - before.downloaded_bytes >= nbytes
    assert after.uploaded_bytes - before.uploaded_bytes >= nbytes
    for tensor, buffer in zip(model, buffers, strict=True):
        require_same_bytes(queue, tensor, buffer)
