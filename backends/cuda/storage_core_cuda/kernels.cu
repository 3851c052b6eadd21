// Fill, conversion and gather. This text is both CUDA and plain C, so that the tests can run it
// without a GPU, and it includes nothing, so that NVRTC needs no toolkit.

#ifdef __CUDACC_RTC__
#define KERNEL extern "C" __global__ void
#define HELPER static __device__ inline
#else
#define KERNEL void
#define HELPER static inline
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#ifdef __CUDACC_RTC__
typedef struct __align__(16) { u64 low, high; } u128;
#else
typedef struct { u64 low, high; } u128;
#endif

// Shares 0..count among the threads of a grid of any size.
#define FOR_EACH(i, count)                                                  \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count);   \
         i += (i64)gridDim.x * blockDim.x)

// ---- Fill

// `low` and `high` are what every aligned 16-byte word of the range must hold. The first and the
// last word may lie partly outside it.
KERNEL fill(u8 *target, i64 nbytes, u64 low, u64 high) {
    const u128 pattern = {low, high};
    const i64 skew = (i64)((u64)target % 16);
    FOR_EACH(word, (skew + nbytes + 15) / 16) {
        const i64 start = word * 16 - skew;
        if (start >= 0 && start + 16 <= nbytes) {
            *(u128 *)(target + start) = pattern;
            continue;
        }
        for (int byte = 0; byte < 16; byte++) {
            if (start + byte >= 0 && start + byte < nbytes)
                target[start + byte] = (u8)((byte < 8 ? low : high) >> (byte % 8 * 8));
        }
    }
}

// ---- Conversion, on bit patterns: no compiler flag can flush a subnormal or change a rounding.

#define SIGN 0x80000000u
#define INFINITE 0x7f800000u
#define FLOAT16_REBIAS ((127u - 15u) << 23)

// Drops the low `bits` bits, rounding to nearest and ties to even.
HELPER u32 round_off(u32 value, u32 bits) {
    return (value + (1u << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

HELPER u32 from_float32(u32 value) { return value; }

HELPER u32 to_float32(u32 value) { return value; }

HELPER u32 from_bfloat16(u32 value) { return value << 16; }

HELPER u32 to_bfloat16(u32 value) {
    if ((value & ~SIGN) > INFINITE) return value >> 16 | 0x40;  // Rounding could lose a NaN.
    return round_off(value, 16);
}

HELPER u32 from_float16(u32 value) {
    const u32 sign = value << 16 & SIGN, magnitude = value & 0x7fff;
    if (magnitude >= 0x7c00) return sign | INFINITE | magnitude << 13;
    if (magnitude >= 0x0400) return sign | ((magnitude << 13) + FLOAT16_REBIAS);
    if (magnitude == 0) return sign;
    u32 shifts = 0;
    while (magnitude << shifts < 0x0400) shifts++;
    return sign | ((magnitude << shifts << 13) + FLOAT16_REBIAS - (shifts << 23));
}

HELPER u32 to_float16(u32 value) {
    const u32 sign = (value & SIGN) >> 16, magnitude = value & ~SIGN;
    const int exponent = (int)(magnitude >> 23) - 127;
    if (magnitude > INFINITE) return sign | 0x7e00;
    if (exponent > 15) return sign | 0x7c00;
    if (exponent >= -14) return sign | round_off(magnitude - FLOAT16_REBIAS, 13);
    if (exponent < -25) return sign;
    return sign | round_off((magnitude & 0x7fffff) | 0x800000, (u32)(-1 - exponent));
}

// Widening to float32 is exact, so every pair rounds only once.
#define CONVERT(source_dtype, Source, dtype, Target)                                            \
    KERNEL convert_##source_dtype##_to_##dtype(u8 *target, const u8 *source, i64 count) {       \
        FOR_EACH(i, count) {                                                                    \
            const u32 wide = from_##source_dtype(((const Source *)source)[i]);                  \
            ((Target *)target)[i] = (Target)to_##dtype(wide);                                   \
        }                                                                                       \
    }

CONVERT(float32, u32, float16, u16)
CONVERT(float32, u32, bfloat16, u16)
CONVERT(float16, u16, float32, u32)
CONVERT(float16, u16, bfloat16, u16)
CONVERT(bfloat16, u16, float32, u32)
CONVERT(bfloat16, u16, float16, u16)

// ---- Gather

// Must match LAYOUT in kernels.py. Strides count bytes.
typedef struct {
    i64 ndim;
    i64 shape[64];
    i64 strides[64];
} Layout;

#define GATHER(width, Word)                                                                     \
    KERNEL gather_##width(u8 *target, const u8 *source, i64 count, const Layout layout) {       \
        FOR_EACH(i, count) {                                                                    \
            i64 rest = i, offset = 0;                                                           \
            for (int axis = (int)layout.ndim - 1; axis > 0; axis--) {                           \
                offset += rest % layout.shape[axis] * layout.strides[axis];                     \
                rest /= layout.shape[axis];                                                     \
            }                                                                                   \
            offset += rest * layout.strides[0];                                                 \
            ((Word *)target)[i] = *(const Word *)(source + offset);                             \
        }                                                                                       \
    }

GATHER(1, u8)
GATHER(2, u16)
GATHER(4, u32)
GATHER(8, u64)
GATHER(16, u128)
