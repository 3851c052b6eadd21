/* The process's worker threads, which help one caller at a time with its job.
 *
 * A caller never waits for a worker to become free or to wake: it does whatever nobody has taken.
 * Workers start with the first job that can use them, and again in a forked child.
 */
#pragma once

#include <stddef.h>

enum {
    POOL_MAX_THREADS = 256,
    /* A job on fewer bytes stays with its caller: handing half of it over would cost more. */
    POOL_SHARES_FROM = 256 << 10,
};

/* Does units `begin` to `end` of a job. Runs on any thread, beside other parts of the same job. */
typedef void Task(const void *job, size_t begin, size_t end);

/* Sets how many threads may share a job, counting the caller's: 1 to POOL_MAX_THREADS. */
void pool_set_threads(size_t count);

/* Does `count` units, each of which moves about `unit_bytes`, and returns when all are done.
 * Where `unit_bytes` is a power of two up to 16, every part begins at a multiple of 64 units. */
void pool_run(Task *task, const void *job, size_t count, size_t unit_bytes);
