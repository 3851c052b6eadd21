/* The operations that conversions are made of, in plain C on one lane.
 *
 * This file defines their meaning. Every other set has the same names, on as many lanes as it can.
 * Floats travel as their bits, and a comparison gives all ones or zero.
 */
#pragma once

#include <math.h>

#include "kernels/portable_half.h"

/* Marks the functions that may use a set's own instructions. */
#define SIMD

enum { LANES = 1 };

typedef uint32_t Words;
typedef uint64_t Longs;

#define DEFINE_LOAD(name, Lanes, Element)                                                          \
    INLINE Lanes name(const char *source) {                                                        \
        Element element;                                                                           \
        memcpy(&element, source, sizeof element);                                                  \
        return (Lanes)element;                                                                     \
    }

DEFINE_LOAD(load_i8, Words, int8_t)
DEFINE_LOAD(load_u8, Words, uint8_t)
DEFINE_LOAD(load_i16, Words, int16_t)
DEFINE_LOAD(load_u16, Words, uint16_t)
DEFINE_LOAD(load_32, Words, uint32_t)
DEFINE_LOAD(load_64, Longs, uint64_t)

INLINE Words load_f16(const char *source) {
    return f16_to_f32((uint16_t)load_u16(source));
}

/* A store takes four sets of lanes, and keeps the low bits of each value. */
#define DEFINE_STORE(name, Lanes, Element, convert)                                                \
    INLINE void name(char *target, Lanes a, Lanes b, Lanes c, Lanes d, bool stream) {              \
        Element elements[] = {convert(a), convert(b), convert(c), convert(d)};                     \
        for (size_t i = 0; i < 4; i++)                                                             \
            memcpy(target + i * sizeof(Element), &elements[i], sizeof(Element));                   \
    }

DEFINE_STORE(store_8, Words, uint8_t, (uint8_t))
DEFINE_STORE(store_16, Words, uint16_t, (uint16_t))
DEFINE_STORE(store_32, Words, uint32_t, (uint32_t))
DEFINE_STORE(store_64, Longs, uint64_t, (uint64_t))
DEFINE_STORE(store_f16, Words, uint16_t, f32_to_f16)

INLINE Words words(uint32_t value) {
    return value;
}

INLINE Words add(Words a, Words b) {
    return a + b;
}

INLINE Words both(Words a, Words b) {
    return a & b;
}

INLINE Words either(Words a, Words b) {
    return a | b;
}

INLINE Words shift_left(Words a, int bits) {
    return a << bits;
}

INLINE Words shift_right(Words a, int bits) {
    return a >> bits;
}

INLINE Words equal(Words a, Words b) {
    return a == b ? UINT32_MAX : 0;
}

INLINE Words greater(Words a, Words b) {
    return (int32_t)a > (int32_t)b ? UINT32_MAX : 0;
}

INLINE Words unsigned_min(Words a, Words b) {
    return a < b ? a : b;
}

INLINE Words unsigned_max(Words a, Words b) {
    return a > b ? a : b;
}

INLINE Words choose(Words mask, Words yes, Words no) {
    return (mask & yes) | (~mask & no);
}

INLINE Longs longs(uint64_t value) {
    return value;
}

INLINE Longs add_64(Longs a, Longs b) {
    return a + b;
}

INLINE Longs both_64(Longs a, Longs b) {
    return a & b;
}

INLINE Longs either_64(Longs a, Longs b) {
    return a | b;
}

INLINE Longs shift_left_64(Longs a, int bits) {
    return a << bits;
}

INLINE Longs shift_right_64(Longs a, int bits) {
    return a >> bits;
}

INLINE Longs equal_64(Longs a, Longs b) {
    return a == b ? UINT64_MAX : 0;
}

INLINE Longs choose_64(Longs mask, Longs yes, Longs no) {
    return (mask & yes) | (~mask & no);
}

INLINE Words low_words(Longs a) {
    return (Words)a;
}

INLINE Longs sign_extend(Words a) {
    return (Longs)(int32_t)a;
}

INLINE Longs zero_extend(Words a) {
    return a;
}

typedef union {
    Words bits;
    float value;
} Float;

typedef union {
    Longs bits;
    double value;
} Double;

INLINE float as_float(Words a) {
    return (Float){a}.value;
}

INLINE double as_double(Longs a) {
    return (Double){a}.value;
}

INLINE Words float_bits(float a) {
    return (Float){.value = a}.bits;
}

INLINE Longs double_bits(double a) {
    return (Double){.value = a}.bits;
}

/* These round to nearest, ties to even. */
INLINE Words add_f32(Words a, Words b) {
    return float_bits(as_float(a) + as_float(b));
}

INLINE Words multiply_f32(Words a, Words b) {
    return float_bits(as_float(a) * as_float(b));
}

INLINE Words i32_to_f32(Words a) {
    return float_bits((float)(int32_t)a);
}

INLINE Longs i32_to_f64(Words a) {
    return double_bits((int32_t)a);
}

INLINE Longs i64_to_f64(Longs a) {
    return double_bits((double)(int64_t)a);
}

INLINE Longs u64_to_f64(Longs a) {
    return double_bits((double)a);
}

INLINE Longs f32_to_f64(Words a) {
    return double_bits(as_float(a));
}

INLINE Words f64_to_f32(Longs a) {
    return float_bits((float)as_double(a));
}

/* These round towards zero. A NaN, or a value out of range, gives the lowest integer. */
INLINE Words f32_to_i32(Words a) {
    return (Words)(fabsf(as_float(a)) < 0x1p31f ? (int32_t)as_float(a) : INT32_MIN);
}

INLINE Words f64_to_i32(Longs a) {
    return (Words)(fabs(as_double(a)) < 0x1p31 ? (int32_t)as_double(a) : INT32_MIN);
}

INLINE Longs f64_to_i64(Longs a) {
    return (Longs)(fabs(as_double(a)) < 0x1p63 ? (int64_t)as_double(a) : INT64_MIN);
}
