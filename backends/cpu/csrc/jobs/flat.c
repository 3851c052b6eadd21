/* The jobs on contiguous ranges: copy, conversion and fill. */
#include <string.h>

#include "jobs/jobs.h"
#include "system/pool.h"

const Signature signatures[CONVERSION_COUNT] = {
    [F32_TO_F16] = {"float16", "float32", 2, 4},   [F16_TO_F32] = {"float32", "float16", 4, 2},
    [F32_TO_BF16] = {"bfloat16", "float32", 2, 4}, [BF16_TO_F32] = {"float32", "bfloat16", 4, 2},
    [BF16_TO_F16] = {"float16", "bfloat16", 2, 2}, [F16_TO_BF16] = {"bfloat16", "float16", 2, 2},
};

typedef struct {
    const Kernels *kernels;
    Map *map;
    char *target;
    const char *source;
    size_t size, source_size;
    bool stream;
} MapJob;

static void map_part(const void *argument, size_t begin, size_t end) {
    const MapJob *job = argument;
    job->map(job->target + begin * job->size, job->source + begin * job->source_size, end - begin,
             job->stream);
    if (job->stream)
        job->kernels->fence();
}

static void run_map(MapJob job, size_t count) {
    size_t least = job.size < job.source_size ? STREAM_FROM : STREAM_COPY_FROM;
    job.stream = count * (job.size + job.source_size) >= least;
    pool_run(map_part, &job, count, job.size);
}

void run_copy(const Kernels *kernels, char *target, const char *source, size_t nbytes) {
    if (nbytes < POOL_SHARES_FROM)
        memcpy(target, source, nbytes);
    else
        run_map((MapJob){kernels, kernels->copy, target, source, 1, 1}, nbytes);
}

void run_convert(const Kernels *kernels, Conversion conversion, char *target, const char *source,
                 size_t count) {
    Signature signature = signatures[conversion];
    run_map((MapJob){kernels, kernels->convert[conversion], target, source, .size = signature.size,
                     .source_size = signature.source_size},
            count);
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
