/* The ways of storing quantized weights that the kernels decode. */
#pragma once

#include "system/compiler.h"

/* Each with its name, and the elements and the bytes of its smallest whole piece.
 * GGUF's blocks, which hold their own scales, come first. The rest are codes alone. */
#define EACH_ENCODING(X)                                                                           \
    X(Q4_0, "Q4_0", 32, 18)                                                                        \
    X(Q8_0, "Q8_0", 32, 34)                                                                        \
    X(Q4_K, "Q4_K", 256, 144)                                                                      \
    X(Q5_K, "Q5_K", 256, 176)                                                                      \
    X(Q6_K, "Q6_K", 256, 210)                                                                      \
    X(E2M1, "float4_e2m1fn", 2, 1)                                                                 \
    X(E4M3FN, "float8_e4m3fn", 1, 1)                                                               \
    X(E4M3FNUZ, "float8_e4m3fnuz", 1, 1)                                                           \
    X(E5M2, "float8_e5m2", 1, 1)                                                                   \
    X(E5M2FNUZ, "float8_e5m2fnuz", 1, 1)

#define AS_ENCODING(encoding, name, count, nbytes) IN_##encoding,
#define AS_PIECE(encoding, name, count, nbytes) {count, nbytes},

typedef enum { EACH_ENCODING(AS_ENCODING) ENCODING_COUNT } Encoding;

typedef struct {
    size_t count, nbytes;
} Piece;

INLINE Piece piece_of(Encoding encoding) {
    static const Piece pieces[] = {EACH_ENCODING(AS_PIECE)};
    return pieces[encoding];
}

/* `count` makes whole pieces. */
INLINE size_t encoded_bytes(Encoding encoding, size_t count) {
    return count / piece_of(encoding).count * piece_of(encoding).nbytes;
}

INLINE bool needs_scales(Encoding encoding) {
    return encoding >= IN_E2M1;
}
