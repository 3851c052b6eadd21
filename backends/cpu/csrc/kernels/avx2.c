/* The set for x86-64 with AVX2 and F16C, and its copy and fill, which write whole cache lines. */
#include "kernels/kernels.h"

#ifdef X86_64
#include <string.h>

#include "kernels/avx2_lanes.h"

#ifdef _MSC_VER
#ifdef __clang__
__attribute__((target("xsave")))
#endif
static bool supported(void) {
    enum { OSXSAVE = 1 << 27, F16C = 1 << 29, AVX2 = 1 << 5, SAVES_YMM = 6 };

    int basic[4], extended[4];
    __cpuid(basic, 1);
    __cpuidex(extended, 7, 0);
    return (basic[2] & OSXSAVE) && (_xgetbv(0) & SAVES_YMM) == SAVES_YMM && (basic[2] & F16C) &&
           (extended[1] & AVX2);
}
#else
#include <cpuid.h>

static bool supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}
#endif

SIMD static void stream_bytes(char *target, const char *source, size_t nbytes) {
    size_t done = bytes_before_line(target, nbytes);
    memcpy(target, source, done);
    for (; done + LINE <= nbytes; done += LINE) {
        if (done + READ_AHEAD < nbytes)
            prefetch(source + done, READ_AHEAD);
        store_line(target + done, load_32(source + done), load_32(source + done + VECTOR), true);
    }
    memcpy(target + done, source + done, nbytes - done);
}

/* Given more than the second-level cache holds, glibc's memcpy changes to a slower method. */
static void copy(char *target, const char *source, size_t nbytes, bool stream) {
    enum { PIECE = 128 << 10 };

    if (stream)
        stream_bytes(target, source, nbytes);
    else
        for (size_t done = 0; done < nbytes; done += PIECE)
            memcpy(target + done, source + done, smaller(nbytes - done, PIECE));
}

SIMD static void fill(char *target, size_t nbytes, const Pattern *pattern, bool stream) {
    size_t head = bytes_before_line(target, nbytes), done = head;
    memcpy(target, pattern->bytes, head);

    __m256i vector = load_32(pattern->bytes + head % VECTOR);
    for (; done + LINE <= nbytes; done += LINE)
        store_line(target + done, vector, vector, stream);
    __m256i line[] = {vector, vector};
    memcpy(target + done, line, nbytes - done);
}

static void fence(void) {
    _mm_sfence();
}

extern const StepTable avx2_steps;
SIMD void avx2_pack(Tile tile);
SIMD void avx2_stream_strip(Tile strip, char *scratch);

const Kernels avx2_kernels = {
    .name = "avx2",
    .supported = supported,
    .copy = copy,
    .steps = &avx2_steps,
    .fill = fill,
    .pack = avx2_pack,
    .stream_strip = avx2_stream_strip,
    .fence = fence,
};
#endif
