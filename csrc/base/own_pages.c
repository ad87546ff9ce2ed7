#include "base/own_pages.h"

#include <sys/mman.h>

void *
tm_own_pages_grow(void *pages, size_t old_bytes, size_t new_bytes)
{
    void *grown = pages != NULL ? mremap(pages, old_bytes, new_bytes, MREMAP_MAYMOVE)
                                : mmap(NULL, new_bytes, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return grown != MAP_FAILED ? grown : NULL;
}

void
tm_own_pages_free(void *pages, size_t size_bytes)
{
    if (pages != NULL)
        munmap(pages, size_bytes);
}
