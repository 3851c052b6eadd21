/* The inner loops, in one set for each kind of processor.
 *
 * Every kernel runs on the calling thread, takes pointers of any alignment, touches no byte outside
 * its ranges, and gives the same bits in every set. Source and target never overlap.
 *
 * `stream` allows stores that bypass the cache. Call `fence` before another thread reads them.
 */
#pragma once

#include "kernels/dtypes.h"
#include "kernels/encodings.h"

enum {
    LINE = 64,
    /* The processor's own prefetching starts afresh on every page, so ask for a source this early.
     */
    READ_AHEAD = 16 << 10,
    /* A loop over fewer elements than this costs more than they do. */
    SHORT_ROW = 8,
    /* A step of a conversion takes a multiple of this many elements. */
    STEP_GROUP = 32,
    F32_INFINITY = 0x7f800000,
    F32_QUIET = 0x00400000,
};

INLINE size_t bytes_before_line(const char *target, size_t nbytes) {
    return smaller((0 - (uintptr_t)target) % LINE, nbytes);
}

/* A fill's pattern, repeated so that a vector can be loaded at any phase. Its period divides 16. */
typedef struct {
    char bytes[64];
} Pattern;

/* A rectangle of strided elements, and the place that it is copied to.
 * The target's rows are `pitch` apart and its columns `step`. These and the strides count bytes. */
typedef struct {
    char *target;
    size_t pitch, step;
    const char *source;
    ptrdiff_t row_stride, column_stride;
    size_t rows, columns, itemsize;
} Tile;

/* A strip is a tall transpose, STRIP_BYTES wide in the target, that is moved in bands of rows. */
enum {
    STRIP_BYTES = 4 * LINE,
    /* This many rows make whole bands at every item size. */
    BAND_ROWS = LINE,
    STRIP_SCRATCH = 2 * BAND_ROWS * (STRIP_BYTES + LINE),
};

/* Turns `count` elements into as many of another dtype, under the default floating-point modes.
 * It prefetches the source `ahead` bytes early. To stream, the target must begin on a line. */
typedef void Step(char *target, const char *source, size_t count, size_t ahead, bool stream);

typedef struct {
    /* By source and then target. Most pairs have no step of their own. */
    Step *between[DTYPE_COUNT][F32_ODD + 1];
    /* To float32, from whole pieces. */
    Step *decode[ENCODING_COUNT];
    /* Multiplies `first_run` values by the first float32 in `scales`, and each `run` by the next.
     */
    void (*multiply)(float *values, size_t count, const char *scales, size_t first_run, size_t run);
} StepTable;

typedef struct {
    const char *name;
    bool (*supported)(void); /* NULL if every processor that runs this build has the set. */
    void (*copy)(char *target, const char *source, size_t nbytes, bool stream);
    const StepTable *steps;
    void (*fill)(char *target, size_t nbytes, const Pattern *pattern, bool stream);
    void (*pack)(Tile tile); /* For a tile whose `step` is its item size. */
    /* Streams STRIP_BYTES of each row, from its first whole line on. The strip has whole bands, a
     * source with contiguous columns, and one more line of columns unless its rows begin on lines.
     * NULL in a set without streaming stores. */
    void (*stream_strip)(Tile strip, char *scratch);
    void (*fence)(void);
} Kernels;

/* Copies a tile with gaps between the target's columns, and leaves the gaps alone. No set has a
 * faster way to do that than one element at a time. */
void scatter(Tile tile);

/* The portable kernels that other sets may borrow. */
void portable_copy(char *target, const char *source, size_t nbytes, bool stream);
void portable_fill(char *target, size_t nbytes, const Pattern *pattern, bool stream);
void portable_fence(void);

INLINE bool can_run(const Kernels *kernels) {
    return !kernels->supported || kernels->supported();
}

/* Every set in this build, fastest first and then NULL. */
extern const Kernels *const kernel_sets[];
