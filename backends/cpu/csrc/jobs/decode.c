/* Decodes quantized weights a chunk at a time: to float32, times their scales, and to the target.
 *
 * A chunk stays in the first-level cache, and may span rows.
 */
#include "jobs/jobs.h"
#include "system/float_modes.h"
#include "system/pool.h"

/* Whole pieces of every encoding, and whole lines of every target. */
enum { CHUNK = 1024 };

typedef struct {
    const Kernels *kernels;
    Decoding work;
    bool stream;
} DecodeJob;

static void apply_scales(const DecodeJob *job, float *values, size_t first, size_t count) {
    const Scales *scales = &job->work.scales;
    Span rows = scales->rows, columns = scales->columns;
    size_t row = first / columns.length, column = first % columns.length;
    for (size_t done = 0, length; done < count; done += length, row++, column = 0) {
        size_t left = columns.origin + column;
        size_t index = (rows.origin + row) / rows.block * blocks_in(columns) + left / columns.block;
        length = smaller(count - done, columns.length - column);
        job->kernels->steps->multiply(values + done, length, scales->grid + index * sizeof(float),
                                      columns.block - left % columns.block, columns.block);
    }
}

static void decode_chunk(const DecodeJob *job, size_t first, size_t count) {
    const Decoding *work = &job->work;
    const StepTable *steps = job->kernels->steps;
    const char *source = work->source + encoded_bytes(work->encoding, first);
    char *target = work->target + first * size_of(work->dtype);
    _Alignas(LINE) float values[CHUNK];
    _Alignas(LINE) char spare[CHUNK * sizeof(double)];

    /* Steps take whole groups, so a last chunk that has none passes through `spare` both ways. */
    size_t padded = count + (0 - count) % STEP_GROUP;
    if (padded > count)
        source = memcpy(memset(spare, 0, padded), source, encoded_bytes(work->encoding, count));
    steps->decode[work->encoding]((char *)values, source, padded, READ_AHEAD, false);
    if (needs_scales(work->encoding))
        apply_scales(job, values, first, count);

    Step *convert = steps->between[F32][work->dtype];
    if (work->dtype == F32) {
        job->kernels->copy(target, (char *)values, count * sizeof(float), job->stream);
    } else if (padded == count) {
        convert(target, (char *)values, count, 0, job->stream);
    } else {
        convert(spare, (char *)values, padded, 0, false);
        memcpy(target, spare, count * size_of(work->dtype));
    }
}

static void decode_part(const void *argument, size_t begin, size_t end) {
    const DecodeJob *job = argument;
    FloatModes modes;
    use_default_float_modes(&modes);
    for (size_t first = begin * CHUNK; first < end * CHUNK; first += CHUNK)
        decode_chunk(job, first, smaller(CHUNK, job->work.count - first));
    if (job->stream)
        job->kernels->fence();
    restore_float_modes(&modes);
}

void run_decode(const Kernels *kernels, Decoding work) {
    size_t size = size_of(work.dtype);
    bool stream = work.count * size >= STREAM_COPY_FROM && (uintptr_t)work.target % LINE == 0;
    DecodeJob job = {kernels, work, stream};
    pool_run(decode_part, &job, (work.count + CHUNK - 1) / CHUNK, CHUNK * size);
}
