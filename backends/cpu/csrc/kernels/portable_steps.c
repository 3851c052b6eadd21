#include "kernels/portable_lanes.h"

#include "kernels/steps.h"

const StepTable portable_steps = {{EACH_STEP(AS_ENTRY)}};
