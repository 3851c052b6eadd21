// Converts between any two dtypes that are not complex, rounding once, as NumPy and ml_dtypes do.
//
// With FROM, TO and their types defined, the compiler keeps only that pair's branches, and a thread
// converts VECTOR elements with wide loads and stores. Without them, one kernel serves every pair.

// In the order of DTYPES in plans.py.
enum {
    BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64,
    FLOAT64, FLOAT32, FLOAT16, BFLOAT16, E4M3, E5M2, E4M3FNUZ, E5M2FNUZ, E8M0
};

HELPER u32 widen(u32 bits, u32 from) {
    switch (from) {
    case FLOAT16: return widen_float16(bits);
    case BFLOAT16: return bits << 16;
    case E4M3: return widen_e4m3(bits);
    case E5M2: return widen_float16(bits << 8);
    case E4M3FNUZ: return widen_fnuz(bits, 3, 8);
    case E5M2FNUZ: return widen_fnuz(bits, 2, 16);
    case E8M0: return widen_e8m0(bits);
    default: return bits;
    }
}

HELPER u32 narrow(u32 bits, u32 to) {
    switch (to) {
    case FLOAT16: return narrow_float16(bits);
    case BFLOAT16: return narrow_bfloat16(bits);
    case E4M3: return narrow_e4m3(bits);
    case E5M2: return narrow_e5m2(bits);
    case E4M3FNUZ: return narrow_fnuz(bits, 3, 8);
    case E5M2FNUZ: return narrow_fnuz(bits, 2, 16);
    case E8M0: return narrow_e8m0(bits);
    default: return bits;
    }
}

HELPER u64 extend(u64 bits, u32 from) {
    switch (from) {
    case BOOL: return bits != 0;
    case INT8: return (u64)(i64)(signed char)bits;
    case INT16: return (u64)(i64)(short)bits;
    case INT32: return (u64)(i64)(int)bits;
    default: return bits;
    }
}

HELPER u64 integer_to_float64(u64 value, u32 from) {
#ifdef AS_DOUBLE
    return AS_BITS64(from == UINT64 ? (double)value : (double)(i64)value);
#else
    return integer_to_float(value, from >= INT8, 64, 52, 0);
#endif
}

HELPER u32 integer_to_float32(u64 value, u32 from, int to_odd) {
    const int is_exact = from <= UINT16 || from == INT8 || from == INT16;
    if (is_exact || (from == INT32 && !to_odd)) return AS_BITS((float)(int)value);
#ifdef AS_DOUBLE
    if (!to_odd) return AS_BITS(from == UINT64 ? (float)value : (float)(i64)value);
#endif
    return (u32)integer_to_float(value, from >= INT8, 32, 23, to_odd);
}

HELPER u64 float32_to_integer(float value, u32 to) {
    if (to == UINT64) return (u64)value;
    if (to == INT64) return (u64)(i64)value;
    return to == UINT32 ? (u32)value : (u32)(int)value;
}

// Takes the bits of an element with zeros above them. Above the result there may be anything.
HELPER u64 convert_bits(u64 bits, u32 from, u32 to) {
    u32 single;  // A float32, through which every narrower float is reached.
    if (from < FLOAT64) {
        const u64 value = extend(bits, from);
        if (to < FLOAT64) return to == BOOL ? (u64)(value != 0) : value;
        if (to == FLOAT64) return integer_to_float64(value, from);
        single = integer_to_float32(value, from, to != FLOAT32);
    } else if (from == FLOAT64) {
        if (to < FLOAT64) return to == BOOL ? (u64)(bits << 1 != 0) : float64_to_integer(bits);
        single = float64_to_float32(bits, to != FLOAT32);
    } else {
        single = widen((u32)bits, from);
        if (to == BOOL) return single << 1 != 0;
        if (to < FLOAT64) return float32_to_integer(AS_FLOAT(single), to);
        if (to == FLOAT64) return float32_to_float64(single);
    }
    return narrow(single, to);
}

typedef struct {
    i64 offset, source_offset;
    u32 head, vectors;  // `head` single elements, then the vectors, then more single elements.
    u32 singles;        // How many in all.
    u8 from, to, source_size, size;
} Plan;

#ifdef FROM

#define SOURCE_SIZE ((int)sizeof(Source))
#define SIZE ((int)sizeof(Target))

typedef WORD_OF(Source, SOURCE_LANES) SourceWord;
typedef WORD_OF(Target, LANES) TargetWord;

// VECTOR elements in registers, which move to and from memory as one word or two.
#define VECTOR_OF(Element, Word)                                   \
    union {                                                        \
        Element elements[VECTOR];                                  \
        Word words[VECTOR * sizeof(Element) / sizeof(Word)];       \
    }

HELPER void convert_vector(GLOBAL u8 *target, GLOBAL const u8 *source) {
    VECTOR_OF(Source, SourceWord) before;
    VECTOR_OF(Target, TargetWord) after;
    UNROLLED for (u32 i = 0; i < sizeof(before) / sizeof(SourceWord); i++)
        before.words[i] = READ(SourceWord, source + i * sizeof(SourceWord));
    UNROLLED for (u32 i = 0; i < VECTOR; i++)
        after.elements[i] = (Target)convert_bits(before.elements[i], FROM, TO);
    UNROLLED for (u32 i = 0; i < sizeof(after) / sizeof(TargetWord); i++)
        WRITE(TargetWord, target + i * sizeof(TargetWord)) = after.words[i];
}

#else
#define FROM plan.from
#define TO plan.to
#define SOURCE_SIZE plan.source_size
#define SIZE plan.size
#endif

KERNEL convert(GLOBAL u8 *target, GLOBAL const u8 *source, const Plan plan) {
    u32 index = GROUP * GROUP_SIZE + THREAD;
    target += plan.offset;
    source += plan.source_offset;
#ifdef VECTOR
    if (index < plan.vectors) {
        const i64 first = plan.head + index * VECTOR;
        convert_vector(target + first * SIZE, source + first * SOURCE_SIZE);
        return;
    }
    index -= plan.vectors;
    if (index >= plan.singles) return;
    if (index >= plan.head) index += plan.vectors * VECTOR;
#else
    if (index >= plan.singles) return;
#endif
    target += (i64)index * SIZE;
    source += (i64)index * SOURCE_SIZE;
    const u64 before = SOURCE_SIZE == 1   ? READ(u8, source)
                       : SOURCE_SIZE == 2 ? READ(u16, source)
                       : SOURCE_SIZE == 4 ? READ(u32, source)
                                          : READ(u64, source);
    const u64 after = convert_bits(before, FROM, TO);
    if (SIZE == 1) WRITE(u8, target) = (u8)after;
    if (SIZE == 2) WRITE(u16, target) = (u16)after;
    if (SIZE == 4) WRITE(u32, target) = (u32)after;
    if (SIZE == 8) WRITE(u64, target) = after;
}
