/* The steps from quantized weights to float32, written once for every set. They never stream.
 *
 * Every product of a GGUF block's numbers fits float32's mantissa, so a compiler that fuses a
 * multiplication with an addition changes no bit.
 */
#pragma once

#include "kernels/portable_half.h"

SIMD INLINE Words floats(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return words(bits);
}

SIMD INLINE void put(char *target, size_t index, Words values) {
    memcpy(target + index * sizeof(float), &values, sizeof values);
}

INLINE float half_at(const char *source) {
    uint16_t half;
    memcpy(&half, source, sizeof half);
    uint32_t bits = f16_to_f32(half);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Takes `width` bits of each byte, from bit `lowest` up. */
SIMD INLINE Words load_bits(const char *source, int lowest, int width) {
    return both(shift_right(load_u8(source), lowest), words((1u << width) - 1));
}

SIMD INLINE Words scaled(Words code, int zero, float scale) {
    return multiply_f32(i32_to_f32(add(code, words((uint32_t)-zero))), floats(scale));
}

/* A float16 scale and 16 bytes, whose low nibbles are the first 16 codes. */
SIMD INLINE void Q4_0_block(char *restrict target, const char *restrict block) {
    float scale = half_at(block);
    for (size_t i = 0; i < 16; i += LANES) {
        put(target, i, scaled(load_bits(block + 2 + i, 0, 4), 8, scale));
        put(target, 16 + i, scaled(load_bits(block + 2 + i, 4, 4), 8, scale));
    }
}

/* A float16 scale and 32 signed bytes. */
SIMD INLINE void Q8_0_block(char *restrict target, const char *restrict block) {
    float scale = half_at(block);
    for (size_t i = 0; i < 32; i += LANES)
        put(target, i, scaled(load_i8(block + 2 + i), 0, scale));
}

/* Eight groups of 32 codes, each with a scale and a minimum of six bits. Two float16 give the units
 * of those, and 12 bytes pack them. Q5_K's fifth bits follow, and then the nibbles. */
SIMD INLINE void block_with_minimums(char *restrict target, const char *restrict block, bool five) {
    const char *fifths = block + 16, *nibbles = fifths + (five ? 32 : 0);
    float scale_unit = half_at(block), minimum_unit = half_at(block + 2);
    UNROLL(8)
    for (int group = 0; group < 8; group++) {
        const uint8_t *packed = (const uint8_t *)block + 4 + group % 4;
        int scale = group < 4 ? packed[0] & 63 : packed[0] >> 6 << 4 | (packed[8] & 15);
        int minimum = group < 4 ? packed[4] & 63 : packed[4] >> 6 << 4 | packed[8] >> 4;
        Words offset = floats(-(minimum_unit * (float)minimum));
        for (size_t i = 0; i < 32; i += LANES) {
            Words code = load_bits(nibbles + group / 2 * 32 + i, group % 2 * 4, 4);
            if (five)
                code = either(code, shift_left(load_bits(fifths + i, group, 1), 4));
            put(target, group * 32 + i, add_f32(scaled(code, 0, scale_unit * scale), offset));
        }
    }
}

#define Q4_K_block(target, block) block_with_minimums(target, block, false)
#define Q5_K_block(target, block) block_with_minimums(target, block, true)

/* 128 bytes of nibbles, 64 of the top two bits, a signed scale for each 16 codes, and the scales'
 * unit. Each half of the block has its own nibbles and top bits, for four groups of 32 codes. */
SIMD INLINE void Q6_K_block(char *restrict target, const char *restrict block) {
    float unit = half_at(block + 208);
    for (size_t half = 0; half < 2; half++) {
        const char *nibbles = block + half * 64, *tops = block + 128 + half * 32;
        UNROLL(8)
        for (int part = 0; part < 8; part++) {
            int group = part / 2, first = part % 2 * 16;
            float scale = unit * (int8_t)block[192 + half * 8 + part];
            for (size_t i = 0; i < 16; i += LANES) {
                Words low = load_bits(nibbles + group % 2 * 32 + first + i, group / 2 * 4, 4);
                Words top = shift_left(load_bits(tops + first + i, group * 2, 2), 4);
                put(target, half * 128 + part * 16 + i, scaled(either(low, top), 32, scale));
            }
        }
    }
}

#define BLOCK_DECODER(name)                                                                        \
    SIMD static void name##_to_F32(char *restrict target, const char *restrict source,             \
                                   size_t count, size_t ahead, bool stream) {                      \
        const Piece block = piece_of(IN_##name);                                                   \
        for (size_t i = 0; i < count; i += block.count, source += block.nbytes) {                  \
            read_ahead(source, block.nbytes, ahead);                                               \
            name##_block(target + i * sizeof(float), source);                                      \
        }                                                                                          \
    }

BLOCK_DECODER(Q4_0)
BLOCK_DECODER(Q8_0)
BLOCK_DECODER(Q4_K)
BLOCK_DECODER(Q5_K)
BLOCK_DECODER(Q6_K)

/* With its sign moved to the top of a byte, a nibble is an 8-bit float of a small exponent. */
SIMD static void E2M1_to_F32(char *restrict target, const char *restrict source, size_t count,
                             size_t ahead, bool stream) {
    for (size_t done = 0; done < count; done += STEP_GROUP, source += STEP_GROUP / 2) {
        read_ahead(source, STEP_GROUP / 2, ahead);
        uint8_t bytes[STEP_GROUP];
        UNROLL(1) /* Unrolled, the loop would not be vectorized. */
        for (size_t i = 0; i < STEP_GROUP / 2; i++) {
            uint8_t pair = (uint8_t)source[i];
            bytes[2 * i] = (pair << 4 & 0x80) | (pair & 7);
            bytes[2 * i + 1] = (pair & 0x80) | (pair >> 4 & 7);
        }
        for (size_t i = 0; i < STEP_GROUP; i += LANES)
            put(target, done + i, f8_to_f32(load_i8((char *)bytes + i), E2M1_FORMAT));
    }
}

SIMD static void multiply(float *values, size_t count, const char *scales, size_t first_run,
                          size_t run) {
    for (size_t i = 0, end = first_run; i < count; end += run, scales += sizeof(float)) {
        float scale;
        memcpy(&scale, scales, sizeof scale);
        for (end = smaller(end, count); i + LANES <= end; i += LANES)
            put((char *)values, i, multiply_f32(load_32((char *)(values + i)), floats(scale)));
        for (; i < end; i++)
            values[i] *= scale;
    }
}

#define AS_DECODER(encoding, name, count, nbytes) encoding##_to_F32,
