/* The dtypes that the kernels convert: all that are not complex. */
#pragma once

#include "system/compiler.h"

/* Each with its name and its item size. The floats come last, and the small ones last of those. */
#define EACH_DTYPE(X)                                                                              \
    X(BOOL8, "bool", 1)                                                                            \
    X(I8, "int8", 1)                                                                               \
    X(U8, "uint8", 1)                                                                              \
    X(I16, "int16", 2)                                                                             \
    X(U16, "uint16", 2)                                                                            \
    X(I32, "int32", 4)                                                                             \
    X(U32, "uint32", 4)                                                                            \
    X(I64, "int64", 8)                                                                             \
    X(U64, "uint64", 8)                                                                            \
    X(F64, "float64", 8)                                                                           \
    X(F32, "float32", 4)                                                                           \
    X(F16, "float16", 2)                                                                           \
    X(BF16, "bfloat16", 2)                                                                         \
    X(E4M3FN, "float8_e4m3fn", 1)                                                                  \
    X(E4M3FNUZ, "float8_e4m3fnuz", 1)                                                              \
    X(E5M2, "float8_e5m2", 1)                                                                      \
    X(E5M2FNUZ, "float8_e5m2fnuz", 1)                                                              \
    X(E8M0, "float8_e8m0fnu", 1)

#define AS_MEMBER(dtype, name, size) dtype,
#define AS_SIZE(dtype, name, size) size,

typedef enum {
    EACH_DTYPE(AS_MEMBER)
    /* A float32 on its way to a smaller float. It was rounded to odd: cut short, with its last bit
     * set if anything was lost. Rounding that again gives what rounding once would have. */
    F32_ODD,
    DTYPE_COUNT = F32_ODD,
} Dtype;

INLINE size_t size_of(Dtype dtype) {
    static const unsigned char sizes[] = {EACH_DTYPE(AS_SIZE) 4};
    return sizes[dtype];
}

INLINE bool is_float(Dtype dtype) {
    return dtype >= F64;
}

INLINE bool is_small_float(Dtype dtype) {
    return F16 <= dtype && dtype <= E8M0;
}
