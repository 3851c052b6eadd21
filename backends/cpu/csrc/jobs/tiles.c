/* Cuts a strided copy into tiles that fit the second-level cache.
 *
 * A tile's columns run along the last axis, where the target is densest. Its rows run along the
 * axis where the source is densest, so both sides use the whole of each cache line that they touch.
 */
#include <stdint.h>
#include <stdlib.h>

#include "jobs/jobs.h"
#include "system/pool.h"

enum {
    TILE_BYTES = 128 << 10,
    /* A tile smaller than this costs more to reach than to pack. */
    TINY_TILE_BYTES = 256,
    /* A transpose does not split rows up to this length, so its tiles are contiguous. */
    WHOLE_ROW_BYTES = 512,
    /* Rows up to this length that begin within a line lose more at their ends than strips gain. */
    RAGGED_ROW_BYTES = 2048,
    /* Rows a multiple of this apart compete for a few sets of the cache. */
    CLASHING_PITCH = 1024,
    /* A strip's first read and last write overlap nothing, so it should have many bands. */
    SHORTEST_STRIP = 1024,
    TALLEST_STRIP = 8192,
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
} TileJob;

/* Too large for the stack that some systems give a thread. */
static _Thread_local _Alignas(LINE) char scratch[TILE_BYTES];
_Static_assert(sizeof scratch >= STRIP_SCRATCH, "the scratch holds two bands");

static bool has_gaps(Tile tile) {
    return tile.step != tile.itemsize;
}

static bool rows_begin_on_lines(Tile tile) {
    return ((uintptr_t)tile.target | tile.pitch) % LINE == 0;
}

static void pack_in_place(const Kernels *kernels, Tile tile, bool stream) {
    (has_gaps(tile) ? scatter : kernels->pack)(tile);
}

static void copy_rows(const Kernels *kernels, Tile tile, bool stream) {
    for (size_t row = 0; row < tile.rows; row++)
        kernels->copy(tile.target + row * tile.pitch,
                      tile.source + (ptrdiff_t)row * tile.row_stride, tile.columns * tile.itemsize,
                      stream);
}

/* Writes whole lines in order, which streaming stores need and clashing rows prefer. */
static void pack_then_copy(const Kernels *kernels, Tile tile, bool stream) {
    Tile staged = tile;
    staged.target = scratch;
    staged.step = tile.itemsize;
    staged.pitch = tile.columns * tile.itemsize;
    kernels->pack(staged);

    tile.source = scratch;
    tile.row_stride = (ptrdiff_t)staged.pitch;
    tile.column_stride = (ptrdiff_t)staged.step;
    if (has_gaps(tile))
        scatter(tile);
    else if (tile.pitch == staged.pitch)
        kernels->copy(tile.target, scratch, tile.rows * tile.pitch, stream);
    else
        copy_rows(kernels, tile, stream);
}

/* What does not make up a whole band is packed as an ordinary tile. */
static void pack_strip(const Kernels *kernels, Tile strip, bool stream) {
    Tile part = strip;
    part.rows = strip.rows / BAND_ROWS * BAND_ROWS;
    part.columns += rows_begin_on_lines(strip) ? 0 : LINE / strip.itemsize;
    if (part.rows)
        kernels->stream_strip(part, scratch);
    if (part.rows < strip.rows) {
        strip.target += part.rows * strip.pitch;
        strip.source += part.rows * strip.itemsize;
        strip.rows -= part.rows;
        pack_then_copy(kernels, strip, stream);
    }
}

static Tile tile_at(const TileJob *job, const size_t *turn) {
    Tile tile = job->first;
    for (size_t i = 0; i < job->depth; i++) {
        tile.target += (ptrdiff_t)turn[i] * job->loops[i].target_step;
        tile.source += (ptrdiff_t)turn[i] * job->loops[i].source_step;
    }
    tile.rows = smaller(tile.rows, job->rows - turn[job->row_loop] * tile.rows);
    tile.columns = smaller(tile.columns, job->columns - turn[job->column_loop] * tile.columns);
    return tile;
}

static void tiles_part(const void *argument, size_t begin, size_t end) {
    const TileJob *job = argument;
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
    return stride != 0 && llabs(stride) < llabs(other);
}

static bool is_transpose(Tile tile) {
    return is_denser(tile.row_stride, tile.column_stride);
}

static size_t choose_row_axis(const Layout *layout) {
    const Axis *axes = layout->axes;
    size_t last = layout->rank - 1, densest = last, longest = last - 1;
    for (size_t axis = last; axis--;) {
        if (is_denser(axes[axis].source_stride, axes[densest].source_stride))
            densest = axis;
        if (axes[axis].length > axes[longest].length)
            longest = axis;
    }
    size_t axis = densest == last ? last - 1 : densest;
    size_t plane_bytes = axes[axis].length * axes[last].length * layout->itemsize;
    return plane_bytes < TINY_TILE_BYTES ? longest : axis;
}

/* The fewest adjacent bytes that are worth streaming. The partial lines at a run's ends are not. */
static size_t shortest_run(Tile tile) {
    return rows_begin_on_lines(tile) ? 4 * LINE : 16 * LINE;
}

