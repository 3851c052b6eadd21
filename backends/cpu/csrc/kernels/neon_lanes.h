/* The operations of portable_lanes.h on four lanes, with NEON. It has no streaming stores. */
#pragma once

#include <arm_neon.h>
#include <string.h>

#include "kernels/kernels.h"

#define SIMD

enum { LANES = 4, VECTOR = 16 };

typedef uint32x4_t Words;

typedef struct {
    uint64x2_t first, second;
} Longs;

/* Memory is always read and written as bytes, which may have any alignment. */
INLINE uint8x8_t load_quarter(const char *source) {
    uint32_t four;
    memcpy(&four, source, sizeof four);
    return vreinterpret_u8_u32(vdup_n_u32(four));
}

INLINE uint8x8_t load_half(const char *source) {
    return vld1_u8((const uint8_t *)source);
}

INLINE uint8x16_t load(const char *source) {
    return vld1q_u8((const uint8_t *)source);
}

INLINE void store(char *target, uint8x16_t vector) {
    vst1q_u8((uint8_t *)target, vector);
}

INLINE Words load_i8(const char *source) {
    int16x8_t shorts = vmovl_s8(vreinterpret_s8_u8(load_quarter(source)));
    return vreinterpretq_u32_s32(vmovl_s16(vget_low_s16(shorts)));
}

INLINE Words load_u8(const char *source) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_quarter(source))));
}

INLINE Words load_i16(const char *source) {
    return vreinterpretq_u32_s32(vmovl_s16(vreinterpret_s16_u8(load_half(source))));
}

INLINE Words load_u16(const char *source) {
    return vmovl_u16(vreinterpret_u16_u8(load_half(source)));
}

INLINE Words load_f16(const char *source) {
    return vreinterpretq_u32_f32(vcvt_f32_f16(vreinterpret_f16_u8(load_half(source))));
}

INLINE Words load_32(const char *source) {
    return vreinterpretq_u32_u8(load(source));
}

INLINE Longs load_64(const char *source) {
    return (Longs){vreinterpretq_u64_u8(load(source)), vreinterpretq_u64_u8(load(source + VECTOR))};
}

INLINE Words words(uint32_t value) {
    return vdupq_n_u32(value);
}

INLINE Words add(Words a, Words b) {
    return vaddq_u32(a, b);
}

INLINE Words both(Words a, Words b) {
    return vandq_u32(a, b);
}

INLINE Words either(Words a, Words b) {
    return vorrq_u32(a, b);
}

INLINE Words shift_left(Words a, int bits) {
    return vshlq_u32(a, vdupq_n_s32(bits));
}

INLINE Words shift_right(Words a, int bits) {
    return shift_left(a, -bits);
}

INLINE Words equal(Words a, Words b) {
    return vceqq_u32(a, b);
}

INLINE Words greater(Words a, Words b) {
    return vcgtq_s32(vreinterpretq_s32_u32(a), vreinterpretq_s32_u32(b));
}

INLINE Words unsigned_min(Words a, Words b) {
    return vminq_u32(a, b);
}

INLINE Words unsigned_max(Words a, Words b) {
    return vmaxq_u32(a, b);
}

INLINE Words choose(Words mask, Words yes, Words no) {
    return vbslq_u32(mask, yes, no);
}

#define PAIRWISE(operation, a, b)                                                                  \
    (Longs) {                                                                                      \
        operation(a.first, b.first), operation(a.second, b.second)                                 \
    }

INLINE Longs longs(uint64_t value) {
    return (Longs){vdupq_n_u64(value), vdupq_n_u64(value)};
}

INLINE Longs add_64(Longs a, Longs b) {
    return PAIRWISE(vaddq_u64, a, b);
}

INLINE Longs both_64(Longs a, Longs b) {
    return PAIRWISE(vandq_u64, a, b);
}

INLINE Longs either_64(Longs a, Longs b) {
    return PAIRWISE(vorrq_u64, a, b);
}

INLINE Longs equal_64(Longs a, Longs b) {
    return PAIRWISE(vceqq_u64, a, b);
}

INLINE Longs shift_left_64(Longs a, int bits) {
    return (Longs){vshlq_u64(a.first, vdupq_n_s64(bits)), vshlq_u64(a.second, vdupq_n_s64(bits))};
}

INLINE Longs shift_right_64(Longs a, int bits) {
    return shift_left_64(a, -bits);
}

INLINE Longs choose_64(Longs mask, Longs yes, Longs no) {
    return (Longs){vbslq_u64(mask.first, yes.first, no.first),
                   vbslq_u64(mask.second, yes.second, no.second)};
}

INLINE Words low_words(Longs a) {
    return vuzp1q_u32(vreinterpretq_u32_u64(a.first), vreinterpretq_u32_u64(a.second));
}

INLINE Longs zero_extend(Words a) {
    return (Longs){vmovl_u32(vget_low_u32(a)), vmovl_high_u32(a)};
}

