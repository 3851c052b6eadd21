/* Packs any tile in plain C. Each set inlines these loops, and so has them vectorized its own way.
 *
 * The switches turn item sizes and common steps into constants, which is what lets that happen.
 */
#pragma once

#include <string.h>

#include "kernels/kernels.h"

/* Calls `function(..., size)` with the item size as a constant. */
#define WITH_ITEMSIZE(itemsize, function, ...)                                                     \
    switch (itemsize) {                                                                            \
    case 1: function(__VA_ARGS__, 1); break;                                                       \
    case 2: function(__VA_ARGS__, 2); break;                                                       \
    case 4: function(__VA_ARGS__, 4); break;                                                       \
    case 8: function(__VA_ARGS__, 8); break;                                                       \
    default: function(__VA_ARGS__, 16); break;                                                     \
    }

INLINE void move_line(char *restrict target, size_t target_stride, const char *restrict source,
                      ptrdiff_t source_stride, size_t count, size_t size) {
    UNROLL(4)
    for (size_t i = 0; i < count; i++)
        memcpy(target + i * target_stride, source + (ptrdiff_t)i * source_stride, size);
}

INLINE void pack_by_row(Tile tile, ptrdiff_t column_stride, size_t size) {
    for (size_t row = 0; row < tile.rows; row++)
        move_line(tile.target + row * tile.pitch, size,
                  tile.source + (ptrdiff_t)row * tile.row_stride, column_stride, tile.columns,
                  size);
}

INLINE void move_by_column(Tile tile, size_t size) {
    for (size_t column = 0; column < tile.columns; column++)
        move_line(tile.target + column * tile.step, tile.pitch,
                  tile.source + (ptrdiff_t)column * tile.column_stride, tile.row_stride, tile.rows,
                  size);
}

/* Weaves a few contiguous planes together, as from NCHW to NHWC. */
INLINE void interleave(char *restrict target, const char *restrict source, ptrdiff_t plane_stride,
                       size_t count, size_t planes, size_t size) {
    for (size_t i = 0; i < count; i++)
        for (size_t plane = 0; plane < planes; plane++)
            memcpy(target + (i * planes + plane) * size,
                   source + (ptrdiff_t)plane * plane_stride + i * size, size);
}

/* Copies contiguous rows of `width` to twice `width` bytes, as two moves that may overlap. */
INLINE void move_row_ends(Tile tile, size_t width) {
    enum { ROWS_AHEAD = 64 };

    size_t last = tile.columns * tile.itemsize - width;
    for (size_t row = 0; row < tile.rows; row++) {
        char *target = tile.target + row * tile.pitch;
        const char *source = tile.source + (ptrdiff_t)row * tile.row_stride;
        prefetch(target, ROWS_AHEAD * (ptrdiff_t)tile.pitch);
        prefetch(source, ROWS_AHEAD * tile.row_stride);
        memcpy(target, source, width);
        memcpy(target + last, source + last, width);
    }
}

/* Says whether the tile had contiguous rows too short to repay a call of memcpy, and is done. */
INLINE bool pack_short_runs(Tile tile) {
    size_t row_bytes = tile.columns * tile.itemsize;
    if (tile.column_stride != (ptrdiff_t)tile.itemsize || row_bytes < 2 || row_bytes > 64)
        return false;
    if (row_bytes > 32)
        move_row_ends(tile, 32);
    else if (row_bytes > 16)
        move_row_ends(tile, 16);
    else if (row_bytes > 8)
        move_row_ends(tile, 8);
    else if (row_bytes > 4)
        move_row_ends(tile, 4);
    else
        move_row_ends(tile, 2);
    return true;
}

INLINE void pack_short_rows(Tile tile, size_t size) {
    bool planar = tile.row_stride == (ptrdiff_t)size && tile.pitch == tile.columns * size;
    switch (planar ? tile.columns : 0) {
    case 2: interleave(tile.target, tile.source, tile.column_stride, tile.rows, 2, size); break;
    case 3: interleave(tile.target, tile.source, tile.column_stride, tile.rows, 3, size); break;
    case 4: interleave(tile.target, tile.source, tile.column_stride, tile.rows, 4, size); break;
    default: move_by_column(tile, size);
    }
}

INLINE void pack_long_rows(Tile tile, size_t size) {
    ptrdiff_t unit = (ptrdiff_t)size;
    switch (tile.column_stride / unit) {
    case -1: pack_by_row(tile, -unit, size); break;
    case 0: pack_by_row(tile, 0, size); break;
    case 1: pack_by_row(tile, unit, size); break;
    case 2: pack_by_row(tile, 2 * unit, size); break;
    case 3: pack_by_row(tile, 3 * unit, size); break;
    case 4: pack_by_row(tile, 4 * unit, size); break;
    default: pack_by_row(tile, tile.column_stride, size);
    }
}

INLINE void pack_strided(Tile tile, size_t size) {
    if (tile.columns < SHORT_ROW)
        pack_short_rows(tile, size);
    else
        pack_long_rows(tile, size);
}
