#include "kernels/kernels.h"

#ifdef X86_64
#include "kernels/avx2_lanes.h"

#include "kernels/steps.h"

const StepTable avx2_steps = STEP_TABLE;
#endif
