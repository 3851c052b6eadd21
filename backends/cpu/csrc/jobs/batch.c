/* Copies many pieces of one size. Threads share the pieces, and the slices of long ones. */
#include <string.h>

#include "jobs/jobs.h"
#include "system/pool.h"

enum {
    SLICE_BYTES = 64 << 10,
    /* A shorter piece is mostly partial cache lines, which cannot be streamed. */
    STREAM_PIECES_FROM = 1024,
};

typedef struct {
    const Kernels *kernels;
    Batch batch;
    size_t slices; /* Of each piece. */
    bool stream;
} BatchJob;

INLINE void move_pieces(Batch batch, size_t begin, size_t end, size_t nbytes) {
    for (size_t i = begin; i < end; i++)
        memcpy(batch.target + offset_at(batch.offsets, i),
               batch.source + offset_at(batch.source_offsets, i), nbytes);
}

/* With its size a constant, a piece of one element is a load and a store, not a call. */
static void pieces_part(const void *argument, size_t begin, size_t end) {
    Batch batch = ((const BatchJob *)argument)->batch;
    switch (batch.nbytes) {
    case 1: move_pieces(batch, begin, end, 1); break;
    case 2: move_pieces(batch, begin, end, 2); break;
    case 4: move_pieces(batch, begin, end, 4); break;
    case 8: move_pieces(batch, begin, end, 8); break;
    case 16: move_pieces(batch, begin, end, 16); break;
    default: move_pieces(batch, begin, end, batch.nbytes);
    }
}

static void slices_part(const void *argument, size_t begin, size_t end) {
    const BatchJob *job = argument;
    Batch batch = job->batch;
    for (size_t i = begin; i < end; i++) {
        size_t piece = i / job->slices, done = i % job->slices * SLICE_BYTES;
        job->kernels->copy(batch.target + offset_at(batch.offsets, piece) + done,
                           batch.source + offset_at(batch.source_offsets, piece) + done,
                           smaller(batch.nbytes - done, SLICE_BYTES), job->stream);
    }
    if (job->stream)
        job->kernels->fence();
}

void run_batch(const Kernels *kernels, Batch batch) {
    BatchJob job = {kernels, batch, .slices = (batch.nbytes + SLICE_BYTES - 1) / SLICE_BYTES};
    job.stream = 2 * batch.count * batch.nbytes >= STREAM_COPY_FROM;
    pool_run(batch.nbytes < STREAM_PIECES_FROM ? pieces_part : slices_part, &job,
             batch.count * job.slices, batch.nbytes / job.slices);
}
