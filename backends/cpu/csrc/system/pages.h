/* Takes memory from the system: always 64-byte aligned, and on Linux's huge pages if large. */
#pragma once

#include <stddef.h>

/* Returns NULL when there is no room. */
char *pages_allocate(size_t nbytes);

/* `nbytes` is what was asked of pages_allocate. */
void pages_free(char *start, size_t nbytes);
