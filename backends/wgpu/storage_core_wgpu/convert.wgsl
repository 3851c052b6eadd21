// Converts between dtypes of up to 32 bits. The Job describes both, so one shader serves them all.
//
// WGSL's floats may flush subnormals and round either way, so this uses integers alone: an element
// is decoded to its exact value, and rounded once, to nearest with ties to even.

const BOOL = 0u;
const UNSIGNED = 1u;
const SIGNED = 2u;
const FLOAT = 3u;

// The members from `mantissa_bits` on describe floats.
struct Format {
    kind: u32,
    itemsize: u32,
    sign: u32,           // The sign bit. A float without one has no zero and no subnormals either.
    mantissa_bits: u32,
    bias: i32,
    largest: u32,        // The bits of the largest finite value.
    overflow: u32,       // The bits of infinity, or `nan` if there is none.
    nan: u32,            // Where this is the sign bit alone, there is no negative zero.
}

struct Job {
    source: Format,
    result: Format,
    start: u32,          // The range to write, in bytes of the output.
    stop: u32,
    input_start: u32,
}

// If it is finite, its magnitude is significand * 2^exponent.
struct Number {
    significand: u32,
    exponent: i32,
    is_negative: bool,
    is_infinite: bool,
    is_nan: bool,
}

@group(0) @binding(0) var<uniform> job: Job;
@group(0) @binding(1) var<storage, read_write> output: array<u32>;
@group(0) @binding(2) var<storage, read> input: array<u32>;

fn all_bits(format: Format) -> u32 {
    return 0xffffffffu >> (32u - 8u * format.itemsize);
}

// The exponent field of the smallest normal value.
fn lowest_field(format: Format) -> i32 {
    return i32(format.sign != 0u);
}

fn decode_integer(bits: u32, format: Format) -> Number {
    let is_negative = (bits & format.sign) != 0u;
    let magnitude = select(bits, (0u - bits) & all_bits(format), is_negative);
    let significand = select(magnitude, min(bits, 1u), format.kind == BOOL);
    return Number(significand, 0, is_negative, false, false);
}

fn decode_float(bits: u32, format: Format) -> Number {
    let magnitude = bits & ~format.sign;
    let field = i32(magnitude >> format.mantissa_bits);
    let one = 1u << format.mantissa_bits;
    let significand = (magnitude & (one - 1u)) | select(0u, one, field >= lowest_field(format));
    let exponent = max(field, lowest_field(format)) - format.bias - i32(format.mantissa_bits);
    let is_infinite = (magnitude == format.overflow) & (format.overflow != format.nan);
    let is_nan = (bits == format.nan) | ((magnitude > format.largest) & !is_infinite);
    return Number(significand, exponent, (bits & format.sign) != 0u, is_infinite, is_nan);
}

// Truncates towards zero, and wraps.
fn encode_integer(number: Number, format: Format) -> u32 {
    let distance = u32(abs(number.exponent));
    let shifted = select(
        number.significand << distance, number.significand >> distance, number.exponent < 0
    );
    let magnitude = select(shifted, 0u, distance >= 32u);
    let wrapped = select(magnitude, 0u - magnitude, number.is_negative) & all_bits(format);
    return select(wrapped, u32((number.significand != 0u) | number.is_nan), format.kind == BOOL);
}

// Shifts right by 2 or more.
fn shift_rounding(bits: u32, distance: u32) -> u32 {
    let halves = bits >> (distance - 1u);
    let kept = halves >> 1u;
    let is_above_tie = (bits << (33u - distance)) != 0u;
    return select(kept + (halves & (kept | u32(is_above_tie)) & 1u), 0u, distance > 32u);
}

fn encode_float(number: Number, format: Format) -> u32 {
    let is_zero = number.significand == 0u;
    let zeros = countLeadingZeros(number.significand | 1u);
    let exact_field = number.exponent + 31 - i32(zeros) + format.bias;
    let field = max(exact_field, lowest_field(format));
    let dropped = 31u - format.mantissa_bits + u32(field - exact_field);
    let rounded = shift_rounding(number.significand << zeros, dropped);
    // The leading one of `rounded` adds to the field, as does a carry out of the mantissa.
    let sum = ((field - 1) << format.mantissa_bits) + i32(rounded);
    let finite = select(u32(max(sum, 0)), 0u, is_zero);

    let overflows = number.is_infinite | (finite > format.largest);
    let has_no_code = (format.sign == 0u) & (is_zero | number.is_negative);
    let magnitude = select(
        select(finite, format.overflow, overflows), format.nan, number.is_nan | has_no_code
    );
    let keeps_sign = (magnitude != 0u) | (format.nan != format.sign);
    return magnitude | select(0u, format.sign, number.is_negative & keeps_sign);
}

fn convert_element(bits: u32, source: Format, result: Format) -> u32 {
    var number: Number;
    if source.kind == FLOAT {
        number = decode_float(bits, source);
    } else {
        number = decode_integer(bits, source);
    }
    if result.kind == FLOAT {
        return encode_float(number, result);
    }
    return encode_integer(number, result);
}

// One invocation owns one word of the output, and keeps those of its bytes that are out of range.
@compute @workgroup_size(256)
fn convert(@builtin(global_invocation_id) id: vec3<u32>) {
    let word = job.start / 4u + id.x;
    let source = job.source;
    let result = job.result;
    if 4u * word >= job.stop {
        return;
    }
    let first = max(4u * word, job.start);
    let stop = min(4u * word + 4u, job.stop);
    let index = (first - job.start) >> firstTrailingBit(result.itemsize);
    var origin = job.input_start + index * source.itemsize;
    var value = output[word];
    for (var byte = first; byte < stop; byte += result.itemsize) {
        let bits = (input[origin >> 2u] >> (8u * (origin & 3u))) & all_bits(source);
        let shift = 8u * (byte & 3u);
        value &= ~(all_bits(result) << shift);
        value |= convert_element(bits, source, result) << shift;
        origin += source.itemsize;
    }
    output[word] = value;
}
