/* Whole operations: each cuts its work into parts, and has the pool run a kernel on every part.
 *
 * They know nothing of Python, trust their ranges, and are complete on return.
 */
#pragma once

#include <string.h>

#include "kernels/kernels.h"

enum {
    MAX_AXES = 64,
    /* A job that reads and writes this much outgrows the cache, so it uses streaming stores. */
    STREAM_FROM = 20 << 20,
    /* A copy or a widening is bound by its stores, which the cache takes faster up to here. */
    STREAM_COPY_FROM = 36 << 20,
};

/* The strides count bytes, and are multiples of the item size. */
typedef struct {
    size_t length;
    ptrdiff_t target_stride, source_stride;
} Axis;

/* Both ends of a strided copy. No axis is empty, and no two elements of the target coincide. */
typedef struct {
    size_t itemsize, rank;
    Axis axes[MAX_AXES];
} Layout;

/* `count` pieces of `nbytes`. The offsets are arrays of int64_t that may be misaligned. */
typedef struct {
    char *target;
    const char *source;
    const char *offsets, *source_offsets;
    size_t count, nbytes;
} Batch;

/* One axis of a tile, which begins `origin` elements into the first of the blocks that cover it. */
typedef struct {
    size_t length, block, origin;
} Span;

/* A float32 for each block that a tile touches, in C order. They may be misaligned. */
typedef struct {
    const char *grid;
    Span rows, columns;
} Scales;

/* `count` elements, in whole pieces, for a float dtype of 16 bits or more. */
typedef struct {
    char *target;
    Dtype dtype;
    const char *source;
    Encoding encoding;
    size_t count;
    Scales scales; /* Only for an encoding that needs them. */
} Decoding;

INLINE size_t blocks_in(Span span) {
    return span.length ? (span.origin + span.length - 1) / span.block + 1 : 0;
}

INLINE int64_t offset_at(const char *offsets, size_t index) {
    int64_t offset;
    memcpy(&offset, offsets + index * sizeof offset, sizeof offset);
    return offset;
}

void run_copy(const Kernels *kernels, char *target, const char *source, size_t nbytes);

void run_convert(const Kernels *kernels, char *target, Dtype dtype, const char *source,
                 Dtype source_dtype, size_t count);

void run_decode(const Kernels *kernels, Decoding work);

/* `period`, the length of the pattern, divides 16. */
void run_fill(const Kernels *kernels, char *target, size_t nbytes, const char *pattern,
              size_t period);

/* Writes no byte between the target's elements. */
void run_strided(const Kernels *kernels, char *target, const char *source, const Layout *layout);

void run_batch(const Kernels *kernels, Batch batch);

/* Gives `simple` at least two axes, as few as can be, along which the target goes forwards in ever
 * smaller strides. Moves the pointers to the element that then comes first. */
void simplify_layout(Layout *simple, const Layout *layout, char **target, const char **source);
