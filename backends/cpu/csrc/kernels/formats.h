/* The conversions that no processor has an instruction for, written once for every set.
 *
 * Include a set's lanes first. All give the bits of NumPy and ml_dtypes.
 */
#pragma once

enum { F32_MAGNITUDE = 0x7fffffff, F32_MANTISSA_BITS = 23, F32_BIAS = 127 };

SIMD INLINE Words to_bool(Words x) {
    return unsigned_min(x, words(1));
}

SIMD INLINE Words to_bool_64(Longs x) {
    return add(low_words(equal_64(x, longs(0))), words(1));
}

SIMD INLINE Words magnitude_of(Words x) {
    return both(x, words(F32_MAGNITUDE));
}

SIMD INLINE Words is_nan(Words x) {
    return greater(magnitude_of(x), words(F32_INFINITY));
}

/* The bits of the float32 that is 2 to this power. */
INLINE uint32_t power_of_two(int exponent) {
    return (uint32_t)(F32_BIAS + exponent) << F32_MANTISSA_BITS;
}

/* To nearest, with ties to even. */
SIMD INLINE Words number_to_bf16(Words x) {
    Words odd = both(shift_right(x, 16), words(1));
    return shift_right(add(add(x, odd), words(0x7fff)), 16);
}

/* Rounding could turn a NaN into an infinity, or carry into its sign. */
SIMD INLINE Words f32_to_bf16(Words x) {
    return choose(is_nan(x), shift_right(either(x, words(F32_QUIET)), 16), number_to_bf16(x));
}

SIMD INLINE Words load_bf16(const char *source) {
    return shift_left(load_u16(source), 16);
}

/* The 8-bit floats with a sign. They differ in what they do instead of an infinity. */
typedef struct {
    int mantissa_bits, bias;
    uint32_t overflow; /* The code above the largest finite one. */
} Float8;

enum { HAS_INFINITY = 0x7c, NAN_ON_TOP = 0x7f, NAN_FOR_NEGATIVE_ZERO = 0x80 };

#define E4M3FN_FORMAT ((Float8){3, 7, NAN_ON_TOP})
#define E4M3FNUZ_FORMAT ((Float8){3, 8, NAN_FOR_NEGATIVE_ZERO})
#define E5M2_FORMAT ((Float8){2, 15, HAS_INFINITY})
#define E5M2FNUZ_FORMAT ((Float8){2, 16, NAN_FOR_NEGATIVE_ZERO})
#define E2M1_FORMAT ((Float8){1, 1, NAN_ON_TOP}) /* Its codes never reach the top. */

/* Only the low byte of the result counts. A NaN overflows. */
SIMD INLINE Words number_to_f8(Words x, Float8 format) {
    int shift = F32_MANTISSA_BITS - format.mantissa_bits;
    uint32_t smallest = power_of_two(1 - format.bias);
    uint32_t overflow = power_of_two(-format.bias) + (format.overflow << shift);
    Words magnitude = unsigned_min(magnitude_of(x), words(overflow));
    Words exponent = unsigned_max(both(magnitude, words(F32_INFINITY)), words(smallest));

    /* The last bit of `counter` is worth as much as the result's, so adding the two does the
     * rounding and leaves the mantissa in the low bits. Those start at minus the smallest exponent,
     * so that adding the exponent completes the code. */
    uint32_t start = (0 - (smallest >> shift)) & 0xff;
    Words counter = add(exponent, words((uint32_t)shift << F32_MANTISSA_BITS | start));
    Words code = add(add_f32(magnitude, counter), shift_right(exponent, shift));

    Words sign = both(shift_right(x, 24), words(0x80));
    if (format.overflow == NAN_FOR_NEGATIVE_ZERO)
        sign = both(sign, add(code, words(0x7f))); /* Keeps it unless the code is zero. */
    return either(code, sign);
}

SIMD INLINE Words f32_to_f8(Words x, Float8 format) {
    Words code = number_to_f8(x, format);
    return format.overflow == HAS_INFINITY ? either(code, both(is_nan(x), words(2))) : code;
}

