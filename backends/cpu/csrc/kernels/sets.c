#include "kernels/kernels.h"

const Kernels *const kernel_sets[] = {
#ifdef __x86_64__
    &avx2_kernels,
#endif
    &portable_kernels,
    NULL,
};
