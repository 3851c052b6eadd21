#include "kernels/kernels.h"

extern const Kernels avx2_kernels, neon_kernels, portable_kernels;

const Kernels *const kernel_sets[] = {
#ifdef X86_64
    &avx2_kernels,
#endif
#ifdef AARCH64
    &neon_kernels,
#endif
    &portable_kernels,
    NULL,
};
