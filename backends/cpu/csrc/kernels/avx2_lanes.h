/* The operations of portable_lanes.h on eight lanes, with AVX2 and F16C. */
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

#if defined(__GNUC__) || defined(__clang__)
#define SIMD __attribute__((target("avx2,f16c")))
#else
#define SIMD
#endif

enum { LANES = 8, VECTOR = 32 };

typedef __m256i Words;

typedef struct {
    __m256i first, second;
} Longs;

SIMD INLINE __m128i load_quarter(const char *source) {
    return _mm_loadl_epi64((const void *)source);
}

SIMD INLINE __m128i load_half(const char *source) {
    return _mm_loadu_si128((const void *)source);
}

SIMD INLINE Words load_32(const char *source) {
    return _mm256_loadu_si256((const void *)source);
}

SIMD INLINE Words load_i8(const char *source) {
    return _mm256_cvtepi8_epi32(load_quarter(source));
}

SIMD INLINE Words load_u8(const char *source) {
    return _mm256_cvtepu8_epi32(load_quarter(source));
}

SIMD INLINE Words load_i16(const char *source) {
    return _mm256_cvtepi16_epi32(load_half(source));
}

SIMD INLINE Words load_u16(const char *source) {
    return _mm256_cvtepu16_epi32(load_half(source));
}

SIMD INLINE Words load_f16(const char *source) {
    return _mm256_castps_si256(_mm256_cvtph_ps(load_half(source)));
}

SIMD INLINE Longs load_64(const char *source) {
    return (Longs){load_32(source), load_32(source + VECTOR)};
}

SIMD INLINE Words words(uint32_t value) {
    return _mm256_set1_epi32((int)value);
}

SIMD INLINE Words add(Words a, Words b) {
    return _mm256_add_epi32(a, b);
}

SIMD INLINE Words both(Words a, Words b) {
    return _mm256_and_si256(a, b);
}

SIMD INLINE Words either(Words a, Words b) {
    return _mm256_or_si256(a, b);
}

SIMD INLINE Words shift_left(Words a, int bits) {
    return _mm256_slli_epi32(a, bits);
}

SIMD INLINE Words shift_right(Words a, int bits) {
    return _mm256_srli_epi32(a, bits);
}

SIMD INLINE Words equal(Words a, Words b) {
    return _mm256_cmpeq_epi32(a, b);
}

SIMD INLINE Words greater(Words a, Words b) {
    return _mm256_cmpgt_epi32(a, b);
}

SIMD INLINE Words unsigned_min(Words a, Words b) {
    return _mm256_min_epu32(a, b);
}

SIMD INLINE Words unsigned_max(Words a, Words b) {
    return _mm256_max_epu32(a, b);
}

SIMD INLINE Words choose(Words mask, Words yes, Words no) {
    return _mm256_blendv_epi8(no, yes, mask);
}

#define PAIRWISE(operation, a, b)                                                                  \
    (Longs) {                                                                                      \
        operation(a.first, b.first), operation(a.second, b.second)                                 \
    }

SIMD INLINE __m256i repeat_64(uint64_t value) {
    return _mm256_set1_epi64x((int64_t)value);
}

SIMD INLINE Longs longs(uint64_t value) {
    return (Longs){repeat_64(value), repeat_64(value)};
}

SIMD INLINE Longs add_64(Longs a, Longs b) {
    return PAIRWISE(_mm256_add_epi64, a, b);
}

SIMD INLINE Longs both_64(Longs a, Longs b) {
    return PAIRWISE(both, a, b);
}

SIMD INLINE Longs either_64(Longs a, Longs b) {
    return PAIRWISE(either, a, b);
}

SIMD INLINE Longs equal_64(Longs a, Longs b) {
    return PAIRWISE(_mm256_cmpeq_epi64, a, b);
}

SIMD INLINE Longs shift_left_64(Longs a, int bits) {
    return (Longs){_mm256_slli_epi64(a.first, bits), _mm256_slli_epi64(a.second, bits)};
}

