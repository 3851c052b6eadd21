/* Copy, conversion and fill with AVX2 and F16C.
 *
 * They write whole cache lines, and leave the ragged ends of a range to the portable kernels.
 */
#include "kernels/kernels.h"

#ifdef X86_64
#include "kernels/avx2.h"

#include <cpuid.h>
#include <stdint.h>
#include <string.h>

#include "kernels/floats.h"

enum { VECTOR = 32, LINE = 64, READ_AHEAD = 16 << 10 };

/* Makes one vector of the target from the source's elements at this address. */
typedef __m256i Step(const char *source);

static bool supported(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

static size_t bytes_before_line(const char *target, size_t nbytes) {
    size_t gap = -(uintptr_t)target % LINE;
    return gap < nbytes ? gap : nbytes;
}

/* `span` is how many bytes of the source make one line of the target. */
AVX2 INLINE void map_line(char *target, const char *source, size_t span, Step step, bool stream) {
    __m256i first = step(source), second = step(source + span / 2);
    store(target, first, stream);
    store(target + VECTOR, second, stream);
}

/* The processor's own prefetching starts afresh on every page, so ask for the source ahead. */
AVX2 INLINE void stream_lines(char *target, const char *source, size_t lines, size_t span,
                              Step step) {
    size_t done = 0;
    for (; done + READ_AHEAD / span < lines; done++) {
        for (size_t ahead = READ_AHEAD; ahead < READ_AHEAD + span; ahead += LINE)
            __builtin_prefetch(source + done * span + ahead);
        map_line(target + done * LINE, source + done * span, span, step, true);
    }
    for (; done < lines; done++)
        map_line(target + done * LINE, source + done * span, span, step, true);
}

AVX2 INLINE void map(char *target, size_t size, const char *source, size_t source_size,
                     size_t count, bool stream, Step step, Map *ragged) {
    size_t head = bytes_before_line(target, count * size) / size;
    if (head)
        ragged(target, source, head, false);
    target += head * size, source += head * source_size, count -= head;

    size_t per_line = LINE / size, lines = count / per_line, span = per_line * source_size;
    if (stream && (uintptr_t)target % LINE == 0)
        stream_lines(target, source, lines, span, step);
    else
        for (size_t line = 0; line < lines; line++)
            map_line(target + line * LINE, source + line * span, span, step, false);

    if (count % per_line)
        ragged(target + lines * LINE, source + lines * span, count % per_line, false);
}

AVX2 INLINE __m128i round_to_f16(__m256i bits) {
    return _mm256_cvtps_ph(_mm256_castsi256_ps(bits), _MM_FROUND_TO_NEAREST_INT);
}

AVX2 INLINE __m256i join_as_f16(__m256i first, __m256i second) {
    return _mm256_set_m128i(round_to_f16(second), round_to_f16(first));
}

/* f32_to_bf16, with each result in the low half of its 32 bits. */
AVX2 INLINE __m256i round_to_bf16(__m256i bits) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    __m256i quiet = _mm256_or_si256(bits, _mm256_set1_epi32(F32_QUIET));
    __m256i magnitude = _mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff));
    __m256i is_nan = _mm256_cmpgt_epi32(magnitude, _mm256_set1_epi32(F32_INFINITY));
    return _mm256_srli_epi32(_mm256_blendv_epi8(rounded, quiet, is_nan), 16);
}

AVX2 INLINE __m256i join_as_bf16(__m256i first, __m256i second) {
    __m256i packed = _mm256_packus_epi32(round_to_bf16(first), round_to_bf16(second));
    /* Packing works within 128-bit lanes, which leaves the middle quarters swapped. */
    return _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
}

AVX2 INLINE __m256i step_to_f16(const char *source) {
    return join_as_f16(load(source), load(source + VECTOR));
}

AVX2 INLINE __m256i step_from_f16(const char *source) {
    return _mm256_castps_si256(_mm256_cvtph_ps(load_half(source)));
}

AVX2 INLINE __m256i step_to_bf16(const char *source) {
    return join_as_bf16(load(source), load(source + VECTOR));
}

AVX2 INLINE __m256i step_from_bf16(const char *source) {
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half(source)), 16);
}

AVX2 INLINE __m256i step_bf16_to_f16(const char *source) {
    return join_as_f16(step_from_bf16(source), step_from_bf16(source + VECTOR / 2));
}

AVX2 INLINE __m256i step_f16_to_bf16(const char *source) {
    return join_as_bf16(step_from_f16(source), step_from_f16(source + VECTOR / 2));
}

AVX2 static void copy(char *target, const char *source, size_t nbytes, bool stream) {
    if (stream)
        map(target, 1, source, 1, nbytes, true, load, portable_kernels.copy);
    else
        memcpy(target, source, nbytes);
}

AVX2 static void narrow_f16(char *target, const char *source, size_t count, bool stream) {
    map(target, 2, source, 4, count, stream, step_to_f16, portable_kernels.convert[F32_TO_F16]);
}

AVX2 static void widen_f16(char *target, const char *source, size_t count, bool stream) {
    map(target, 4, source, 2, count, stream, step_from_f16, portable_kernels.convert[F16_TO_F32]);
}

AVX2 static void narrow_bf16(char *target, const char *source, size_t count, bool stream) {
    map(target, 2, source, 4, count, stream, step_to_bf16, portable_kernels.convert[F32_TO_BF16]);
}

AVX2 static void widen_bf16(char *target, const char *source, size_t count, bool stream) {
    map(target, 4, source, 2, count, stream, step_from_bf16, portable_kernels.convert[BF16_TO_F32]);
}

AVX2 static void recast_to_f16(char *target, const char *source, size_t count, bool stream) {
    Map *ragged = portable_kernels.convert[BF16_TO_F16];
    map(target, 2, source, 2, count, stream, step_bf16_to_f16, ragged);
}

AVX2 static void recast_to_bf16(char *target, const char *source, size_t count, bool stream) {
    Map *ragged = portable_kernels.convert[F16_TO_BF16];
    map(target, 2, source, 2, count, stream, step_f16_to_bf16, ragged);
}

AVX2 static void fill(char *target, size_t nbytes, const Pattern *pattern, bool stream) {
    size_t head = bytes_before_line(target, nbytes), done = head;
    memcpy(target, pattern->bytes, head);

    __m256i vector = load(pattern->bytes + head % VECTOR);
    for (; done + LINE <= nbytes; done += LINE) {
        store(target + done, vector, stream);
        store(target + done + VECTOR, vector, stream);
    }
    __m256i line[] = {vector, vector};
    memcpy(target + done, line, nbytes - done);
}

static void fence(void) {
    _mm_sfence();
}

const Kernels avx2_kernels = {
    .name = "avx2",
    .supported = supported,
    .copy = copy,
    .convert =
        {
            [F32_TO_F16] = narrow_f16,
            [F16_TO_F32] = widen_f16,
            [F32_TO_BF16] = narrow_bf16,
            [BF16_TO_F32] = widen_bf16,
            [BF16_TO_F16] = recast_to_f16,
            [F16_TO_BF16] = recast_to_bf16,
        },
    .fill = fill,
    .pack = avx2_pack,
    .fence = fence,
};
#endif
