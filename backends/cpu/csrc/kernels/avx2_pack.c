/* Packs tiles with AVX2: in registers where the tile is a transpose, and by plain loops elsewhere.
 */
#include "kernels/kernels.h"

#ifdef X86_64
#include "kernels/avx2.h"
#include "kernels/strided.h"

/* Alternates the elements of `a` and `b` within each 128-bit lane, giving two vectors. */
AVX2 INLINE void zip(__m256i *out, __m256i a, __m256i b, size_t size) {
    switch (size) {
    case 1: out[0] = _mm256_unpacklo_epi8(a, b), out[1] = _mm256_unpackhi_epi8(a, b); break;
    case 2: out[0] = _mm256_unpacklo_epi16(a, b), out[1] = _mm256_unpackhi_epi16(a, b); break;
    case 4: out[0] = _mm256_unpacklo_epi32(a, b), out[1] = _mm256_unpackhi_epi32(a, b); break;
    default: out[0] = _mm256_unpacklo_epi64(a, b), out[1] = _mm256_unpackhi_epi64(a, b);
    }
}

/* Packs n rows of 2n columns, where n elements fill a lane: one square in each lane.
 * Zipping the first half of the vectors with the second, log2(n) times, transposes a square. */
AVX2 INLINE void transpose_block(char *target, size_t pitch, const char *source, ptrdiff_t stride,
                                 size_t size) {
    const int n = 16 / size;
    __m256i vectors[16], zipped[16];
    UNROLL(16)
    for (int i = 0; i < n; i++)
        vectors[i] =
            _mm256_set_m128i(load_half(source + (i + n) * stride), load_half(source + i * stride));
    UNROLL(4)
    for (int round = 0; round < __builtin_ctz(n); round++) {
        UNROLL(8)
        for (int i = 0; i < n / 2; i++)
            zip(&zipped[2 * i], vectors[i], vectors[i + n / 2], size);
        UNROLL(16)
        for (int i = 0; i < n; i++)
            vectors[i] = zipped[i];
    }
    UNROLL(16)
    for (int i = 0; i < n; i++)
        store(target + i * pitch, vectors[i], false);
}

/* Where blocks do not divide a length, the last one steps back and repeats a little work. */
INLINE size_t within(size_t start, size_t block, size_t length) {
    return start + block <= length ? start : length - block;
}

AVX2 INLINE void pack_sized(Tile tile, size_t size) {
    size_t height = 16 / size, width = 2 * height;
    if (tile.row_stride != (ptrdiff_t)size || tile.rows < height || tile.columns < width) {
        pack_strided(tile, size);
        return;
    }
    for (size_t column = 0; column < tile.columns; column += width) {
        size_t left = within(column, width, tile.columns);
        char *target = tile.target + left * size;
        const char *source = tile.source + (ptrdiff_t)left * tile.column_stride;
        for (size_t row = 0; row < tile.rows; row += height) {
            size_t top = within(row, height, tile.rows);
            transpose_block(target + top * tile.pitch, tile.pitch, source + top * size,
                            tile.column_stride, size);
        }
    }
}

AVX2 void avx2_pack(Tile tile) {
    if (!pack_short_runs(tile))
        WITH_ITEMSIZE(pack_sized, tile)
}
#endif
