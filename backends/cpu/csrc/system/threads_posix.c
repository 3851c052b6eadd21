#ifndef _WIN32
#include "system/threads.h"

#include <sched.h>
#include <signal.h>
#include <time.h>

void monitor_reset(Monitor *monitor) {
    *monitor = (Monitor){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

void monitor_lock(Monitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
}

void monitor_unlock(Monitor *monitor) {
    pthread_mutex_unlock(&monitor->lock);
}

void monitor_sleep(Monitor *monitor) {
    pthread_cond_wait(&monitor->condition, &monitor->lock);
}

void monitor_wake_all(Monitor *monitor) {
    pthread_cond_broadcast(&monitor->condition);
}

static void *run(void *argument) {
    Routine *routine = argument;
    routine->function(routine->argument);
    return NULL;
}

bool thread_start(Routine *routine) {
    /* Signals belong to the program's own threads, but a worker's fault must still be reported. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run, routine) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started)
        pthread_detach(thread);
    return started;
}

void thread_yield(void) {
    sched_yield();
}

void after_fork(void (*function)(void)) {
    pthread_atfork(NULL, NULL, function);
}

int64_t monotonic_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
#endif
