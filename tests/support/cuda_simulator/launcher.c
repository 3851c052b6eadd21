// Runs one kernel on the host, one simulated thread after another, and checks each access.

#include <stdint.h>
#include <string.h>

typedef struct {
    unsigned char *start, *stop;
} Range;

static struct { unsigned x; } blockIdx, threadIdx;
static Range buffers[BUFFERS], touched[2];
static const char *complaint;
static int met_barrier, may_pass_barrier;

// Only the first buffer may be written. An access that breaks a rule goes nowhere.
static void *checked(const void *pointer, size_t size, int writes) {
    static _Alignas(16) unsigned char nowhere[16];
    unsigned char *const start = (unsigned char *)pointer, *const stop = start + size;
    int inside = 0;
    for (int i = !writes; i < (writes ? 1 : BUFFERS); i++)
        inside |= buffers[i].start <= start && stop <= buffers[i].stop;
    if (!inside || (uintptr_t)start & (size - 1)) {
        complaint = inside ? "misaligned: a kernel's access" : "out of range: a kernel's access";
        return nowhere;
    }
    if (!touched[writes].start || start < touched[writes].start) touched[writes].start = start;
    if (stop > touched[writes].stop) touched[writes].stop = stop;
    return start;
}

#define READ(Type, address) (*(const Type *)checked(address, sizeof(Type), 0))
#define WRITE(Type, address) (*(Type *)checked(address, sizeof(Type), 1))

#define __global__
#define __device__ static
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __umulhi(a, b) ((unsigned)((uint64_t)(a) * (b) >> 32))
#define __clzll __builtin_clzll
#define PUN(From, To, value) (((union { From from; To to; }){.from = (value)}).to)
#define __uint_as_float(x) PUN(unsigned, float, x)
#define __float_as_uint(x) PUN(float, unsigned, x)
#define __longlong_as_double(x) PUN(long long, double, x)
#define __double_as_longlong(x) PUN(double, long long, x)
// A block's threads first run up to the barrier, and then again in full. That is right for a kernel
// with one barrier, before which it only fills shared memory.
#define __syncthreads() if (met_barrier = 1, !may_pass_barrier) return

#include "kernel.h"

const int buffer_count = BUFFERS, plan_size = sizeof(Plan);

#define ARGUMENTS_1 buffers[0].start
#define ARGUMENTS_2 ARGUMENTS_1, buffers[1].start
#define ARGUMENTS_3 ARGUMENTS_2, buffers[2].start
#define JOINED(a, b) a##b
#define ARGUMENTS(count) JOINED(ARGUMENTS_, count)
#define QUOTED(name) #name
#define TEXT(name) QUOTED(name)

// Returns the rule that the kernel broke, if any.
const char *launch(unsigned blocks, unsigned threads, const void *bounds, const void *packed) {
    Plan plan;
    memcpy(&plan, packed, sizeof plan);
    memcpy(buffers, bounds, sizeof buffers);
    memset(touched, 0, sizeof touched);
    complaint = threads == GROUP_SIZE ? NULL : "a block of another size than the kernel's";
    for (blockIdx.x = 0; blockIdx.x < blocks && !complaint; blockIdx.x++)
        for (met_barrier = may_pass_barrier = 0; may_pass_barrier <= met_barrier; may_pass_barrier++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
                NAME(ARGUMENTS(BUFFERS), plan);
    // The views of the other kernels may interleave.
    const int overlaps = touched[0].start < touched[1].stop && touched[1].start < touched[0].stop;
    if (!complaint && overlaps && !strcmp(TEXT(NAME), "convert"))
        return "overlap: a kernel writes what it reads";
    return complaint;
}
