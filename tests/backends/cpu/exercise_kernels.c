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

static void convert(const Kernels *kernels, Dtype to, Dtype from, size_t count, size_t skew) {
    size_t size = size_of(to), source_size = size_of(from);
    Buffer target = buffer(count * size, skew), source = buffer(count * source_size, skew * 3 % 64);
    run_convert(kernels, target.start, to, source.start, from, count);

    char last[8];
    run_convert(kernels, last, to, source.start + (count - 1) * source_size, from, 1);
    assert(memcmp(target.start + (count - 1) * size, last, size) == 0);
    free(target.base), free(source.base);
}

static void convert_every_pair(const Kernels *kernels, size_t count, size_t skew) {
    for (Dtype from = 0; from < DTYPE_COUNT; from++)
        for (Dtype to = 0; to < DTYPE_COUNT; to++)
            convert(kernels, to, from, count, skew);
}

/* Gives every value of a small dtype to every step that takes it, for UBSan to judge. */
static void convert_every_value(const Kernels *kernels) {
    static uint16_t values[1 << 16];
    static char results[8 << 16];
    for (Dtype from = 0; from < DTYPE_COUNT; from++) {
        size_t size = size_of(from), count = size == 1 ? 1 << 8 : 1 << 16;
        for (size_t i = 0; size <= 2 && i < count; i++)
            size == 1 ? (((uint8_t *)values)[i] = (uint8_t)i) : (values[i] = (uint16_t)i);
        for (Dtype to = 0; size <= 2 && to < DTYPE_COUNT; to++)
            run_convert(kernels, results, to, (char *)values, from, count);
    }
}

/* Compares the last piece with what it gives alone, under the last scale. */
static void decode(const Kernels *kernels, Dtype dtype, Encoding encoding, Span rows, Span columns,
                   size_t skew) {
    Piece piece = piece_of(encoding);
    columns.length += -columns.length % piece.count;
    size_t count = rows.length * columns.length, size = size_of(dtype);
    size_t nbytes = encoded_bytes(encoding, count), scales = blocks_in(rows) * blocks_in(columns);
    Buffer target = buffer(count * size, skew), source = buffer(nbytes, skew * 3 % 64);
    Buffer grid = buffer(scales * 4, skew);
    run_decode(kernels, (Decoding){target.start, dtype, source.start, encoding, count,
                                   (Scales){grid.start, rows, columns}});

    char last[256 * 8];
    Scales scale = {grid.start + (scales - 1) * 4, {1, 1}, {piece.count, piece.count}};
    run_decode(kernels, (Decoding){last, dtype, source.start + nbytes - piece.nbytes, encoding,
                                   piece.count, scale});
    assert(memcmp(target.start + (count - 1) * size, last + (piece.count - 1) * size, size) == 0);
    free(target.base), free(source.base), free(grid.base);
}

/* Makes a buffer for one end of a strided copy, and gives its first and last elements. */
static Buffer strided_buffer(const Layout *layout, bool is_target, size_t skew, char **first,
                             char **last) {
    size_t before = 0, after = 0;
    for (const Axis *axis = layout->axes; axis < layout->axes + layout->rank; axis++) {
        ptrdiff_t stride = is_target ? axis->target_stride : axis->source_stride;
        *(stride < 0 ? &before : &after) += (axis->length - 1) * (size_t)labs(stride);
    }
    Buffer result = buffer(before + after + layout->itemsize, skew);
    *first = result.start + before, *last = result.start + after;
    return result;
}

/* A shape, and the source's strides in elements. */
typedef struct {
    size_t itemsize, rank, shape[3];
    ptrdiff_t strides[3];
} View;

/* Copies to a target in C order, with `step` between its columns and `pad` after each row. */
static void strided(const Kernels *kernels, View view, ptrdiff_t step, ptrdiff_t pad, size_t skew) {
    Layout layout = {view.itemsize, view.rank};
    ptrdiff_t size = (ptrdiff_t)view.itemsize;
    for (size_t i = view.rank; i--;
         step = step * (ptrdiff_t)view.shape[i] + (step < 0 ? -pad : pad))
        layout.axes[i] = (Axis){view.shape[i], step * size, view.strides[i] * size};

    char *to, *last_to, *from, *last_from;
    Buffer target = strided_buffer(&layout, true, skew, &to, &last_to);
    Buffer source = strided_buffer(&layout, false, skew * 3 % 64, &from, &last_from);
    run_strided(kernels, to, from, &layout);
    assert(memcmp(last_to, last_from, view.itemsize) == 0);
    free(target.base), free(source.base);
}

