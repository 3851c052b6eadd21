/* Cuts a strided array into tiles that fit the second-level cache.
 *
 * A tile's columns run along the last axis, where the target is dense. Its rows run along the axis
 * where the source is densest, so both sides use the whole of each cache line that they touch.
 */
#include <stdint.h>
#include <stdlib.h>

#include "jobs/jobs.h"
#include "system/pool.h"

enum {
    LINE = 64,
    TILE_BYTES = 128 << 10,
    /* A tile smaller than this costs more to reach than to pack. */
    TINY_TILE_BYTES = 256,
    /* A transpose does not split rows up to this length, so its tiles are contiguous. */
    WHOLE_ROW_BYTES = 512,
    /* Rows a multiple of this apart compete for a few sets of the cache. */
    CLASHING_PITCH = 1024,
};

/* One of the nested loops that visit the tiles, with the bytes that each turn moves by. */
typedef struct {
    size_t turns;
    ptrdiff_t target_step, source_step;
} Loop;

typedef void Packer(const Kernels *kernels, Tile tile, bool stream);

typedef struct {
    const Kernels *kernels;
    Packer *pack;
    bool stream;
    Tile first;
    size_t rows, columns;     /* Of the whole plane that the tiles cover. */
    Loop loops[MAX_AXES + 1]; /* Innermost first. */
    size_t depth, row_loop, column_loop;
} GatherJob;

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static void pack_in_place(const Kernels *kernels, Tile tile, bool stream) {
    kernels->pack(tile);
}

static void copy_rows(const Kernels *kernels, Tile tile, bool stream) {
    for (size_t row = 0; row < tile.rows; row++)
        kernels->copy(tile.target + row * tile.pitch,
                      tile.source + (ptrdiff_t)row * tile.row_stride, tile.columns * tile.itemsize,
                      stream);
}

/* Writes whole lines in order, which streaming stores need and clashing rows prefer. */
static void pack_then_copy(const Kernels *kernels, Tile tile, bool stream) {
    /* Too large for the stack that some systems give a thread. */
    static _Thread_local _Alignas(LINE) char scratch[TILE_BYTES];
    Tile staged = tile;
    staged.target = scratch;
    staged.pitch = tile.columns * tile.itemsize;
    kernels->pack(staged);

    if (tile.pitch == staged.pitch) {
        kernels->copy(tile.target, scratch, tile.rows * tile.pitch, stream);
    } else {
        tile.source = scratch;
        tile.row_stride = (ptrdiff_t)staged.pitch;
        copy_rows(kernels, tile, stream);
    }
}

static Tile tile_at(const GatherJob *job, const size_t *turn) {
    Tile tile = job->first;
    for (size_t i = 0; i < job->depth; i++) {
        tile.target += (ptrdiff_t)turn[i] * job->loops[i].target_step;
        tile.source += (ptrdiff_t)turn[i] * job->loops[i].source_step;
    }
    tile.rows = smaller(tile.rows, job->rows - turn[job->row_loop] * tile.rows);
    tile.columns = smaller(tile.columns, job->columns - turn[job->column_loop] * tile.columns);
    return tile;
}

static void gather_part(const void *argument, size_t begin, size_t end) {
    const GatherJob *job = argument;
    size_t turn[MAX_AXES + 1];
    for (size_t i = 0, rest = begin; i < job->depth; rest /= job->loops[i++].turns)
        turn[i] = rest % job->loops[i].turns;

    for (size_t left = end - begin; left; left--) {
        job->pack(job->kernels, tile_at(job, turn), job->stream);
        for (size_t i = 0; i < job->depth && ++turn[i] == job->loops[i].turns; i++)
            turn[i] = 0;
    }
    if (job->stream)
        job->kernels->fence();
}

static bool is_denser(ptrdiff_t stride, ptrdiff_t other) {
    return stride != 0 && labs(stride) < labs(other);
}

static bool is_transpose(Tile tile) {
    return is_denser(tile.row_stride, tile.column_stride);
}

static size_t choose_row_axis(const Layout *layout) {
    size_t last = layout->rank - 1, densest = last, longest = last - 1;
    for (size_t axis = last; axis--;) {
        if (is_denser(layout->strides[axis], layout->strides[densest]))
            densest = axis;
        if (layout->shape[axis] > layout->shape[longest])
            longest = axis;
    }
    size_t axis = densest == last ? last - 1 : densest;
    size_t plane_bytes = layout->shape[axis] * layout->shape[last] * layout->itemsize;
    return plane_bytes < TINY_TILE_BYTES ? longest : axis;
}

