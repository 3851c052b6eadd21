/* What the files of the AVX2 set share. Only functions marked AVX2 may use those instructions. */
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

#define AVX2 __attribute__((target("avx2,f16c")))

AVX2 INLINE __m128i load_half(const char *source) {
    return _mm_loadu_si128((const __m128i_u *)source);
}

AVX2 INLINE __m256i load(const char *source) {
    return _mm256_loadu_si256((const __m256i_u *)source);
}

/* A streaming store needs an aligned target. */
AVX2 INLINE void store(char *target, __m256i vector, bool stream) {
    if (stream)
        _mm256_stream_si256((__m256i *)target, vector);
    else
        _mm256_storeu_si256((__m256i_u *)target, vector);
}

AVX2 void avx2_pack(Tile tile);
