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

/* A band is the rows that one line of each column holds. A group is the columns of one vector. */
enum {
    STAGED_PITCH = STRIP_BYTES + LINE,
    /* Memory is slow to give one line of each column, so they are fetched in runs this long. */
    RUN_BYTES = 16 * LINE,
};

/* The calls for the groups of one run's bands together fetch the next run, group after group.
 * Columns a power of two apart share a set of the first-level cache, so it goes to the second. */
SIMD INLINE void fetch_next_run(Tile strip, size_t top, size_t left, size_t width, size_t size) {
    const size_t lines = RUN_BYTES / LINE, column_bytes = strip.rows * size, done = top * size;
    size_t call = (done / LINE % lines * width + left) / VECTOR;
    size_t column = call / lines * (VECTOR / size);
    size_t offset = (done / RUN_BYTES + 1) * RUN_BYTES + call % lines * LINE;
    if (offset >= column_bytes) /* The strip to the right usually comes next. */
        offset -= column_bytes, column += STRIP_BYTES / size;
    uintptr_t line = (uintptr_t)strip.source + offset + column * (uintptr_t)strip.column_stride;
    for (size_t i = 0; i < VECTOR / size; i++, line += (uintptr_t)strip.column_stride)
        _mm_prefetch((const char *)line, _MM_HINT_T1);
}

/* Transposes a line of each column in a group. */
SIMD INLINE void stage_group(char *staged, const char *source, ptrdiff_t stride, size_t size) {
    /* A line is read in four turns, between which 32 columns could push it out of the cache. */
    _Alignas(LINE) char lines[VECTOR][LINE];
    if (size == 1) {
        for (int i = 0; i < VECTOR; i++) {
            const char *line = source + i * stride;
            store_line(lines[i], load_32(line), load_32(line + VECTOR), false);
        }
        source = (const char *)lines, stride = LINE;
    }
    UNROLL(1)
    for (size_t done = 0; done < LINE; done += 16) {
        Vector vectors[16];
        transpose_block(vectors, source + done, stride, size);
        UNROLL(16)
        for (size_t i = 0; i < 16 / size; i++, staged += STAGED_PITCH)
            store_squares(staged, vectors[i]);
    }
}

SIMD INLINE void stream_row(char *target, const char *staged) {
    size_t left = bytes_before_line(target, LINE);
    for (size_t done = 0; done < STRIP_BYTES; done += LINE, left += LINE)
        store_line(target + left, load_32(staged + left), load_32(staged + left + VECTOR), true);
}

/* Stages each band while it writes the one before, so that memory has reads and writes to work on
 * at once, as in a plain copy. Rows go one by one: streaming to several in turn is much slower. */
SIMD INLINE void stream_sized(Tile strip, char *scratch, size_t width, size_t size) {
    const size_t height = LINE / size;
    for (size_t top = 0; top <= strip.rows; top += height) {
        size_t turn = top / height % 2, row = top ? 0 : height;
        char *band = scratch + turn * height * STAGED_PITCH;
        const char *before = scratch + !turn * height * STAGED_PITCH;
        /* Unrolled, the offsets are constants and each load follows a single column. */
        UNROLL(10)
        for (size_t left = 0; left < width; left += VECTOR) {
            if (top < strip.rows) {
                ptrdiff_t column = (ptrdiff_t)(left / size) * strip.column_stride;
                fetch_next_run(strip, top, left, width, size);
                stage_group(band + left, strip.source + top * size + column, strip.column_stride,
                            size);
            }
            for (; row < height && row * STRIP_BYTES < height * (left + VECTOR); row++)
                stream_row(strip.target + (top - height + row) * strip.pitch,
                           before + row * STAGED_PITCH);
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
