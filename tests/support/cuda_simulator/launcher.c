// Runs the plugin's kernels on the host, one simulated thread after another.

static struct { unsigned x; } gridDim, blockDim, blockIdx, threadIdx;

#include "kernels.cu"

#define LAUNCHER(family, parameters, call)                                  \
    void launch_##family parameters {                                       \
        gridDim.x = blocks;                                                 \
        blockDim.x = threads;                                               \
        for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)             \
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)     \
                call;                                                       \
    }

LAUNCHER(fill,
         (void (*kernel)(u8 *, i64, u64, u64), unsigned blocks, unsigned threads,
          u8 *target, i64 nbytes, u64 low, u64 high),
         kernel(target, nbytes, low, high))

LAUNCHER(convert,
         (void (*kernel)(u8 *, const u8 *, i64), unsigned blocks, unsigned threads,
          u8 *target, const u8 *source, i64 count),
         kernel(target, source, count))

LAUNCHER(gather,
         (void (*kernel)(u8 *, const u8 *, i64, Layout), unsigned blocks, unsigned threads,
          u8 *target, const u8 *source, i64 count, const Layout *layout),
         kernel(target, source, count, *layout))

const int layout_size = sizeof(Layout);
