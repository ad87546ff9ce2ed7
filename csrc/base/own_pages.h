/* Memory straight from the kernel, for large tables that live briefly on the program's threads.
 *
 * malloc keeps what is freed in the arena of the thread that used it. So a table that is built on
 * each of a server's threads in turn would stay resident once for each, and look like a leak. */
#ifndef TM_BASE_OWN_PAGES_H
#define TM_BASE_OWN_PAGES_H

#include <stddef.h>
#include <sys/mman.h>

/* Like realloc, but the added bytes are zero. `pages` may be NULL. */
static inline void *
tm_own_pages_grow(void *pages, size_t old_bytes, size_t new_bytes)
{
    void *grown = pages != NULL ? mremap(pages, old_bytes, new_bytes, MREMAP_MAYMOVE)
                                : mmap(NULL, new_bytes, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return grown != MAP_FAILED ? grown : NULL;
}

static inline void
tm_own_pages_free(void *pages, size_t size_bytes)
{
    if (pages != NULL)
        munmap(pages, size_bytes);
}

#endif
