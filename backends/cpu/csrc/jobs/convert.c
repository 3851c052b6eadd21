/* Converts any pair of dtypes by a chain of steps, one small block at a time.
 *
 * What lies between two steps stays in the first-level cache. A chain gives what rounding the
 * source's value once would.
 */
#include "jobs/jobs.h"
#include "system/float_modes.h"
#include "system/pool.h"

enum { MAX_STEPS = 3, MAX_ITEMSIZE = 8, BLOCK = 256 };

typedef struct {
    const Kernels *kernels;
    char *target;
    const char *source;
    size_t size, source_size;
    bool stream;
    size_t length;
    Step *chain[MAX_STEPS];
} ConvertJob;

static Dtype signed_twin(Dtype dtype) {
    return dtype == U8 ? I8 : dtype == U16 ? I16 : dtype == U32 ? I32 : dtype == U64 ? I64 : dtype;
}

/* Chooses a dtype that loses nothing which `to` would keep. */
static Dtype stop_between(Dtype from, Dtype to) {
    if (is_small_float(from))
        return F32;
    /* An integer that float32 has to round is beyond the range of all small floats but two. */
    bool may_round = size_of(from) >= 4 && (is_float(from) || to == BF16 || to == E8M0);
    if (is_small_float(to))
        return may_round ? F32_ODD : F32;
    return from == F32 ? F64 : I32;
}

static void add_steps(ConvertJob *job, Dtype from, Dtype to) {
    /* Signedness is left out wherever it does not change the bits, so those pairs share steps. */
    if (!is_float(from) || size_of(to) < 4)
        to = signed_twin(to);
    if (!is_float(to) && size_of(to) <= size_of(from))
        from = signed_twin(from);
    if (from == to)
        return;

    Step *step = job->kernels->steps->between[from][to];
    if (step) {
        job->chain[job->length++] = step;
        return;
    }
    Dtype stop = stop_between(from, to);
    add_steps(job, from, stop);
    add_steps(job, stop == F32_ODD ? F32 : stop, to);
}

/* `count` is a multiple of STEP_GROUP. */
static void run_chain(const ConvertJob *job, char *target, const char *source, size_t count,
                      bool stream) {
    size_t last = job->length - 1, block = last ? BLOCK : count;
    _Alignas(LINE) char between[MAX_STEPS - 1][BLOCK * MAX_ITEMSIZE];
    for (size_t done = 0; done < count; done += block) {
        const char *from = source + done * job->source_size;
        for (size_t i = 0; i <= last; i++) {
            char *to = i == last ? target + done * job->size : between[i];
            job->chain[i](to, from, smaller(block, count - done), i == 0 ? READ_AHEAD : 0,
                          stream && i == last);
            from = to;
        }
    }
}

/* Converts up to a line's worth of elements, padded to whole groups. */
static void convert_few(const ConvertJob *job, size_t first, size_t count) {
    char from[LINE * MAX_ITEMSIZE] = {0}, to[LINE * MAX_ITEMSIZE];
    memcpy(from, job->source + first * job->source_size, count * job->source_size);
    run_chain(job, to, from, count + (0 - count) % STEP_GROUP, false);
    memcpy(job->target + first * job->size, to, count * job->size);
}

static void convert_part(const void *argument, size_t begin, size_t end) {
    const ConvertJob *job = argument;
    FloatModes modes;
    use_default_float_modes(&modes);

    if (job->stream) {
        size_t nbytes = (end - begin) * job->size;
        size_t head = bytes_before_line(job->target + begin * job->size, nbytes) / job->size;
        if (head)
            convert_few(job, begin, head);
        begin += head;
    }
    size_t tail = (end - begin) % STEP_GROUP;
    run_chain(job, job->target + begin * job->size, job->source + begin * job->source_size,
              end - begin - tail, job->stream);
    if (tail)
        convert_few(job, end - tail, tail);

    if (job->stream)
        job->kernels->fence();
    restore_float_modes(&modes);
}

void run_convert(const Kernels *kernels, char *target, Dtype dtype, const char *source,
                 Dtype source_dtype, size_t count) {
    ConvertJob job = {kernels, target, source, size_of(dtype), size_of(source_dtype)};
    if (dtype != source_dtype)
        add_steps(&job, source_dtype, dtype);
    if (job.length == 0) {
        run_copy(kernels, target, source, count * job.size);
        return;
    }
    size_t least = job.size < job.source_size ? STREAM_FROM : STREAM_COPY_FROM;
    job.stream = count * (job.size + job.source_size) >= least && (uintptr_t)target % job.size == 0;
    pool_run(convert_part, &job, count, job.size > job.source_size ? job.size : job.source_size);
}
