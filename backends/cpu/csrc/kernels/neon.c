/* The set for aarch64, which always has NEON. Plain C already makes the most of copy and fill. */
#include "kernels/kernels.h"

#ifdef AARCH64
#include "kernels/neon_lanes.h"

typedef uint8x16_t Vector;

#define ZIP(out, a, b, type)                                                                       \
    out[0] = vreinterpretq_u8_##type(                                                              \
        vzip1q_##type(vreinterpretq_##type##_u8(a), vreinterpretq_##type##_u8(b))),                \
    out[1] = vreinterpretq_u8_##type(                                                              \
        vzip2q_##type(vreinterpretq_##type##_u8(a), vreinterpretq_##type##_u8(b)))

INLINE void zip(Vector *out, Vector a, Vector b, size_t size) {
    switch (size) {
    case 1: out[0] = vzip1q_u8(a, b), out[1] = vzip2q_u8(a, b); break;
    case 2: ZIP(out, a, b, u16); break;
    case 4: ZIP(out, a, b, u32); break;
    default: ZIP(out, a, b, u64);
    }
}

INLINE Vector load_squares(const char *source, ptrdiff_t square_stride) {
    return load(source);
}

INLINE void store_squares(char *target, Vector vector) {
    store(target, vector);
}

#include "kernels/steps.h"
#include "kernels/transpose.h"

static const StepTable steps = STEP_TABLE;

static void pack(Tile tile) {
    pack_with_vectors(tile);
}

const Kernels neon_kernels = {
    .name = "neon",
    .copy = portable_copy,
    .steps = &steps,
    .fill = portable_fill,
    .pack = pack,
    .fence = portable_fence,
};
#endif
