/* The steps that conversions are chained from: each is a load, some arithmetic and a store.
 *
 * A set includes its lanes and then this file, and fills its StepTable with STEP_TABLE.
 * jobs/convert.c finds the chain for a pair that has no step of its own.
 */
#pragma once

#include "kernels/formats.h"

#define SMALL_INTEGER_STEPS(X, dtype, value)                                                       \
    X(dtype, I32, store_32, value)                                                                 \
    X(dtype, F32, store_32, i32_to_f32(value))

/* Every float of 16 bits holds a byte exactly. */
#define BYTE_STEPS(X, dtype, value)                                                                \
    SMALL_INTEGER_STEPS(X, dtype, value)                                                           \
    X(dtype, F16, store_f16, i32_to_f32(value))                                                    \
    X(dtype, BF16, store_16, shift_right(i32_to_f32(value), 16))

#define FLOAT8_STEPS(X, dtype)                                                                     \
    X(dtype, F32, store_32, f8_to_f32(load_i8(p), dtype##_FORMAT))                                 \
    X(F32, dtype, store_8, f32_to_f8(load_32(p), dtype##_FORMAT))

/* The source's dtype, the target's, its store, and the value made from the elements at `p`. */
#define EACH_STEP(X)                                                                               \
    BYTE_STEPS(X, BOOL8, to_bool(load_u8(p)))                                                      \
    BYTE_STEPS(X, I8, load_i8(p))                                                                  \
    BYTE_STEPS(X, U8, load_u8(p))                                                                  \
    SMALL_INTEGER_STEPS(X, I16, load_i16(p))                                                       \
    SMALL_INTEGER_STEPS(X, U16, load_u16(p))                                                       \
    X(I32, BOOL8, store_8, to_bool(load_32(p)))                                                    \
    X(I32, I8, store_8, load_32(p))                                                                \
    X(I32, I16, store_16, load_32(p))                                                              \
    X(I32, I64, store_64, sign_extend(load_32(p)))                                                 \
    X(I32, F64, store_64, i32_to_f64(load_32(p)))                                                  \
    X(I32, F32, store_32, i32_to_f32(load_32(p)))                                                  \
    X(I32, F32_ODD, store_32, i32_to_odd_f32(load_32(p)))                                          \
    X(I32, F16, store_f16, i32_to_f32(load_32(p)))                                                 \
    X(I32, BF16, store_16, number_to_bf16(i32_to_odd_f32(load_32(p))))                             \
    X(I32, E5M2, store_8, number_to_f8(i32_to_f32(load_32(p)), E5M2_FORMAT))                       \
    X(U32, I64, store_64, zero_extend(load_32(p)))                                                 \
    X(U32, F64, store_64, u64_to_f64(zero_extend(load_32(p))))                                     \
    X(U32, F32, store_32, f64_to_f32(u64_to_f64(zero_extend(load_32(p)))))                         \
    X(U32, F32_ODD, store_32, f64_to_odd_f32(u64_to_f64(zero_extend(load_32(p)))))                 \
    X(I64, BOOL8, store_8, to_bool_64(load_64(p)))                                                 \
    X(I64, I8, store_8, low_words(load_64(p)))                                                     \
    X(I64, I32, store_32, low_words(load_64(p)))                                                   \
    X(I64, F64, store_64, i64_to_f64(load_64(p)))                                                  \
    X(I64, F32, store_32, f64_to_f32(i64_to_odd_f64(load_64(p))))                                  \
    X(I64, F32_ODD, store_32, f64_to_odd_f32(i64_to_odd_f64(load_64(p))))                          \
    X(U64, F64, store_64, u64_to_f64(load_64(p)))                                                  \
    X(U64, F32, store_32, f64_to_f32(u64_to_odd_f64(load_64(p))))                                  \
    X(U64, F32_ODD, store_32, f64_to_odd_f32(u64_to_odd_f64(load_64(p))))                          \
    X(F64, BOOL8, store_8, to_bool_64(shift_left_64(load_64(p), 1)))                               \
    X(F64, I8, store_8, f64_to_i32(load_64(p)))                                                    \
    X(F64, I32, store_32, f64_to_i32(load_64(p)))                                                  \
    X(F64, U32, store_32, low_words(f64_to_i64(load_64(p))))                                       \
    X(F64, I64, store_64, f64_to_i64(load_64(p)))                                                  \
    X(F64, U64, store_64, f64_to_u64(load_64(p)))                                                  \
    X(F64, F32, store_32, f64_to_f32(load_64(p)))                                                  \
    X(F64, F32_ODD, store_32, f64_to_odd_f32(load_64(p)))                                          \
    X(F64, E8M0, store_8, f64_to_e8m0(load_64(p)))                                                 \
    X(F32, BOOL8, store_8, to_bool(magnitude_of(load_32(p))))                                      \
    X(F32, I8, store_8, f32_to_i32(load_32(p)))                                                    \
    X(F32, I16, store_16, f32_to_i32(load_32(p)))                                                  \
    X(F32, I32, store_32, f32_to_i32(load_32(p)))                                                  \
    X(F32, F64, store_64, f32_to_f64(load_32(p)))                                                  \
    X(F32, F16, store_f16, load_32(p))                                                             \
    X(F32, BF16, store_16, f32_to_bf16(load_32(p)))                                                \
    X(F32, E8M0, store_8, f32_to_e8m0(load_32(p)))                                                 \
    X(F16, F32, store_32, load_f16(p))                                                             \
    X(F16, BF16, store_16, f32_to_bf16(load_f16(p)))                                               \
    X(BF16, I8, store_8, f32_to_i32(load_bf16(p)))                                                 \
    X(BF16, F32, store_32, load_bf16(p))                                                           \
    X(BF16, F16, store_f16, load_bf16(p))                                                          \
    X(E8M0, F32, store_32, e8m0_to_f32(load_u8(p)))                                                \
    FLOAT8_STEPS(X, E4M3FN)                                                                        \
    FLOAT8_STEPS(X, E4M3FNUZ)                                                                      \
    FLOAT8_STEPS(X, E5M2)                                                                          \
    FLOAT8_STEPS(X, E5M2FNUZ)

#define LANES_OF_store_8 Words
#define LANES_OF_store_16 Words
#define LANES_OF_store_f16 Words
#define LANES_OF_store_32 Words
#define LANES_OF_store_64 Longs

/* One lane is left to the compiler's vectorizer, which a prefetch would stop. */
SIMD INLINE void read_ahead(const char *source, size_t nbytes, size_t ahead) {
    for (size_t done = 0; LANES > 1 && done < nbytes; done += LINE)
        prefetch(source + done, (ptrdiff_t)ahead);
}

#define AS_FUNCTION(from, to, store, value)                                                        \
    SIMD INLINE LANES_OF_##store from##_as_##to(const char *p) {                                   \
        return value;                                                                              \
    }                                                                                              \
    SIMD static void from##_to_##to(char *restrict target, const char *restrict source,            \
                                    size_t count, size_t ahead, bool stream) {                     \
        const size_t span = LANES * size_of(from);                                                 \
        for (size_t i = 0; i < count; i += 4 * LANES) {                                            \
            const char *p = source + i * size_of(from);                                            \
            read_ahead(p, 4 * span, ahead);                                                        \
            store(target + i * size_of(to), from##_as_##to(p), from##_as_##to(p + span),           \
                  from##_as_##to(p + 2 * span), from##_as_##to(p + 3 * span), stream);             \
        }                                                                                          \
    }

#define AS_ENTRY(from, to, store, value) [from][to] = from##_to_##to,

EACH_STEP(AS_FUNCTION)

#include "kernels/decoders.h"

#define STEP_TABLE {{EACH_STEP(AS_ENTRY)}, {EACH_ENCODING(AS_DECODER)}, multiply}
