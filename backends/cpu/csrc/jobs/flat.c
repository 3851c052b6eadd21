/* The jobs that copy and fill contiguous ranges. */
#include <string.h>

#include "jobs/jobs.h"
#include "system/pool.h"

typedef struct {
    const Kernels *kernels;
    char *target;
    const char *source;
    bool stream;
} CopyJob;

static void copy_part(const void *argument, size_t begin, size_t end) {
    const CopyJob *job = argument;
    job->kernels->copy(job->target + begin, job->source + begin, end - begin, job->stream);
    if (job->stream)
        job->kernels->fence();
}

void run_copy(const Kernels *kernels, char *target, const char *source, size_t nbytes) {
    if (nbytes < POOL_SHARES_FROM) {
        memcpy(target, source, nbytes);
        return;
    }
    CopyJob job = {kernels, target, source, .stream = 2 * nbytes >= STREAM_COPY_FROM};
    pool_run(copy_part, &job, nbytes, 1);
}

typedef struct {
    const Kernels *kernels;
    char *target;
    bool stream;
    Pattern pattern;
} FillJob;

/* Parts begin at multiples of 64 bytes, so the pattern starts afresh in each. */
static void fill_part(const void *argument, size_t begin, size_t end) {
    const FillJob *job = argument;
    job->kernels->fill(job->target + begin, end - begin, &job->pattern, job->stream);
    if (job->stream)
        job->kernels->fence();
}

void run_fill(const Kernels *kernels, char *target, size_t nbytes, const char *pattern,
              size_t period) {
    FillJob job = {kernels, target, .stream = nbytes >= STREAM_FROM};
    char repeated[16];
    for (size_t i = 0; i < sizeof repeated; i++)
        repeated[i] = pattern[i & (period - 1)];
    for (size_t i = 0; i < sizeof job.pattern; i += sizeof repeated)
        memcpy(job.pattern.bytes + i, repeated, sizeof repeated);
    pool_run(fill_part, &job, nbytes, 1);
}