static void gather(const Kernels *kernels, View view, size_t skew) {
    strided(kernels, view, 1, 0, skew);
}

/* Reverses the order of the pieces. */
static void batch(const Kernels *kernels, size_t count, size_t nbytes, size_t skew) {
    Buffer target = buffer(count * nbytes, skew), source = buffer(count * nbytes, skew * 3 % 64);
    Buffer offsets = buffer(count * 8, skew), source_offsets = buffer(count * 8, skew);
    for (size_t i = 0; i < count; i++) {
        int64_t offset = (int64_t)(i * nbytes);
        memcpy(offsets.start + i * 8, &offset, 8);
        memcpy(source_offsets.start + (count - 1 - i) * 8, &offset, 8);
    }
    run_batch(kernels, (Batch){target.start, source.start, offsets.start, source_offsets.start,
                               count, nbytes});
    assert(memcmp(target.start + (count - 1) * nbytes, source.start, nbytes) == 0);
    free(target.base), free(source.base), free(offsets.base), free(source_offsets.base);
}

static void small_jobs(const Kernels *kernels, size_t skew) {
    for (size_t count = 1; count < 300000; count += count < 130 ? 1 : count * 2 + 1) {
        copy(kernels, count, skew);
        fill(kernels, count, skew);
        convert(kernels, count % DTYPE_COUNT, count / 7 % DTYPE_COUNT, count, skew);
        batch(kernels, 5, count, skew);
    }
    for (Encoding encoding = 0; encoding < ENCODING_COUNT; encoding++)
        for (size_t n = 1; n < 3000; n += n / 2 + 1)
            decode(kernels, F64 + n % 4, encoding, (Span){1 + n % 7, 3, n % 3},
                   (Span){n, 1 + n % 37, n % 37 / 2}, skew);
    convert_every_pair(kernels, 31, skew);
    convert_every_pair(kernels, 577, skew);
    gather(kernels, (View){4, 2, {301, 256}, {1, 301}}, skew);
    static const size_t lengths[] = {2, 3, 4, 7, 9, 16, 33, 67};
    for (size_t size = 1; size <= 16; size *= 2)
        for (size_t i = 0; i < LENGTH(lengths) * LENGTH(lengths); i++) {
            size_t rows = lengths[i / LENGTH(lengths)], columns = lengths[i % LENGTH(lengths)];
            ptrdiff_t height = (ptrdiff_t)rows, step = (ptrdiff_t)(i % 9) - 3;
            gather(kernels, (View){size, 2, {rows, columns}, {1, height}}, skew);
            gather(kernels, (View){size, 3, {2, rows, columns}, {-5, 1, -height}}, skew);
            gather(kernels, (View){size, 2, {rows, columns}, {401, step}}, skew);
            strided(kernels, (View){size, 2, {rows, columns}, {1, height}}, step | 1, 3, skew);
            strided(kernels, (View){size, 2, {rows, columns}, {70, 1}}, 1 + (step & 1), 1, skew);
        }
}

static void streamed_jobs(const Kernels *kernels) {
    copy(kernels, STREAM_COPY_FROM / 2 + 13, 17);
    fill(kernels, STREAM_FROM + 13, 17);
    convert(kernels, E4M3FN, F64, STREAM_FROM / 9 + 13, 1);
    convert(kernels, I64, BF16, STREAM_COPY_FROM / 10 + 13, 8);
    convert(kernels, F16, F32, STREAM_FROM / 6 + 13, 12);
    decode(kernels, F64, IN_E2M1, (Span){STREAM_COPY_FROM / 8000, 128, 5}, (Span){1002, 16, 3}, 0);
    gather(kernels, (View){8, 2, {1171, 1168}, {1, 1171}}, 0);
    gather(kernels, (View){1, 2, {1024, 10496}, {1, -1024}}, 0);
    gather(kernels, (View){2, 2, {1024, 5152}, {1, 1024}}, 1);
    gather(kernels, (View){16, 2, {811, 821}, {1, 811}}, 17);
    gather(kernels, (View){16, 2, {220001, 3}, {1, 220001}}, 17);
    gather(kernels, (View){4, 2, {301, 9001}, {-9100, 1}}, 17);
    strided(kernels, (View){16, 2, {811, 821}, {1, 811}}, -1, 3, 16);
    batch(kernels, 2400, 8191, 17);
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
        if (!can_run(*set))
            continue;
        for (size_t i = 0; i < LENGTH(skews); i++)
            small_jobs(*set, skews[i]);
        convert_every_value(*set);
        streamed_jobs(*set);
        puts((*set)->name);
    }
}
