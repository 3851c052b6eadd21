// Writes any range of bytes, which WebGPU's own copies cannot: they move whole 4-byte words.
// One invocation owns one word of the output, and keeps those of its bytes that are out of range.

struct Job {
    pattern: vec4<u32>,  // For fill: 16 bytes, repeated from the start of the output.
    start: u32,          // The range to write, in bytes of the output.
    stop: u32,
    input_start: u32,    // For copy: the byte of the input that goes to `start`.
}

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read_write> output: array<u32>;
@group(0) @binding(2) var<storage, read> input: array<u32>;

fn store(word: u32, value: u32) {
    let first = 4u * word;
    let before = max(job.start, first) - first;
    let after = first + 4u - min(job.stop, first + 4u);
    let mask = (0xffffffffu << (8u * before)) & (0xffffffffu >> (8u * after));
    output[word] = (output[word] & ~mask) | (value & mask);
}

// Words beyond either end of the input only ever supply bytes that `store` masks out.
fn load(word: i32) -> u32 {
    return input[clamp(word, 0, i32(arrayLength(&input)) - 1)];
}

@compute @workgroup_size(256)
fn fill(@builtin(global_invocation_id) id: vec3<u32>) {
    let word = job.start / 4u + id.x;
    if 4u * word < job.stop {
        store(word, job.pattern[word % 4u]);
    }
}

@compute @workgroup_size(256)
fn copy(@builtin(global_invocation_id) id: vec3<u32>) {
    let word = job.start / 4u + id.x;
    if 4u * word < job.stop {
        let byte = i32(4u * word + job.input_start) - i32(job.start);
        let shift = 8u * u32(byte & 3);
        var value = load(byte >> 2u) >> shift;
        if shift != 0u {
            value |= load((byte >> 2u) + 1) << (32u - shift);
        }
        store(word, value);
    }
}
