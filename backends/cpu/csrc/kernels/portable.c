/* The kernels in plain C, for any processor. They have no streaming stores. */
#include "kernels/kernels.h"
#include "kernels/strided.h"

void portable_copy(char *target, const char *source, size_t nbytes, bool stream) {
    memcpy(target, source, nbytes);
}

void portable_fill(char *target, size_t nbytes, const Pattern *pattern, bool stream) {
    Pattern line = *pattern;
    if (memcmp(line.bytes, line.bytes + 1, 16) == 0) {
        memset(target, line.bytes[0], nbytes);
        return;
    }
    for (; nbytes >= sizeof line; target += sizeof line, nbytes -= sizeof line)
        memcpy(target, &line, sizeof line);
    memcpy(target, &line, nbytes);
}

static void pack(Tile tile) {
    if (!pack_short_runs(tile))
        WITH_ITEMSIZE(tile.itemsize, pack_strided, tile)
}

/* Each line of the target has to be read before part of it is written, so ask for it ahead. */
INLINE void scatter_line(char *target, size_t step, const char *source, ptrdiff_t stride,
                         size_t count, size_t size) {
    const size_t group = size < 4 ? 16 : 32 / size, ahead = 2048 / size;
    for (; count > group; count -= group) {
        prefetch(target, (ptrdiff_t)(ahead * step));
        prefetch(source, (ptrdiff_t)ahead * stride);
        UNROLL(16)
        for (size_t i = 0; i < group; i++, target += step, source += stride)
            memcpy(target, source, size);
    }
    move_line(target, step, source, stride, count, size);
}

INLINE void scatter_sized(Tile tile, size_t size) {
    if (tile.columns < SHORT_ROW)
        move_by_column(tile, size);
    else
        for (size_t row = 0; row < tile.rows; row++)
            scatter_line(tile.target + row * tile.pitch, tile.step,
                         tile.source + (ptrdiff_t)row * tile.row_stride, tile.column_stride,
                         tile.columns, size);
}

void scatter(Tile tile) {
    WITH_ITEMSIZE(tile.itemsize, scatter_sized, tile)
}

void portable_fence(void) {
}

extern const StepTable portable_steps;

const Kernels portable_kernels = {
    .name = "portable",
    .copy = portable_copy,
    .steps = &portable_steps,
    .fill = portable_fill,
    .pack = pack,
    .fence = portable_fence,
};
