#include "kernels/portable_lanes.h"

#include "kernels/steps.h"

const StepTable portable_steps = STEP_TABLE;
