/* Memory straight from the kernel, for large tables that live briefly on the program's threads.
 *
 * malloc keeps what is freed in the arena of the thread that used it. So a table that is built on
 * each of a server's threads in turn would stay resident once for each, and look like a leak. */
#ifndef TM_BASE_OWN_PAGES_H
#define TM_BASE_OWN_PAGES_H

#include <stddef.h>

/* Like realloc, but the added bytes are zero. `pages` may be NULL. */
void *tm_own_pages_grow(void *pages, size_t old_bytes, size_t new_bytes);

void tm_own_pages_free(void *pages, size_t size_bytes);

#endif