/* The fewest adjacent bytes that are worth streaming. The partial lines at a run's ends are not. */
static size_t shortest_run(Tile tile) {
    bool whole_lines = ((uintptr_t)tile.target | tile.pitch) % LINE == 0;
    return whole_lines ? 4 * LINE : 16 * LINE;
}

/* Each column of a transpose is a separate run of the source: the fewer, the better it prefetches.
 * Everything else is best read in long rows. */
static Tile first_tile(Tile plane) {
    size_t row_bytes = TILE_BYTES;
    if (is_transpose(plane) && plane.columns * plane.itemsize > WHOLE_ROW_BYTES) {
        size_t least = shortest_run(plane);
        row_bytes = TILE_BYTES / plane.rows / least * least;
        if (row_bytes < least)
            row_bytes = least;
    }
    plane.columns = smaller(plane.columns, row_bytes / plane.itemsize);
    plane.rows = smaller(plane.rows, TILE_BYTES / (plane.columns * plane.itemsize));
    return plane;
}

static bool should_stream(Tile tile, size_t nbytes) {
    size_t row_bytes = tile.columns * tile.itemsize;
    size_t run_bytes = row_bytes == tile.pitch ? tile.rows * row_bytes : row_bytes;
    return 2 * nbytes >= STREAM_FROM && run_bytes >= shortest_run(tile);
}

static Packer *choose_packer(Tile tile, bool stream) {
    if (!stream) {
        bool clashes = is_transpose(tile) && tile.pitch % CLASHING_PITCH == 0;
        return clashes ? pack_then_copy : pack_in_place;
    }
    bool contiguous = tile.column_stride == (ptrdiff_t)tile.itemsize;
    bool long_rows = tile.columns * tile.itemsize >= shortest_run(tile);
    return contiguous && long_rows ? copy_rows : pack_then_copy;
}

static size_t add_loop(GatherJob *job, size_t length, size_t step, size_t pitch, ptrdiff_t stride) {
    size_t turns = (length + step - 1) / step;
    job->loops[job->depth] =
        (Loop){turns, (ptrdiff_t)(step * pitch), turns > 1 ? (ptrdiff_t)step * stride : 0};
    return job->depth++;
}

/* Tiles follow the target's order, except that a transpose finishes its runs of the source first.
 */
static void nest_loops(GatherJob *job, const Layout *layout, const size_t *pitches,
                       size_t row_axis) {
    Tile tile = job->first;
    if (is_transpose(tile))
        job->row_loop = add_loop(job, job->rows, tile.rows, tile.pitch, tile.row_stride);
    job->column_loop = add_loop(job, job->columns, tile.columns, tile.itemsize, tile.column_stride);
    for (size_t axis = layout->rank - 1; axis--;)
        if (axis != row_axis)
            add_loop(job, layout->shape[axis], 1, pitches[axis], layout->strides[axis]);
        else if (!is_transpose(tile))
            job->row_loop = add_loop(job, job->rows, tile.rows, tile.pitch, tile.row_stride);
}

void run_gather(const Kernels *kernels, char *target, const char *source, const Layout *layout) {
    if (layout->rank == 1) {
        Layout row = {layout->itemsize, 2, {1, layout->shape[0]}, {0, layout->strides[0]}};
        run_gather(kernels, target, source, &row);
        return;
    }
    size_t pitches[MAX_AXES], nbytes = layout->itemsize;
    for (size_t axis = layout->rank; axis--; nbytes *= layout->shape[axis])
        pitches[axis] = nbytes;

    size_t row_axis = choose_row_axis(layout), last = layout->rank - 1;
    Tile plane = {
        .target = target,
        .pitch = pitches[row_axis],
        .source = source,
        .row_stride = layout->strides[row_axis],
        .column_stride = layout->strides[last],
        .rows = layout->shape[row_axis],
        .columns = layout->shape[last],
        .itemsize = layout->itemsize,
    };
    GatherJob job = {kernels, .first = first_tile(plane), .rows = plane.rows,
                     .columns = plane.columns};
    job.stream = should_stream(job.first, nbytes);
    job.pack = choose_packer(job.first, job.stream);
    nest_loops(&job, layout, pitches, row_axis);

    size_t tiles = 1;
    for (size_t i = 0; i < job.depth; i++)
        tiles *= job.loops[i].turns;
    pool_run(gather_part, &job, tiles, nbytes / tiles);
}
