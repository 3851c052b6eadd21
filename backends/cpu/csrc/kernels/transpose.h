/* Packs tiles in registers where the tile is a transpose, and by plain loops elsewhere.
 *
 * A square is n vectors of n elements, where n elements fill 128 bits. Before including this file,
 * a set defines its Vector, which holds a row of one or more squares, and for it:
 *
 *   zip(out, a, b, size)                 alternates the elements of `a` and `b` within each square
 *   load_squares(source, square_stride)  reads 128 bits for each square
 *   store_squares(target, vector)
 */
#pragma once

#include "kernels/strided.h"

/* Makes n rows of one vector each.
 * Zipping the first half of the vectors with the second, log2(n) times, transposes a square. */
SIMD INLINE void transpose_block(Vector *vectors, const char *source, ptrdiff_t stride,
                                 size_t size) {
    const int n = (int)(16 / size);
    Vector zipped[16];
    UNROLL(16)
    for (int i = 0; i < n; i++)
        vectors[i] = load_squares(source + i * stride, n * stride);
    UNROLL(4)
    for (int mixed = 1; mixed < n; mixed *= 2) {
        UNROLL(8)
        for (int i = 0; i < n / 2; i++)
            zip(&zipped[2 * i], vectors[i], vectors[i + n / 2], size);
        UNROLL(16)
        for (int i = 0; i < n; i++)
            vectors[i] = zipped[i];
    }
}

/* Where blocks do not divide a length, the last one steps back and repeats a little work. */
INLINE size_t within(size_t start, size_t block, size_t length) {
    return start + block <= length ? start : length - block;
}

SIMD INLINE void pack_sized(Tile tile, size_t size) {
    size_t height = 16 / size, width = VECTOR / size;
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
            Vector vectors[16];
            transpose_block(vectors, source + top * size, tile.column_stride, size);
            UNROLL(16)
            for (size_t i = 0; i < height; i++)
                store_squares(target + (top + i) * tile.pitch, vectors[i]);
        }
    }
}

SIMD INLINE void pack_with_vectors(Tile tile) {
    if (!pack_short_runs(tile))
        WITH_ITEMSIZE(tile.itemsize, pack_sized, tile)
}