SIMD INLINE Longs shift_right_64(Longs a, int bits) {
    return (Longs){_mm256_srli_epi64(a.first, bits), _mm256_srli_epi64(a.second, bits)};
}

SIMD INLINE Longs choose_64(Longs mask, Longs yes, Longs no) {
    return (Longs){choose(mask.first, yes.first, no.first),
                   choose(mask.second, yes.second, no.second)};
}

SIMD INLINE __m256 as_floats(__m256i a) {
    return _mm256_castsi256_ps(a);
}

SIMD INLINE __m256d as_doubles(__m256i a) {
    return _mm256_castsi256_pd(a);
}

SIMD INLINE __m128i first_half(__m256i a) {
    return _mm256_castsi256_si128(a);
}

SIMD INLINE __m128i second_half(__m256i a) {
    return _mm256_extracti128_si256(a, 1);
}

/* Packing and shuffling work within 128-bit halves, which leaves the middle quarters swapped. */
SIMD INLINE __m256i unswap(__m256i a) {
    return _mm256_permute4x64_epi64(a, _MM_SHUFFLE(3, 1, 2, 0));
}

SIMD INLINE Words low_words(Longs a) {
    __m256 even =
        _mm256_shuffle_ps(as_floats(a.first), as_floats(a.second), _MM_SHUFFLE(2, 0, 2, 0));
    return unswap(_mm256_castps_si256(even));
}

/* Apply an operation on four lanes to both halves. */
#define WIDEN(operation, a)                                                                        \
    (Longs) {                                                                                      \
        operation(first_half(a)), operation(second_half(a))                                        \
    }
#define NARROW(operation, a) _mm256_set_m128i(operation(a.second), operation(a.first))

SIMD INLINE __m256i four_i32_to_f64(__m128i a) {
    return _mm256_castpd_si256(_mm256_cvtepi32_pd(a));
}

SIMD INLINE __m256i four_f32_to_f64(__m128i a) {
    return _mm256_castpd_si256(_mm256_cvtps_pd(_mm_castsi128_ps(a)));
}

SIMD INLINE __m128i four_f64_to_f32(__m256i a) {
    return _mm_castps_si128(_mm256_cvtpd_ps(as_doubles(a)));
}

SIMD INLINE __m128i four_f64_to_i32(__m256i a) {
    return _mm256_cvttpd_epi32(as_doubles(a));
}

/* AVX2 has no instruction for this. Each 32-bit half is made the mantissa of a double, 2^84 + high
 * and 2^52 + low, and only their sum is rounded. A `bias` of 2^31 makes the high half unsigned. */
SIMD INLINE __m256i four_64_to_f64(__m256i a, uint64_t bias) {
    const uint64_t two_52 = 0x4330000000000000, two_84 = 0x4530000000000000;
    __m256i high = _mm256_xor_si256(_mm256_srli_epi64(a, 32), repeat_64(two_84 | bias));
    __m256i low = _mm256_blend_epi32(a, repeat_64(two_52), 0xaa);
    __m256d excess = as_doubles(repeat_64(two_84 | bias | 1 << (52 - 32)));
    return _mm256_castpd_si256(
        _mm256_add_pd(_mm256_sub_pd(as_doubles(high), excess), as_doubles(low)));
}

/* Nor for this. The mantissa is put at the top of the lane, and shifted down by the exponent. */
SIMD INLINE __m256i four_f64_to_i64(__m256i a) {
    __m256i top = repeat_64((uint64_t)1 << 63), zero = _mm256_setzero_si256();
    __m256i exponent = _mm256_srli_epi64(_mm256_andnot_si256(top, a), 52);
    __m256i shift = _mm256_subs_epu16(repeat_64(1023 + 63), exponent);
    __m256i magnitude = _mm256_srlv_epi64(either(_mm256_slli_epi64(a, 11), top), shift);
    __m256i negative = _mm256_cmpgt_epi64(zero, a);
    __m256i value = _mm256_sub_epi64(_mm256_xor_si256(magnitude, negative), negative);
    return choose(_mm256_cmpeq_epi64(shift, zero), top, value);
}

