/* Rewrites a strided copy as the simplest one that moves the same elements. */
#include "jobs/jobs.h"

static void insert_by_target_stride(Layout *layout, Axis axis) {
    size_t i = layout->rank++;
    for (; i && layout->axes[i - 1].target_stride < axis.target_stride; i--)
        layout->axes[i] = layout->axes[i - 1];
    layout->axes[i] = axis;
}

static bool continues(Axis outer, Axis inner) {
    ptrdiff_t length = (ptrdiff_t)inner.length;
    return outer.target_stride == length * inner.target_stride &&
           outer.source_stride == length * inner.source_stride;
}

static void merge_axes(Layout *layout) {
    size_t last = 0;
    for (size_t i = 1; i < layout->rank; i++) {
        Axis axis = layout->axes[i];
        if (continues(layout->axes[last], axis))
            axis.length *= layout->axes[last].length;
        else
            last++;
        layout->axes[last] = axis;
    }
    layout->rank = last + 1;
}

void simplify_layout(Layout *simple, const Layout *layout, char **target, const char **source) {
    simple->itemsize = layout->itemsize;
    simple->rank = 0;
    for (size_t i = 0; i < layout->rank; i++) {
        Axis axis = layout->axes[i];
        if (axis.target_stride < 0) {
            *target += (ptrdiff_t)(axis.length - 1) * axis.target_stride;
            *source += (ptrdiff_t)(axis.length - 1) * axis.source_stride;
            axis = (Axis){axis.length, -axis.target_stride, -axis.source_stride};
        }
        if (axis.length > 1)
            insert_by_target_stride(simple, axis);
    }
    if (simple->rank == 0)
        simple->axes[0] = (Axis){1, (ptrdiff_t)layout->itemsize, (ptrdiff_t)layout->itemsize};
    merge_axes(simple);
    if (simple->rank == 1) {
        simple->axes[simple->rank++] = simple->axes[0];
        simple->axes[0] = (Axis){.length = 1};
    }
}
