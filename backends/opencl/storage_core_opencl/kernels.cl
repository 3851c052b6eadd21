// Conversion and gather, with one work item for each element of the target.
//
// Floats travel as their bits and are rounded with integers, to nearest and ties to even. The
// result then depends neither on cl_khr_fp16 nor on whether the device flushes subnormals.

#define FLOAT32_INFINITY 0x7f800000u
#define FLOAT16_INFINITY 0x7c00u
#define FLOAT16_NAN 0x7e00u
#define FLOAT16_MIN_NORMAL 0x0400u
#define REBIAS ((127u - 15u) << 23)  // From float16's exponent to float32's.

uint shift_rounding(uint bits, uint shift) {
    uint is_odd = (bits >> shift) & 1u;
    return (bits + (1u << (shift - 1u)) - 1u + is_odd) >> shift;
}

// Every conversion widens to float32, which is exact, and narrows from there.

uint widen_float32(uint bits) { return bits; }

uint narrow_float32(uint bits) { return bits; }

uint widen_bfloat16(uint bits) { return bits << 16; }

uint narrow_bfloat16(uint bits) {
    bool is_nan = (bits & 0x7fffffffu) > FLOAT32_INFINITY;
    // A NaN gets the quiet bit, since all of its payload may be in the half that is cut off.
    return is_nan ? (bits >> 16) | 0x40u : shift_rounding(bits, 16u);
}

uint widen_float16(uint bits) {
    uint sign = (bits & 0x8000u) << 16;
    uint magnitude = bits & 0x7fffu;
    if (magnitude >= FLOAT16_INFINITY) return sign | FLOAT32_INFINITY | (magnitude << 13);
    if (magnitude >= FLOAT16_MIN_NORMAL) return sign | ((magnitude << 13) + REBIAS);
    return sign | as_uint((float)(int)magnitude * 0x1p-24f);  // Exact, and never subnormal.
}

uint narrow_float16(uint bits) {
    uint sign = (bits >> 16) & 0x8000u;
    uint magnitude = bits & 0x7fffffffu;
    if (magnitude > FLOAT32_INFINITY) return sign | FLOAT16_NAN;
    if (magnitude >= REBIAS + (FLOAT16_MIN_NORMAL << 13)) {
        uint rounded = shift_rounding(magnitude - REBIAS, 13u);
        return sign | (rounded < FLOAT16_INFINITY ? rounded : FLOAT16_INFINITY);
    }
    // A subnormal counts units of 2^-24. From 25 bits on, every shift gives zero.
    uint significand = (magnitude & 0x7fffffu) | 0x800000u;
    uint shift = 126u - (magnitude >> 23);
    return sign | shift_rounding(significand, shift < 25u ? shift : 25u);
}

#define CONVERT(from, From, to, To)                                                  \
    kernel void from##_to_##to(long count, global To *target, long start,            \
                               global const From *source, long source_start) {       \
        long i = get_global_id(0);                                                   \
        if (i >= count) return;                                                      \
        target[start + i] = (To)narrow_##to(widen_##from(source[source_start + i])); \
    }

CONVERT(float32, uint, float16, ushort)
CONVERT(float32, uint, bfloat16, ushort)
CONVERT(float16, ushort, float32, uint)
CONVERT(float16, ushort, bfloat16, ushort)
CONVERT(bfloat16, ushort, float32, uint)
CONVERT(bfloat16, ushort, float16, ushort)

typedef struct {
    long length;
    long stride;
} Axis;

// How far the element at `index`, in C order, lies from the first.
long displacement(long index, global const Axis *axes, int ndim) {
    long distance = 0;
    for (int axis = ndim - 1; axis > 0; axis--) {
        long outer = index / axes[axis].length;
        distance += (index - outer * axes[axis].length) * axes[axis].stride;
        index = outer;
    }
    return distance + index * axes[0].stride;
}

#define GATHER(itemsize, Item)                                                  \
    kernel void gather_##itemsize(long count, global Item *target, long start,  \
                                  global const Item *source, long source_start, \
                                  global const Axis *axes, int ndim) {          \
        long i = get_global_id(0);                                              \
        if (i >= count) return;                                                 \
        target[start + i] = source[source_start + displacement(i, axes, ndim)]; \
    }

GATHER(1, uchar)
GATHER(2, ushort)
GATHER(4, uint)
GATHER(8, ulong)
GATHER(16, ulong2)
