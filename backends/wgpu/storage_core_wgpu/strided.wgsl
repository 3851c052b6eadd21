// Copies elements with strides on both ends.
//
// A row is a run of elements that are neighbours in the output, and may be a single element. One
// invocation writes one slot of a row. Offsets and steps count bytes, and a negative step relies on
// the wrapping of u32.

struct Axis {
    length: u32,
    step: u32,
    @size(8) input_step: u32,
}

struct Job {
    invocations: u32,
    start: u32,          // The first element, in the output and in the input.
    input_start: u32,
    row_bytes: u32,
    row_slots: u32,
    itemsize_log2: u32,
    input_step: u32,     // From one element of a row to the next.
    ndim: u32,
    axes: array<Axis, 24>,  // Those that lead to a row, innermost first.
}

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read_write> output: array<atomic<u32>>;
@group(0) @binding(2) var<storage, read> input: array<u32>;
@group(0) @binding(1) var<storage, read_write> output_vectors: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read> input_vectors: array<vec4<u32>>;

// Which slot of its row an invocation has, and where that row lies.
struct Slot {
    number: u32,
    start: u32,
    stop: u32,
    input_start: u32,
}

fn locate(invocation: u32) -> Slot {
    var row = invocation / job.row_slots;
    var slot = Slot(invocation - row * job.row_slots, job.start, 0u, job.input_start);
    for (var number = 0u; number < job.ndim; number++) {
        let axis = job.axes[number];
        let outer = row / axis.length;
        let index = row - outer * axis.length;
        slot.start += index * axis.step;
        slot.input_start += index * axis.input_step;
        row = outer;
    }
    // The spare invocations of the last workgroup get a row that stops at 0.
    slot.stop = select(0u, slot.start + job.row_bytes, invocation < job.invocations);
    return slot;
}

// Another invocation may own the word's other bytes, so only the masked bits are flipped.
fn store(word: u32, value: u32, mask: u32) {
    if mask == 0xffffffffu {
        atomicStore(&output[word], value);
    } else {
        atomicXor(&output[word], (atomicLoad(&output[word]) ^ value) & mask);
    }
}

// Copies any rows. A slot is four words.
@compute @workgroup_size(256)
fn elements(@builtin(global_invocation_id) id: vec3<u32>) {
    let slot = locate(id.x);
    let start = slot.start;
    let itemsize_log2 = job.itemsize_log2;
    let input_step = job.input_step;

    // An element moves in grains: whole, or word by word if it is wider than one.
    let itemsize = 1u << itemsize_log2;
    let grain = min(itemsize, 4u);
    let grain_mask = 0xffffffffu >> (32u - 8u * grain);
    let slot_start = (start & ~3u) + 16u * slot.number;
    let stop = min(slot_start + 16u, slot.stop);
    var value = 0u;
    var mask = 0u;
    for (var byte = max(slot_start, start); byte < stop; byte += grain) {
        let in_row = byte - start;
        let element = slot.input_start + (in_row >> itemsize_log2) * input_step;
        let origin = element + (in_row & (itemsize - 1u));
        let bits = (input[origin >> 2u] >> (8u * (origin & 3u))) & grain_mask;
        value |= bits << (8u * (byte & 3u));
        mask |= grain_mask << (8u * (byte & 3u));
        if ((byte + grain) & 3u) == 0u || byte + grain == stop {
            store(byte >> 2u, value, mask);
            value = 0u;
            mask = 0u;
        }
    }
}

// The 16 bytes that begin `skip` bytes into `low`.
fn shifted(low: vec4<u32>, high: vec4<u32>, skip: u32) -> vec4<u32> {
    let by_two = (skip & 8u) != 0u;
    let head = select(low, vec4(low.zw, high.xy), by_two);
    let tail = select(high.xy, high.zw, by_two);
    let by_one = (skip & 4u) != 0u;
    let words = select(head, vec4(head.yzw, tail.x), by_one);
    let next = vec4(words.yzw, select(tail.x, tail.y, by_one));
    let bits = vec4(8u * (skip & 3u));
    // Two shifts, since a shift by 32 would be taken as one by 0.
    return (words >> bits) | ((next << vec4(1u)) << (31u - bits));
}

// Copies rows that are contiguous in the input too, but only the aligned 16-byte vectors of the
// output that lie wholly inside them. A slot is four vectors.
@compute @workgroup_size(256)
fn vectors(@builtin(global_invocation_id) id: vec3<u32>) {
    let slot = locate(id.x);
    let first = (slot.start + 15u) / 16u + 4u * slot.number;
    let stop = min(first + 4u, slot.stop / 16u);
    let origin = slot.input_start + 16u * first - slot.start;
    // A vector beyond the input only ever supplies bytes that are shifted out.
    let last = arrayLength(&input_vectors) - 1u;
    var index = origin / 16u;
    var low = input_vectors[min(index, last)];
    for (var vector = first; vector < stop; vector++) {
        index++;
        let high = input_vectors[min(index, last)];
        output_vectors[vector] = shifted(low, high, origin & 15u);
        low = high;
    }
}