SIMD INLINE Longs sign_extend(Words a) {
    return WIDEN(_mm256_cvtepi32_epi64, a);
}

SIMD INLINE Longs zero_extend(Words a) {
    return WIDEN(_mm256_cvtepu32_epi64, a);
}

SIMD INLINE Words add_f32(Words a, Words b) {
    return _mm256_castps_si256(_mm256_add_ps(as_floats(a), as_floats(b)));
}

SIMD INLINE Words multiply_f32(Words a, Words b) {
    return _mm256_castps_si256(_mm256_mul_ps(as_floats(a), as_floats(b)));
}

SIMD INLINE Words i32_to_f32(Words a) {
    return _mm256_castps_si256(_mm256_cvtepi32_ps(a));
}

SIMD INLINE Longs i32_to_f64(Words a) {
    return WIDEN(four_i32_to_f64, a);
}

SIMD INLINE Longs i64_to_f64(Longs a) {
    return (Longs){four_64_to_f64(a.first, 1u << 31), four_64_to_f64(a.second, 1u << 31)};
}

SIMD INLINE Longs u64_to_f64(Longs a) {
    return (Longs){four_64_to_f64(a.first, 0), four_64_to_f64(a.second, 0)};
}

SIMD INLINE Longs f32_to_f64(Words a) {
    return WIDEN(four_f32_to_f64, a);
}

SIMD INLINE Words f64_to_f32(Longs a) {
    return NARROW(four_f64_to_f32, a);
}

SIMD INLINE Words f32_to_i32(Words a) {
    return _mm256_cvttps_epi32(as_floats(a));
}

SIMD INLINE Words f64_to_i32(Longs a) {
    return NARROW(four_f64_to_i32, a);
}

SIMD INLINE Longs f64_to_i64(Longs a) {
    return (Longs){four_f64_to_i64(a.first), four_f64_to_i64(a.second)};
}

/* A streaming store needs an aligned target. */
SIMD INLINE void store(char *target, __m256i vector, bool stream) {
    if (stream)
        _mm256_stream_si256((void *)target, vector);
    else
        _mm256_storeu_si256((void *)target, vector);
}

SIMD INLINE void store_line(char *target, __m256i first, __m256i second, bool stream) {
    store(target, first, stream);
    store(target + VECTOR, second, stream);
}

SIMD INLINE __m256i pack_low_bits(Words a, Words b, uint32_t mask) {
    return _mm256_packus_epi32(both(a, words(mask)), both(b, words(mask)));
}

SIMD INLINE __m256i pack_f16(Words a, Words b) {
    return _mm256_set_m128i(_mm256_cvtps_ph(as_floats(b), _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(as_floats(a), _MM_FROUND_TO_NEAREST_INT));
}

SIMD INLINE void store_8(char *target, Words a, Words b, Words c, Words d, bool stream) {
    __m256i bytes = _mm256_packus_epi16(pack_low_bits(a, b, 0xff), pack_low_bits(c, d, 0xff));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store(target, _mm256_permutevar8x32_epi32(bytes, order), stream);
}

SIMD INLINE void store_16(char *target, Words a, Words b, Words c, Words d, bool stream) {
    store_line(target, unswap(pack_low_bits(a, b, 0xffff)), unswap(pack_low_bits(c, d, 0xffff)),
               stream);
}

SIMD INLINE void store_f16(char *target, Words a, Words b, Words c, Words d, bool stream) {
    store_line(target, pack_f16(a, b), pack_f16(c, d), stream);
}

SIMD INLINE void store_32(char *target, Words a, Words b, Words c, Words d, bool stream) {
    store_line(target, a, b, stream);
    store_line(target + LINE, c, d, stream);
}

SIMD INLINE void store_64(char *target, Longs a, Longs b, Longs c, Longs d, bool stream) {
    store_32(target, a.first, a.second, b.first, b.second, stream);
    store_32(target + 2 * LINE, c.first, c.second, d.first, d.second, stream);
}
