#include "system/pages.h"

#include <stdint.h>
#include <stdlib.h>

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

#ifdef _WIN32
#include <malloc.h>

/* The heap takes large blocks straight from the system. Large pages would need a privilege. */
char *pages_allocate(size_t nbytes) {
    return _aligned_malloc(nbytes ? nbytes : 1, ALIGNMENT);
}

void pages_free(char *start, size_t nbytes) {
    _aligned_free(start);
}
#else
#include <sys/mman.h>
#include <unistd.h>

/* Only a range that starts on a huge page's boundary can use one, so map extra and trim it. */
static char *map_huge(size_t nbytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t length = (nbytes + page - 1) / page * page;
    char *mapped =
        mmap(NULL, length + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;

    size_t lead = -(uintptr_t)mapped % HUGE_PAGE;
    char *start = mapped + lead;
    if (lead)
        munmap(mapped, lead);
    munmap(start + length, HUGE_PAGE - lead);
#ifdef MADV_HUGEPAGE
    madvise(start, length, MADV_HUGEPAGE); /* A refusal only costs speed. */
#endif
    return start;
}

char *pages_allocate(size_t nbytes) {
    if (nbytes >= HUGE_PAGE)
        return map_huge(nbytes);
    void *start;
    return posix_memalign(&start, ALIGNMENT, nbytes ? nbytes : 1) == 0 ? start : NULL;
}

void pages_free(char *start, size_t nbytes) {
    if (nbytes >= HUGE_PAGE)
        munmap(start, nbytes);
    else
        free(start);
}
#endif
