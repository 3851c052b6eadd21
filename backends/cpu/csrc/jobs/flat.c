/* The jobs that copy and fill contiguous ranges. */
#include <string.h>

#include "jobs/jobs.h"
#include "system/pool.h"

enum { REMEMBERED = 32 };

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

/* Notes a copy, and says whether this thread's latest ones have pushed its target out of the cache.
   So the tensors of a large model are streamed, and a buffer that a loop refills is not. */
static bool has_left_cache(const char *target, size_t nbytes) {
    static _Thread_local struct {
        const char *target;
        size_t nbytes;
    } latest[REMEMBERED];
    static _Thread_local size_t count;
    size_t since = nbytes;
    for (size_t age = 1; age <= REMEMBERED && 2 * since < STREAM_COPY_FROM; age++) {
        size_t place = (count - age) % REMEMBERED;
        if (latest[place].target == target)
            break;
        since += latest[place].nbytes;
    }
    latest[count % REMEMBERED].target = target;
    latest[count++ % REMEMBERED].nbytes = nbytes;
    return 2 * since >= STREAM_COPY_FROM;
}

void run_copy(const Kernels *kernels, char *target, const char *source, size_t nbytes) {
    if (nbytes < POOL_SHARES_FROM) {
        memcpy(target, source, nbytes);
        return;
    }
    CopyJob job = {kernels, target, source, .stream = has_left_cache(target, nbytes)};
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