INLINE Longs sign_extend(Words a) {
    int32x4_t values = vreinterpretq_s32_u32(a);
    return (Longs){vreinterpretq_u64_s64(vmovl_s32(vget_low_s32(values))),
                   vreinterpretq_u64_s64(vmovl_high_s32(values))};
}

INLINE float32x4_t as_floats(Words a) {
    return vreinterpretq_f32_u32(a);
}

INLINE float64x2_t as_doubles(uint64x2_t a) {
    return vreinterpretq_f64_u64(a);
}

INLINE Longs double_bits(float64x2_t first, float64x2_t second) {
    return (Longs){vreinterpretq_u64_f64(first), vreinterpretq_u64_f64(second)};
}

INLINE Words add_f32(Words a, Words b) {
    return vreinterpretq_u32_f32(vaddq_f32(as_floats(a), as_floats(b)));
}

INLINE Words multiply_f32(Words a, Words b) {
    return vreinterpretq_u32_f32(vmulq_f32(as_floats(a), as_floats(b)));
}

INLINE Words i32_to_f32(Words a) {
    return vreinterpretq_u32_f32(vcvtq_f32_s32(vreinterpretq_s32_u32(a)));
}

INLINE Longs i64_to_f64(Longs a) {
    return double_bits(vcvtq_f64_s64(vreinterpretq_s64_u64(a.first)),
                       vcvtq_f64_s64(vreinterpretq_s64_u64(a.second)));
}

INLINE Longs u64_to_f64(Longs a) {
    return double_bits(vcvtq_f64_u64(a.first), vcvtq_f64_u64(a.second));
}

INLINE Longs i32_to_f64(Words a) {
    return i64_to_f64(sign_extend(a));
}

INLINE Longs f32_to_f64(Words a) {
    return double_bits(vcvt_f64_f32(vget_low_f32(as_floats(a))), vcvt_high_f64_f32(as_floats(a)));
}

INLINE Words f64_to_f32(Longs a) {
    return vreinterpretq_u32_f32(
        vcvt_high_f32_f64(vcvt_f32_f64(as_doubles(a.first)), as_doubles(a.second)));
}

/* The instructions saturate, so a value out of range is replaced afterwards. */
INLINE Words f32_to_i32(Words a) {
    Words fits = vcaltq_f32(as_floats(a), vdupq_n_f32(0x1p31f));
    return choose(fits, vreinterpretq_u32_s32(vcvtq_s32_f32(as_floats(a))), words(1u << 31));
}

INLINE uint64x2_t two_f64_to_integer(uint64x2_t a, int bits) {
    uint64_t lowest = (uint64_t)1 << (bits - 1);
    uint64x2_t fits = vcaltq_f64(as_doubles(a), vdupq_n_f64((double)lowest));
    return vbslq_u64(fits, vreinterpretq_u64_s64(vcvtq_s64_f64(as_doubles(a))),
                     vdupq_n_u64(lowest));
}

INLINE Longs f64_to_i64(Longs a) {
    return (Longs){two_f64_to_integer(a.first, 64), two_f64_to_integer(a.second, 64)};
}

INLINE Words f64_to_i32(Longs a) {
    return low_words((Longs){two_f64_to_integer(a.first, 32), two_f64_to_integer(a.second, 32)});
}

INLINE uint8x16_t pack_16(Words a, Words b) {
    return vreinterpretq_u8_u16(vuzp1q_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b)));
}

INLINE uint8x16_t pack_f16(Words a, Words b) {
    return vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(as_floats(a)), as_floats(b)));
}

INLINE void store_8(char *target, Words a, Words b, Words c, Words d, bool stream) {
    store(target, vuzp1q_u8(pack_16(a, b), pack_16(c, d)));
}

INLINE void store_16(char *target, Words a, Words b, Words c, Words d, bool stream) {
    store(target, pack_16(a, b));
    store(target + VECTOR, pack_16(c, d));
}

INLINE void store_f16(char *target, Words a, Words b, Words c, Words d, bool stream) {
    store(target, pack_f16(a, b));
    store(target + VECTOR, pack_f16(c, d));
}

INLINE void store_32(char *target, Words a, Words b, Words c, Words d, bool stream) {
    store(target, vreinterpretq_u8_u32(a));
    store(target + VECTOR, vreinterpretq_u8_u32(b));
    store(target + 2 * VECTOR, vreinterpretq_u8_u32(c));
    store(target + 3 * VECTOR, vreinterpretq_u8_u32(d));
}

INLINE void store_two_64(char *target, Longs a, Longs b) {
    store_32(target, vreinterpretq_u32_u64(a.first), vreinterpretq_u32_u64(a.second),
             vreinterpretq_u32_u64(b.first), vreinterpretq_u32_u64(b.second), false);
}

INLINE void store_64(char *target, Longs a, Longs b, Longs c, Longs d, bool stream) {
    store_two_64(target, a, b);
    store_two_64(target + LINE, c, d);
}
