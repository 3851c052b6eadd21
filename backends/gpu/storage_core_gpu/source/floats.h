// Conversions among floats, on their bits, to nearest and ties to even. They need neither float64
// nor subnormals from the device.
//
// The language's header may name an instruction that gives the same bits, NaN payloads aside:
//
//   WIDEN_FLOAT16(bits), NARROW_FLOAT16(float), NARROW_BFLOAT16(float)
//   NARROW_E4M3(float), NARROW_E5M2(float)    used only below overflow, so they may saturate
//   AS_DOUBLE(u64), AS_BITS64(double)         if casts follow IEEE 754, subnormals included

#define SIGN 0x80000000u
#define INFINITE 0x7f800000u
#define NOT_A_NUMBER 0x7fc00000u
#define INFINITE64 ((u64)0x7ff << 52)
#define FRACTION64 (((u64)1 << 52) - 1)

// `condition ? yes : no` for a condition of 0 or 1, with no branch to keep a CPU from vectorizing.
HELPER u32 pick(u32 condition, u32 yes, u32 no) { return no ^ ((yes ^ no) & (0 - condition)); }

HELPER u32 round_off(u32 value, u32 bits) {
    return (value + (1u << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

// Rounding to odd keeps a trace of the dropped bits, so that a second rounding, to a format at
// least two bits narrower, gives what a single one would.
HELPER u64 round_off64(u64 value, u32 bits, int to_odd) {
    if (to_odd) return value >> bits | (u64)(value << (64 - bits) != 0);
    return (value + ((u64)1 << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

// ---- Formats whose exponent is narrower than float32's. Neither helper knows signs or NaNs.

HELPER u32 widen_magnitude(u32 magnitude, u32 fraction, u32 bias) {
    const float unit = AS_FLOAT((128 - bias - fraction) << 23);
    const u32 subnormal = AS_BITS((float)(int)magnitude * unit);
    const u32 normal = (magnitude << (23 - fraction)) + ((127 - bias) << 23);
    return pick(magnitude >> fraction != 0, normal, subnormal);
}

HELPER u32 narrow_magnitude(u32 magnitude, u32 fraction, u32 bias, u32 overflow) {
    // The last bit of this float is worth the smallest subnormal, so adding it rounds.
    const u32 anchor = (151 - bias - fraction) << 23;
    const u32 subnormal = AS_BITS(AS_FLOAT(magnitude) + AS_FLOAT(anchor)) - anchor;
    const u32 normal = round_off(magnitude - ((127 - bias) << 23), 23 - fraction);
    return pick(magnitude < (128 - bias) << 23, subnormal, normal < overflow ? normal : overflow);
}

HELPER u32 widen_float16(u32 bits) {
#ifdef WIDEN_FLOAT16
    return AS_BITS(WIDEN_FLOAT16((u16)bits));
#else
    const u32 magnitude = bits & 0x7fff;
    return (bits << 16 & SIGN) |
           widen_magnitude(magnitude, 10, 15) | pick(magnitude >= 0x7c00, INFINITE, 0);
#endif
}

HELPER u32 narrow_float16(u32 bits) {
#ifdef NARROW_FLOAT16
    return NARROW_FLOAT16(AS_FLOAT(bits));
#else
    const u32 magnitude = bits & ~SIGN;
    return (bits & SIGN) >> 16 |
           narrow_magnitude(magnitude, 10, 15, 0x7c00) | pick(magnitude > INFINITE, 0x200, 0);
#endif
}

HELPER u32 narrow_bfloat16(u32 bits) {
#ifdef NARROW_BFLOAT16
    return NARROW_BFLOAT16(AS_FLOAT(bits));
#else
    // A NaN gets the quiet bit, since all of its payload may be in the half that is cut off.
    return pick((bits & ~SIGN) > INFINITE, bits >> 16 | 0x40, round_off(bits, 16));
#endif
}

HELPER u32 widen_e4m3(u32 bits) {
    const u32 magnitude = bits & 0x7f;
    return (bits << 24 & SIGN) |
           (magnitude == 0x7f ? NOT_A_NUMBER : widen_magnitude(magnitude, 3, 7));
}

// It has no infinity, so overflow gives its NaN, 0x7f.
HELPER u32 narrow_e4m3(u32 bits) {
    const u32 sign = (bits & SIGN) >> 24, magnitude = bits & ~SIGN;
#ifdef NARROW_E4M3
    return magnitude > 0x43e80000u /* 464 */ ? sign | 0x7f : NARROW_E4M3(AS_FLOAT(bits));
#else
    return sign | narrow_magnitude(magnitude, 3, 7, 0x7f);
#endif
}

HELPER u32 narrow_e5m2(u32 bits) {
    const u32 sign = (bits & SIGN) >> 24, magnitude = bits & ~SIGN;
    if (magnitude > INFINITE) return sign | 0x7e;
#ifdef NARROW_E5M2
    return magnitude >= 0x47700000u /* 61440 */ ? sign | 0x7c : NARROW_E5M2(AS_FLOAT(bits));
#else
    return sign | narrow_magnitude(magnitude, 2, 15, 0x7c);
#endif
}

// The "fnuz" formats have no infinity, and their one NaN takes the place of negative zero.
HELPER u32 widen_fnuz(u32 bits, u32 fraction, u32 bias) {
    return bits == 0x80 ? NOT_A_NUMBER
                        : (bits << 24 & SIGN) | widen_magnitude(bits & 0x7f, fraction, bias);
}

HELPER u32 narrow_fnuz(u32 bits, u32 fraction, u32 bias) {
    const u32 magnitude = narrow_magnitude(bits & ~SIGN, fraction, bias, 0x80);
    return magnitude ? (bits & SIGN) >> 24 | magnitude : 0;
}

// e8m0 is a bare exponent. Zero and negative numbers become its NaN, and a tie rounds up.
HELPER u32 widen_e8m0(u32 bits) {
    return bits == 0xff ? NOT_A_NUMBER : bits ? bits << 23 : 0x400000u;
}

HELPER u32 narrow_e8m0(u32 bits) {
    if (bits == 0 || bits >= INFINITE) return 0xff;
    return bits < 0x600000u ? 0 : (bits + 0x400000u) >> 23;
}

// ---- float64 and wide integers

HELPER u64 float32_to_float64(u32 bits) {
#ifdef AS_DOUBLE
    return AS_BITS64((double)AS_FLOAT(bits));
#else
    const u64 sign = (u64)(bits & SIGN) << 32;
    const u32 magnitude = bits & ~SIGN;
    if (magnitude >= INFINITE) return sign | INFINITE64 | (u64)magnitude << 29;
    if (magnitude >> 23) return sign | (((u64)magnitude << 29) + ((u64)(1023 - 127) << 52));
    // A subnormal is its fraction, as an integer, times 2^-149.
    const u64 scaled = (u64)AS_BITS((float)(int)magnitude) << 29;
    return magnitude ? sign | (scaled + ((u64)(1023 - 127 - 149) << 52)) : sign;
#endif
}

HELPER u32 float64_to_float32(u64 bits, int to_odd) {
#ifdef AS_DOUBLE
    if (!to_odd) return AS_BITS((float)AS_DOUBLE(bits));
#endif
    const u32 sign = (u32)(bits >> 32) & SIGN;
    const u64 magnitude = bits << 1 >> 1;
    const int exponent = (int)(magnitude >> 52) - (1023 - 127);
    if (magnitude > INFINITE64) return sign | NOT_A_NUMBER;
    if (exponent >= 0xff) return sign | INFINITE;
    if (exponent > 0)
        return sign | (u32)round_off64(magnitude - ((u64)(1023 - 127) << 52), 29, to_odd);
    const u64 significand = (magnitude & FRACTION64) | (u64)(magnitude != 0) << 52;
    return sign | (u32)round_off64(significand, exponent < -30 ? 60 : 30 - exponent, to_odd);
}

// Gives the bits of a float with `width` bits, `fraction` of them after the point.
HELPER u64 integer_to_float(u64 value, int is_signed, u32 width, u32 fraction, int to_odd) {
    const u64 negative = is_signed ? value >> 63 : 0;
    const u64 magnitude = negative ? MAGNITUDE((i64)value) : value;
    if (magnitude == 0) return 0;
    const u32 zeros = LEADING_ZEROS(magnitude), bias = (1u << (width - fraction - 2)) - 1;
    // The leading one goes to bit 62, which leaves room for a carry, and then adds to the exponent.
    const u64 significand = round_off64(magnitude << zeros, 1, 1);
    return negative << (width - 1) | (((u64)(bias + 62 - zeros) << fraction) +
                                      round_off64(significand, 62 - fraction, to_odd));
}

// Rounds toward zero, for any integer type that can hold the result.
HELPER u64 float64_to_integer(u64 bits) {
    const u32 exponent = (u32)(bits >> 52) & 0x7ff;
    const u64 significand = bits << 11 | (u64)1 << 63;
    const u64 magnitude = exponent < 1023 ? 0 : significand >> ((1023 + 63 - exponent) & 63);
    return bits >> 63 ? 0 - magnitude : magnitude;
}
