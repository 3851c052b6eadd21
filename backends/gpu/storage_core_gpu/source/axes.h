// Finds an element of a strided view from its index. AXES is the room in a plan, innermost first.

typedef struct {
    i64 target, source;
} Offsets;

typedef struct {
    Offsets stride;  // In bytes.
    Divisor by;
} Axis;

// Takes one axis's coordinate out of `index`, and moves `at` by it. A macro, because a pointer to a
// kernel's argument would make every thread copy it.
#define STEP(at, index, axis)                                   \
    {                                                           \
        const u32 outer = divide(index, (axis).by);             \
        const i64 coordinate = index - outer * (axis).by.length; \
        at.target += coordinate * (axis).stride.target;         \
        at.source += coordinate * (axis).stride.source;         \
        index = outer;                                          \
    }

#define LOCATE(at, index, plan)                      \
    UNROLLED for (u32 a = 0; a < AXES; a++) {        \
        if (a < plan.ndim) STEP(at, index, plan.axes[a]) \
    }
