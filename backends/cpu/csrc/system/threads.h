/* What the pool needs of the system: threads_posix.c and threads_windows.c each provide it. */
#pragma once

#include "system/compiler.h"

/* A lock, and a condition to sleep on while holding it. */
#ifdef _WIN32
typedef struct {
    void *lock, *condition; /* An SRWLOCK and a CONDITION_VARIABLE, without all of windows.h. */
} Monitor;
#else
#include <pthread.h>

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} Monitor;
#endif

void monitor_reset(Monitor *monitor);
void monitor_lock(Monitor *monitor);
void monitor_unlock(Monitor *monitor);
void monitor_sleep(Monitor *monitor); /* May also return for no reason. */
void monitor_wake_all(Monitor *monitor);

typedef struct {
    void (*function)(void *argument);
    void *argument;
} Routine;

/* Starts a thread that nobody joins, or returns false. `routine` must outlive the thread. */
bool thread_start(Routine *routine);

/* Lets another thread have this core. */
void thread_yield(void);

/* Has the child call `function` after every fork. */
void after_fork(void (*function)(void));

int64_t monotonic_nanoseconds(void);
