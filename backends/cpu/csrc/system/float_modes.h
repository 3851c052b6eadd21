/* Gives a conversion the default floating-point modes, and its thread's own back afterwards.
 *
 * Another library may have told the thread to flush subnormals to zero, or to round another way.
 * Results would then depend on which thread converted which part.
 */
#pragma once

#include "system/compiler.h"

#ifdef X86_64
#include <xmmintrin.h>

typedef unsigned FloatModes;

/* The register also has flags that record past exceptions, and is slow to write. */
enum { DEFAULT_MODES = 0x1f80, EXCEPTION_FLAGS = 0x3f };

INLINE void use_default_float_modes(FloatModes *saved) {
    *saved = _mm_getcsr();
    if ((*saved & ~EXCEPTION_FLAGS) != DEFAULT_MODES)
        _mm_setcsr(DEFAULT_MODES);
}

INLINE void restore_float_modes(const FloatModes *saved) {
    if ((*saved & ~EXCEPTION_FLAGS) != DEFAULT_MODES)
        _mm_setcsr(*saved);
}
#else
#include <fenv.h>

typedef fenv_t FloatModes;

INLINE void use_default_float_modes(FloatModes *saved) {
    fegetenv(saved);
    fesetenv(FE_DFL_ENV);
}

INLINE void restore_float_modes(const FloatModes *saved) {
    fesetenv(saved);
}
#endif
