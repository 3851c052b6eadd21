/* Whole operations: each cuts its work into parts, and has the pool run a kernel on every part.
 *
 * They know nothing of Python, trust their ranges, and are complete on return.
 */
#pragma once

#include "kernels/kernels.h"

enum {
    MAX_AXES = 64,
    /* A job that reads and writes this much outgrows the cache, so it uses streaming stores. */
    STREAM_FROM = 20 << 20,
    /* A copy or a widening is bound by its stores, which the cache takes faster up to here. */
    STREAM_COPY_FROM = 36 << 20,
};

typedef struct {
    const char *dtype, *source_dtype;
    size_t size, source_size;
} Signature;

extern const Signature signatures[CONVERSION_COUNT];

/* Strided elements. The strides count bytes, and are multiples of the item size. */
typedef struct {
    size_t itemsize, rank;
    size_t shape[MAX_AXES];
    ptrdiff_t strides[MAX_AXES];
} Layout;

void run_copy(const Kernels *kernels, char *target, const char *source, size_t nbytes);

void run_convert(const Kernels *kernels, Conversion conversion, char *target, const char *source,
                 size_t count);

/* `period`, the length of the pattern, divides 16. */
void run_fill(const Kernels *kernels, char *target, size_t nbytes, const char *pattern,
              size_t period);

/* Packs the elements in C order. There is at least one axis, and none is empty. */
void run_gather(const Kernels *kernels, char *target, const char *source, const Layout *layout);