static bool suits_strips(Tile plane) {
    size_t least = rows_begin_on_lines(plane) ? WHOLE_ROW_BYTES : RAGGED_ROW_BYTES;
    return is_transpose(plane) && plane.row_stride == (ptrdiff_t)plane.itemsize &&
           plane.rows >= SHORTEST_STRIP && plane.columns * plane.itemsize > least;
}

static void copy_columns(const Kernels *kernels, Tile plane, Layout layout, size_t begin,
                         size_t end) {
    layout.axes[layout.rank - 1].length = end - begin;
    if (begin < end)
        run_strided(kernels, plane.target + begin * plane.step,
                    plane.source + (ptrdiff_t)begin * plane.column_stride, &layout);
}

/* Strips write whole lines, so in a row that begins within one they are shifted to the right.
 * Copies the columns that they may miss at both ends, and returns how many to cut into strips. */
static size_t copy_margins(const Kernels *kernels, Tile plane, const Layout *layout) {
    uintptr_t starts = (uintptr_t)plane.target;
    for (size_t axis = 0; axis < layout->rank - 1; axis++)
        starts |= (uintptr_t)layout->axes[axis].target_stride;
    size_t shift = starts % LINE ? LINE / plane.itemsize : 0, width = STRIP_BYTES / plane.itemsize;
    size_t columns = (plane.columns - shift) / width * width;
    copy_columns(kernels, plane, *layout, 0, shift);
    copy_columns(kernels, plane, *layout, columns, plane.columns);
    return columns;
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
    return 2 * nbytes >= STREAM_FROM && !has_gaps(tile) && run_bytes >= shortest_run(tile);
}

static Packer *choose_packer(Tile tile, bool stream) {
    if (has_gaps(tile))
        return is_transpose(tile) && tile.columns >= SHORT_ROW ? pack_then_copy : pack_in_place;
    if (!stream) {
        bool clashes = is_transpose(tile) && tile.pitch % CLASHING_PITCH == 0;
        return clashes ? pack_then_copy : pack_in_place;
    }
    bool contiguous = tile.column_stride == (ptrdiff_t)tile.itemsize;
    bool long_rows = tile.columns * tile.itemsize >= shortest_run(tile);
    return contiguous && long_rows ? copy_rows : pack_then_copy;
}

/* Adds a loop that takes `count` elements of the axis at each turn. */
static size_t add_loop(TileJob *job, Axis axis, size_t count) {
    ptrdiff_t step = (ptrdiff_t)count;
    size_t turns = count == axis.length ? 1 : (axis.length + count - 1) / count;
    job->loops[job->depth] = (Loop){turns, step * axis.target_stride, step * axis.source_stride};
    return job->depth++;
}

/* Tiles follow the target's order, except that a transpose finishes its runs of the source first.
 */
static void nest_loops(TileJob *job, const Layout *layout, size_t row_axis) {
    Tile tile = job->first;
    job->depth = 0;
    if (is_transpose(tile))
        job->row_loop = add_loop(job, layout->axes[row_axis], tile.rows);
    job->column_loop = add_loop(job, layout->axes[layout->rank - 1], tile.columns);
    for (size_t axis = layout->rank - 1; axis--;)
        if (axis != row_axis)
            add_loop(job, layout->axes[axis], 1);
        else if (!is_transpose(tile))
            job->row_loop = add_loop(job, layout->axes[axis], tile.rows);
}

void run_strided(const Kernels *kernels, char *target, const char *source, const Layout *layout) {
    Layout simple;
    simplify_layout(&simple, layout, &target, &source);
    size_t nbytes = simple.itemsize;
    for (size_t axis = 0; axis < simple.rank; axis++)
        nbytes *= simple.axes[axis].length;

    size_t row_axis = choose_row_axis(&simple);
    Axis rows = simple.axes[row_axis], columns = simple.axes[simple.rank - 1];
    Tile plane = {
        .target = target,
        .pitch = (size_t)rows.target_stride,
        .step = (size_t)columns.target_stride,
        .source = source,
        .row_stride = rows.source_stride,
        .column_stride = columns.source_stride,
        .rows = rows.length,
        .columns = columns.length,
        .itemsize = simple.itemsize,
    };
    TileJob job; /* Clearing its many loops would take as long as a small copy. */
    job.kernels = kernels;
    job.first = first_tile(plane);
    job.rows = plane.rows;
    job.columns = plane.columns;
    job.stream = should_stream(job.first, nbytes);
    job.pack = choose_packer(job.first, job.stream);
    if (job.stream && kernels->stream_strip && suits_strips(plane)) {
        job.first.rows = smaller(plane.rows, TALLEST_STRIP);
        job.first.columns = STRIP_BYTES / plane.itemsize;
        job.columns = simple.axes[simple.rank - 1].length = copy_margins(kernels, plane, &simple);
        job.pack = pack_strip;
    }
    nest_loops(&job, &simple, row_axis);

    size_t tiles = 1;
    for (size_t i = 0; i < job.depth; i++)
        tiles *= job.loops[i].turns;
    pool_run(tiles_part, &job, tiles, nbytes / tiles);
}
