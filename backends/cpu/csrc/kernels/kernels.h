/* The inner loops, in one set for each kind of processor.
 *
 * Every kernel runs on the calling thread, takes pointers of any alignment, touches no byte outside
 * its ranges, and gives the same bits in every set. Source and target never overlap.
 *
 * `stream` allows stores that bypass the cache. Call `fence` before another thread reads them.
 */
#pragma once

#include "system/compiler.h"

typedef enum {
    F32_TO_F16,
    F16_TO_F32,
    F32_TO_BF16,
    BF16_TO_F32,
    BF16_TO_F16,
    F16_TO_BF16,
    CONVERSION_COUNT,
} Conversion;

/* A loop over fewer elements than this costs more than they do. */
enum { SHORT_ROW = 8 };

/* A fill's pattern, repeated so that a vector can be loaded at any phase. Its period divides 16. */
typedef struct {
    char bytes[64];
} Pattern;

/* A rectangle of strided elements, and the place that it is copied to.
 * The target's rows are `pitch` apart and its columns `step`. These and the strides count bytes. */
typedef struct {
    char *target;
    size_t pitch, step;
    const char *source;
    ptrdiff_t row_stride, column_stride;
    size_t rows, columns, itemsize;
} Tile;

/* Turns `count` elements into as many others. */
typedef void Map(char *target, const char *source, size_t count, bool stream);

typedef struct {
    const char *name;
    bool (*supported)(void);
    Map *copy;
    Map *convert[CONVERSION_COUNT];
    void (*fill)(char *target, size_t nbytes, const Pattern *pattern, bool stream);
    void (*pack)(Tile tile); /* For a tile whose `step` is its item size. */
    void (*fence)(void);
} Kernels;

/* Copies a tile with gaps between the target's columns, and leaves the gaps alone. No set has a
 * faster way to do that than one element at a time. */
void scatter(Tile tile);

extern const Kernels portable_kernels;
#ifdef X86_64
extern const Kernels avx2_kernels;
#endif

/* Every set in this build, fastest first and then NULL. */
extern const Kernels *const kernel_sets[];
