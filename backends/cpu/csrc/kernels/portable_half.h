/* Converts one value between float32 and float16, as bit patterns, like the instructions do. */
#pragma once

#include <string.h>

#include "kernels/kernels.h"

enum {
    F16_INFINITY = 0x7c00,
    F16_QUIET = 0x0200,
    F16_SMALLEST_NORMAL = 0x0400,
    /* float16 has 13 fewer mantissa bits, and its exponent's bias is smaller by 112. */
    F16_SHIFT = 13,
    F16_REBIAS = 112 << 23,
};

INLINE uint32_t shift_rounding(uint32_t bits, uint32_t shift) {
    uint32_t below_half = (1u << (shift - 1)) - 1;
    return (bits + below_half + (bits >> shift & 1)) >> shift;
}

INLINE uint16_t f32_to_f16(uint32_t bits) {
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude > F32_INFINITY)
        return sign | F16_INFINITY | F16_QUIET | (magnitude >> F16_SHIFT & 0x3ff);
    if (magnitude >= F16_REBIAS + (F16_INFINITY << F16_SHIFT))
        return sign | F16_INFINITY;
    if (magnitude >= F16_REBIAS + (F16_SMALLEST_NORMAL << F16_SHIFT))
        return sign | shift_rounding(magnitude - F16_REBIAS, F16_SHIFT);

    /* A subnormal counts units of 2^-24. */
    uint32_t mantissa = (magnitude & 0x7fffff) | 0x800000, shift = 126 - (magnitude >> 23);
    return sign | (shift > 24 ? 0 : shift_rounding(mantissa, shift));
}

INLINE uint32_t f16_to_f32(uint16_t bits) {
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
    if (magnitude > F16_INFINITY)
        return sign | F32_INFINITY | F32_QUIET | magnitude << F16_SHIFT;
    if (magnitude == F16_INFINITY)
        return sign | F32_INFINITY;
    if (magnitude >= F16_SMALLEST_NORMAL)
        return sign | ((magnitude << F16_SHIFT) + F16_REBIAS);

    float exact = (float)magnitude * 0x1p-24f;
    memcpy(&magnitude, &exact, sizeof exact);
    return sign | magnitude;
}
