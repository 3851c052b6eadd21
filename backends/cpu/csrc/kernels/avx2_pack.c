/* Packs tiles with AVX2, whose vectors hold two squares side by side. */
#include "kernels/kernels.h"

#ifdef X86_64
#include "kernels/avx2_lanes.h"

typedef __m256i Vector;

SIMD INLINE void zip(Vector *out, Vector a, Vector b, size_t size) {
    switch (size) {
    case 1: out[0] = _mm256_unpacklo_epi8(a, b), out[1] = _mm256_unpackhi_epi8(a, b); break;
    case 2: out[0] = _mm256_unpacklo_epi16(a, b), out[1] = _mm256_unpackhi_epi16(a, b); break;
    case 4: out[0] = _mm256_unpacklo_epi32(a, b), out[1] = _mm256_unpackhi_epi32(a, b); break;
    default: out[0] = _mm256_unpacklo_epi64(a, b), out[1] = _mm256_unpackhi_epi64(a, b);
    }
}

SIMD INLINE Vector load_squares(const char *source, ptrdiff_t square_stride) {
    return _mm256_set_m128i(load_half(source + square_stride), load_half(source));
}

SIMD INLINE void store_squares(char *target, Vector vector) {
    store(target, vector, false);
}

#include "kernels/transpose.h"

SIMD void avx2_pack(Tile tile) {
    pack_with_vectors(tile);
}
#endif
