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

/* Copies a band's columns from the source into the scratch, a line at a time. */
typedef struct {
    char *to;
    const char *from;
    size_t done; /* Bytes of the current column. */
} Reader;

SIMD INLINE void read_line(Reader *reader, ptrdiff_t stride, size_t size) {
    const size_t column_bytes = BAND_ROWS * size, columns_ahead = size < 8 ? 8 / size : 1;
    const char *from = reader->from + reader->done;
    prefetch(from, (ptrdiff_t)columns_ahead * stride);
    store_line(reader->to + reader->done, load_32(from), load_32(from + VECTOR), false);
    if ((reader->done += LINE) == column_bytes)
        *reader = (Reader){reader->to + column_bytes + LINE, reader->from + stride, 0};
}

/* Reads each band while it writes the one before, a line for a line. Memory then has reads and
 * writes to work on at once, as in a plain copy. Taking turns by the tile is half as fast, and so
 * is streaming lines to several rows in turn: a few rows are staged, and then written one by one.
 */
SIMD INLINE void stream_sized(Tile strip, char *scratch, size_t width, size_t size) {
    const size_t height = 16 / size, stride = BAND_ROWS * size + LINE;
    char *bands[] = {scratch, scratch + STRIP_SCRATCH / 2};
    Reader reader = {bands[0], strip.source};
    for (size_t line = 0; line < BAND_ROWS * width / LINE; line++)
        read_line(&reader, strip.column_stride, size);

    for (size_t top = 0; top < strip.rows; top += BAND_ROWS) {
        size_t turn = top / BAND_ROWS % 2, next = top + BAND_ROWS;
        reader = (Reader){bands[!turn], strip.source + next * size};
        for (size_t row = 0; row < BAND_ROWS; row += height) {
            _Alignas(LINE) char staged[16][STRIP_BYTES + LINE];
            for (size_t left = 0; left < width; left += VECTOR) {
                Vector vectors[16];
                transpose_block(vectors, bands[turn] + left / size * stride + row * size,
                                (ptrdiff_t)stride, size);
                UNROLL(16)
                for (size_t i = 0; i < height; i++)
                    store_squares(staged[i] + left, vectors[i]);
            }
            for (size_t i = 0; i < height; i++) {
                char *target = strip.target + (top + row + i) * strip.pitch;
                size_t left = bytes_before_line(target, LINE);
                for (size_t done = 0; done < width; done += LINE, left += LINE) {
                    if (next < strip.rows)
                        read_line(&reader, strip.column_stride, size);
                    if (done < STRIP_BYTES)
                        store_line(target + left, load_32(staged[i] + left),
                                   load_32(staged[i] + left + VECTOR), true);
                }
            }
        }
    }
}

SIMD void avx2_stream_strip(Tile strip, char *scratch) {
    if (strip.columns * strip.itemsize == STRIP_BYTES) {
        WITH_ITEMSIZE(strip.itemsize, stream_sized, strip, scratch, STRIP_BYTES)
    } else {
        WITH_ITEMSIZE(strip.itemsize, stream_sized, strip, scratch, STRIP_BYTES + LINE)
    }
}
#endif
