/* The kernels in plain C, for any processor. They have no streaming stores. */
#include "kernels/floats.h"
#include "kernels/kernels.h"
#include "kernels/strided.h"

static bool supported(void) {
    return true;
}

static void copy(char *target, const char *source, size_t nbytes, bool stream) {
    memcpy(target, source, nbytes);
}

INLINE void narrow(char *restrict target, const char *restrict source, size_t count,
                   uint16_t convert(uint32_t)) {
    for (size_t i = 0; i < count; i++) {
        uint32_t wide;
        memcpy(&wide, source + i * sizeof wide, sizeof wide);
        uint16_t half = convert(wide);
        memcpy(target + i * sizeof half, &half, sizeof half);
    }
}

INLINE void widen(char *restrict target, const char *restrict source, size_t count,
                  uint32_t convert(uint16_t)) {
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, source + i * sizeof half, sizeof half);
        uint32_t wide = convert(half);
        memcpy(target + i * sizeof wide, &wide, sizeof wide);
    }
}

/* float32 holds either 16-bit float exactly, so going through it rounds only once. */
INLINE void recast(char *restrict target, const char *restrict source, size_t count,
                   uint32_t up(uint16_t), uint16_t down(uint32_t)) {
    for (size_t i = 0; i < count; i++) {
        uint16_t half;
        memcpy(&half, source + i * sizeof half, sizeof half);
        half = down(up(half));
        memcpy(target + i * sizeof half, &half, sizeof half);
    }
}

static void narrow_f16(char *target, const char *source, size_t count, bool stream) {
    narrow(target, source, count, f32_to_f16);
}

static void widen_f16(char *target, const char *source, size_t count, bool stream) {
    widen(target, source, count, f16_to_f32);
}

static void narrow_bf16(char *target, const char *source, size_t count, bool stream) {
    narrow(target, source, count, f32_to_bf16);
}

static void widen_bf16(char *target, const char *source, size_t count, bool stream) {
    widen(target, source, count, bf16_to_f32);
}

static void recast_to_f16(char *target, const char *source, size_t count, bool stream) {
    recast(target, source, count, bf16_to_f32, f32_to_f16);
}

static void recast_to_bf16(char *target, const char *source, size_t count, bool stream) {
    recast(target, source, count, f16_to_f32, f32_to_bf16);
}

static void fill(char *target, size_t nbytes, const Pattern *pattern, bool stream) {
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
        WITH_ITEMSIZE(pack_strided, tile)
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
    WITH_ITEMSIZE(scatter_sized, tile)
}

static void fence(void) {
}

const Kernels portable_kernels = {
    .name = "portable",
    .supported = supported,
    .copy = copy,
    .convert =
        {
            [F32_TO_F16] = narrow_f16,
            [F16_TO_F32] = widen_f16,
            [F32_TO_BF16] = narrow_bf16,
            [BF16_TO_F32] = widen_bf16,
            [BF16_TO_F16] = recast_to_f16,
            [F16_TO_BF16] = recast_to_bf16,
        },
    .fill = fill,
    .pack = pack,
    .fence = fence,
};