/* Takes the byte sign-extended. */
SIMD INLINE Words f8_to_f32(Words x, Float8 format) {
    Words code = both(x, words(0x7f));
    Words placed = shift_left(code, F32_MANTISSA_BITS - format.mantissa_bits);
    Words normal = add(placed, words(power_of_two(-format.bias)));

    /* Read a subnormal as if it had the smallest exponent and a leading one, and take that away. */
    uint32_t smallest = power_of_two(1 - format.bias);
    Words subnormal = add_f32(either(placed, words(smallest)), words(smallest | 1u << 31));

    Words value = choose(greater(words(1u << format.mantissa_bits), code), subnormal, normal);
    Words nan = words(F32_INFINITY | F32_QUIET);
    if (format.overflow == NAN_ON_TOP)
        value = choose(equal(code, words(NAN_ON_TOP)), nan, value);
    else if (format.overflow == NAN_FOR_NEGATIVE_ZERO)
        value = choose(equal(x, words(0xffffff80)), nan, value);
    else
        value = choose(greater(code, words(HAS_INFINITY)), nan,
                       choose(equal(code, words(HAS_INFINITY)), words(F32_INFINITY), value));
    return either(value, both(x, words(1u << 31)));
}

/* float8_e8m0fnu is a float32's exponent alone, except that code 0 is 2^-127 and 255 is NaN.
 * Ties round up, and whatever is not positive becomes NaN. */
SIMD INLINE Words f32_to_e8m0(Words x) {
    uint32_t half = 1u << (F32_MANTISSA_BITS - 1);
    Words rounded = shift_right(add(x, words(half)), F32_MANTISSA_BITS);
    Words code = both(greater(x, words(half + half / 2 - 1)), unsigned_min(rounded, words(255)));
    return choose(greater(x, words(0)), code, words(255));
}

SIMD INLINE Words e8m0_to_f32(Words x) {
    Words is_an_end = either(equal(x, words(0)), equal(x, words(255)));
    return either(shift_left(x, F32_MANTISSA_BITS), both(is_an_end, words(F32_QUIET)));
}

/* Clears the low bits, and sets the one above them if any was set. */
SIMD INLINE Longs round_to_odd_64(Longs x, int bits) {
    uint64_t low = ((uint64_t)1 << bits) - 1;
    return both_64(either_64(x, add_64(both_64(x, longs(low)), longs(low))), longs(~low));
}

/* 13 bits of mantissa are two more than any smaller float has, and few enough to stay exact among
 * float32's subnormals for as far down as bfloat16 reaches. */
SIMD INLINE Words f64_to_odd_f32(Longs x) {
    return f64_to_f32(round_to_odd_64(x, 52 - 13));
}

/* A value too small for float32 is still not zero, which alone is NaN here. */
SIMD INLINE Words f64_to_e8m0(Longs x) {
    return f32_to_e8m0(either(f64_to_odd_f32(x), to_bool_64(x)));
}

/* An integer with more bits than the float's mantissa is rounded to odd, to convert exactly. */
SIMD INLINE Words i32_to_odd_f32(Words x) {
    Words fits = equal(shift_right(add(x, words(1 << 24)), 25), words(0));
    Words odd = both(either(x, add(both(x, words(0xff)), words(0xff))), words(~0xffu));
    return i32_to_f32(choose(fits, x, odd));
}

SIMD INLINE Longs i64_to_odd_f64(Longs x) {
    Longs fits = equal_64(shift_right_64(add_64(x, longs((uint64_t)1 << 53)), 54), longs(0));
    return i64_to_f64(choose_64(fits, x, round_to_odd_64(x, 11)));
}

SIMD INLINE Longs u64_to_odd_f64(Longs x) {
    Longs fits = equal_64(shift_right_64(x, 53), longs(0));
    return u64_to_f64(choose_64(fits, x, round_to_odd_64(x, 11)));
}

/* From 2^63 to 2^64 the integer is the mantissa, moved to the top. */
SIMD INLINE Longs f64_to_u64(Longs x) {
    Longs is_upper_half = equal_64(shift_right_64(x, 52), longs(1023 + 63));
    return either_64(f64_to_i64(x), both_64(is_upper_half, shift_left_64(x, 11)));
}
