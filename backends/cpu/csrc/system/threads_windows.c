#ifdef _WIN32
#include "system/threads.h"

#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>

_Static_assert(sizeof(Monitor) == sizeof(SRWLOCK) + sizeof(CONDITION_VARIABLE), "two pointers");

void monitor_reset(Monitor *monitor) {
    InitializeSRWLock((SRWLOCK *)&monitor->lock);
    InitializeConditionVariable((CONDITION_VARIABLE *)&monitor->condition);
}

void monitor_lock(Monitor *monitor) {
    AcquireSRWLockExclusive((SRWLOCK *)&monitor->lock);
}

void monitor_unlock(Monitor *monitor) {
    ReleaseSRWLockExclusive((SRWLOCK *)&monitor->lock);
}

void monitor_sleep(Monitor *monitor) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)&monitor->condition, (SRWLOCK *)&monitor->lock,
                              INFINITE, 0);
}

void monitor_wake_all(Monitor *monitor) {
    WakeAllConditionVariable((CONDITION_VARIABLE *)&monitor->condition);
}

static unsigned __stdcall run(void *argument) {
    Routine *routine = argument;
    routine->function(routine->argument);
    return 0;
}

bool thread_start(Routine *routine) {
    uintptr_t thread = _beginthreadex(NULL, 0, run, routine, 0, NULL);
    if (thread)
        CloseHandle((HANDLE)thread);
    return thread != 0;
}

void thread_yield(void) {
    SwitchToThread();
}

void after_fork(void (*function)(void)) {
}

int64_t monotonic_nanoseconds(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (int64_t)((double)ticks.QuadPart * 1e9 / (double)per_second.QuadPart);
}
#endif
