#include "system/pool.h"

#include <stdatomic.h>

#include "system/threads.h"

enum {
    BYTES_PER_THREAD = POOL_SHARES_FROM / 2,
    /* A lane is taken in about this many parts, so that threads finish close together. */
    PARTS_PER_LANE = 16,
    SMALLEST_PART = 64 << 10,
    /* One huge page: two threads that fault on the same one both clear it. */
    LARGEST_PART = 2 << 20,
    /* Waking a thread takes as long as copying 1 MiB, so stay awake between close jobs. */
    SPIN_NANOSECONDS = 200 * 1000,
};

/* One thread's share of a job. Equal jobs get equal lanes, so each core finds its share cached. */
typedef struct {
    _Alignas(128) atomic_size_t claimed;
    size_t first, parts;
} Lane;

/* IDLE -> OFFERED by the caller, then either back by the caller or on through WORKING. */
typedef enum { IDLE, OFFERED, WORKING } State;

typedef struct {
    _Alignas(128) atomic_int state;
    atomic_int sleepers;
    Monitor monitor;
    Routine routine;
} Worker;

static struct {
    atomic_size_t threads;
    atomic_bool taken; /* Whoever sets this owns the fields below. */
    size_t started;
    _Alignas(128) Task *task;
    const void *job;
    size_t count, part, lane_count;
    bool backwards;
    Lane lanes[POOL_MAX_THREADS]; /* The caller's, then one for each worker. */
    Worker workers[POOL_MAX_THREADS - 1];
} pool;

static bool spin_until(Worker *worker, State wanted) {
    int64_t deadline = monotonic_nanoseconds() + SPIN_NANOSECONDS;
    do {
        for (int turn = 0; turn < 256; turn++) {
            if (worker->state == (int)wanted)
                return true;
            relax();
        }
        thread_yield(); /* The thread that we wait for may need this very core. */
    } while (monotonic_nanoseconds() < deadline);
    return false;
}

/* A worker that wakes too late for an offer spins again, and so is in time for the next. */
static void wait_until(Worker *worker, State wanted) {
    while (!spin_until(worker, wanted)) {
        monitor_lock(&worker->monitor);
        worker->sleepers++;
        if (worker->state != (int)wanted)
            monitor_sleep(&worker->monitor);
        worker->sleepers--;
        monitor_unlock(&worker->monitor);
    }
}

static void announce(Worker *worker, State state) {
    worker->state = state;
    if (worker->sleepers) {
        /* Once the lock has been ours, a sleeper that missed the new state is really waiting. */
        monitor_lock(&worker->monitor);
        monitor_unlock(&worker->monitor);
        monitor_wake_all(&worker->monitor);
    }
}

static bool claim_offer(Worker *worker, State next) {
    int offered = OFFERED;
    return atomic_compare_exchange_strong(&worker->state, &offered, next);
}

/* Empties one lane, then helps with the others. */
static void drain(size_t own) {
    for (size_t turn = 0; turn < pool.lane_count; turn++) {
        Lane *lane = &pool.lanes[(own + turn) % pool.lane_count];
        for (size_t n; (n = lane->claimed++) < lane->parts;) {
            size_t begin = (lane->first + (pool.backwards ? lane->parts - 1 - n : n)) * pool.part;
            pool.task(pool.job, begin, smaller(begin + pool.part, pool.count));
        }
    }
}

static void serve(void *argument) {
    Worker *worker = argument;
    for (;;) {
        wait_until(worker, OFFERED);
        if (claim_offer(worker, WORKING)) {
            drain((size_t)(worker - pool.workers) + 1);
            announce(worker, IDLE);
        }
    }
}

static bool start_worker(Worker *worker) {
    worker->state = IDLE;
    worker->sleepers = 0;
    monitor_reset(&worker->monitor);
    worker->routine = (Routine){serve, worker};
    return thread_start(&worker->routine);
}

/* Returns how many workers there are to use: fewer than wanted if the system has no more. */
static size_t hire(size_t wanted) {
    while (pool.started < wanted && start_worker(&pool.workers[pool.started]))
        pool.started++;
    return smaller(wanted, pool.started);
}

static void lay_out_lanes(size_t lane_count, size_t count, size_t unit_bytes) {
    size_t part_bytes = SMALLEST_PART, lane_bytes = count * unit_bytes / lane_count;
    while (part_bytes < LARGEST_PART && part_bytes * PARTS_PER_LANE < lane_bytes)
        part_bytes *= 2;
    pool.count = count;
    pool.part = (part_bytes + unit_bytes - 1) / unit_bytes;
    pool.lane_count = lane_count;
    /* If the last job used the same memory, the parts that it did last are still in the cache. */
    pool.backwards = !pool.backwards && part_bytes < LARGEST_PART;

    size_t parts = (count + pool.part - 1) / pool.part;
    for (size_t i = 0; i < lane_count; i++) {
        Lane *lane = &pool.lanes[i];
        lane->claimed = 0;
        lane->first = parts * i / lane_count;
        lane->parts = parts * (i + 1) / lane_count - lane->first;
    }
}

void pool_run(Task *task, const void *job, size_t count, size_t unit_bytes) {
    size_t threads = smaller(smaller(pool.threads, count), count * unit_bytes / BYTES_PER_THREAD);
    if (threads < 2 || atomic_exchange(&pool.taken, true)) {
        task(job, 0, count);
        return;
    }
    size_t workers = hire(threads - 1);
    pool.task = task;
    pool.job = job;
    lay_out_lanes(workers + 1, count, unit_bytes);

    for (size_t i = 0; i < workers; i++)
        announce(&pool.workers[i], OFFERED);
    drain(0);
    for (size_t i = 0; i < workers; i++)
        if (!claim_offer(&pool.workers[i], IDLE))
            wait_until(&pool.workers[i], IDLE);
    pool.taken = false;
}

/* A forked child has neither the workers nor the caller whose job they were doing. */
static void forget_threads(void) {
    pool.started = 0;
    pool.taken = false;
}

void pool_set_threads(size_t count) {
    if (atomic_exchange(&pool.threads, count) == 0)
        after_fork(forget_threads);
}
