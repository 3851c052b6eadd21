#include "kernels/kernels.h"

const Kernels *const kernel_sets[] = {
#ifdef X86_64
    &avx2_kernels,
#endif
    &portable_kernels,
    NULL,
};
