/* Runs every job with every kernel set, on buffers that end exactly where the job's ranges do.
 *
 * The sanitizers judge the accesses. Results are compared only so that no job can be a no-op.
 */
#include <assert.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jobs/jobs.h"
#include "system/pages.h"
#include "system/pool.h"

typedef struct {
    char *base, *start;
} Buffer;

/* Returns `nbytes` of noise that begin `skew` bytes past a cache line. */
static Buffer buffer(size_t nbytes, size_t skew) {
    void *base;
    assert(posix_memalign(&base, 64, skew + nbytes) == 0);
    char *start = (char *)base + skew;
    size_t done = nbytes < 1021 ? nbytes : 1021;
    for (size_t i = 0; i < done; i++)
        start[i] = (char)rand();
    for (; done < nbytes; done *= 2)
        memcpy(start + done, start, done < nbytes - done ? done : nbytes - done);
    ASAN_POISON_MEMORY_REGION(base, skew);
    return (Buffer){base, start};
}

static void copy(const Kernels *kernels, size_t nbytes, size_t skew) {
    Buffer target = buffer(nbytes, skew), source = buffer(nbytes, skew * 3 % 64);
    run_copy(kernels, target.start, source.start, nbytes);
    assert(memcmp(target.start, source.start, nbytes) == 0);
    free(target.base), free(source.base);
}

static void fill(const Kernels *kernels, size_t nbytes, size_t skew) {
    size_t period = (size_t)1 << nbytes % 5;
    nbytes += -nbytes % period;
    Buffer target = buffer(nbytes, skew), pattern = buffer(period, 0);
    run_fill(kernels, target.start, nbytes, pattern.start, period);
    assert(memcmp(target.start + nbytes - period, pattern.start, period) == 0);
    free(target.base), free(pattern.base);
}

static void convert(const Kernels *kernels, size_t count, size_t skew) {
    for (Conversion conversion = 0; conversion < CONVERSION_COUNT; conversion++) {
        size_t size = signatures[conversion].size, source_size = signatures[conversion].source_size;
        Buffer target = buffer(count * size, skew);
        Buffer source = buffer(count * source_size, skew * 3 % 64);
        run_convert(kernels, conversion, target.start, source.start, count);

        char last[4];
        const char *last_source = source.start + (count - 1) * source_size;
        portable_kernels.convert[conversion](last, last_source, 1, false);
        assert(memcmp(target.start + (count - 1) * size, last, size) == 0);
        free(target.base), free(source.base);
    }
}

/* Takes strides that count elements. */
static void gather(const Kernels *kernels, Layout layout, size_t skew) {
    size_t size = layout.itemsize, packed = size, before = 0, after = 0;
    for (size_t axis = 0; axis < layout.rank; axis++) {
        ptrdiff_t stride = layout.strides[axis] *= (ptrdiff_t)size;
        *(stride < 0 ? &before : &after) += (layout.shape[axis] - 1) * (size_t)labs(stride);
        packed *= layout.shape[axis];
    }
    Buffer target = buffer(packed, skew), source = buffer(before + after + size, skew * 3 % 64);
    run_gather(kernels, target.start, source.start + before, &layout);
    assert(memcmp(target.start + packed - size, source.start + after, size) == 0);
    free(target.base), free(source.base);
}

static void small_jobs(const Kernels *kernels, size_t skew) {
    for (size_t count = 1; count < 300000; count += count < 130 ? 1 : count * 2 + 1) {
        copy(kernels, count, skew);
        fill(kernels, count, skew);
        convert(kernels, count, skew);
    }
    gather(kernels, (Layout){4, 2, {301, 256}, {1, 301}}, skew);
    static const size_t lengths[] = {2, 3, 4, 7, 9, 16, 33, 67};
    for (size_t size = 1; size <= 16; size *= 2)
        for (size_t i = 0; i < LENGTH(lengths) * LENGTH(lengths); i++) {
            size_t rows = lengths[i / LENGTH(lengths)], columns = lengths[i % LENGTH(lengths)];
            ptrdiff_t height = (ptrdiff_t)rows, step = (ptrdiff_t)(i % 9) - 3;
            gather(kernels, (Layout){size, 2, {rows, columns}, {1, height}}, skew);
            gather(kernels, (Layout){size, 3, {2, rows, columns}, {-5, 1, -height}}, skew);
            gather(kernels, (Layout){size, 2, {rows, columns}, {401, step}}, skew);
        }
}

static void streamed_jobs(const Kernels *kernels) {
    copy(kernels, STREAM_COPY_FROM / 2 + 13, 17);
    fill(kernels, STREAM_FROM + 13, 17);
    convert(kernels, STREAM_COPY_FROM / 4 + 13, 12);
    gather(kernels, (Layout){8, 2, {1171, 1168}, {1, 1171}}, 0);
    gather(kernels, (Layout){16, 2, {811, 821}, {1, 811}}, 17);
    gather(kernels, (Layout){16, 2, {220001, 3}, {1, 220001}}, 17);
    gather(kernels, (Layout){4, 2, {301, 9001}, {-9100, 1}}, 17);
}

static void pages(void) {
    for (size_t nbytes = 1; nbytes < 9 << 20; nbytes = nbytes * 3 + 1) {
        char *start = pages_allocate(nbytes);
        start[0] = start[nbytes - 1] = 1;
        pages_free(start, nbytes);
    }
}

int main(void) {
    static const size_t skews[] = {0, 1, 8, 63};
    pool_set_threads(3);
    pages();
    for (const Kernels *const *set = kernel_sets; *set; set++) {
        if (!(*set)->supported())
            continue;
        for (size_t i = 0; i < LENGTH(skews); i++)
            small_jobs(*set, skews[i]);
        streamed_jobs(*set);
        puts((*set)->name);
    }
}
