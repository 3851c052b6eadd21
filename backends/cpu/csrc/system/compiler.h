/* What GCC, Clang and MSVC spell differently, and a few helpers that C lacks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _MSC_VER
#include <intrin.h>
#endif

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define X86_64
#elif (defined(__aarch64__) && !defined(__AARCH64EB__)) || defined(_M_ARM64)
#define AARCH64
#endif

#if defined(__GNUC__) || defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(GCC unroll times)
#define PREFETCH(address) __builtin_prefetch(address)
#else
#define INLINE static __forceinline
#define UNROLL(times)
#ifdef X86_64
#define PREFETCH(address) _mm_prefetch(address, _MM_HINT_T0)
#else
#define PREFETCH(address) ((void)(address))
#endif
#endif

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Asks the cache for the line `distance` bytes on, which may lie outside any allocation. */
INLINE void prefetch(const char *address, ptrdiff_t distance) {
    PREFETCH((const char *)((uintptr_t)address + (uintptr_t)distance));
}

/* Tells the processor that this is a turn of a loop that waits. */
INLINE void relax(void) {
#if defined(X86_64) && defined(_MSC_VER)
    _mm_pause();
#elif defined(X86_64)
    __builtin_ia32_pause();
#elif defined(AARCH64) && defined(_MSC_VER)
    __yield();
#elif defined(AARCH64)
    __asm__ volatile("yield");
#endif
}

INLINE size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}
