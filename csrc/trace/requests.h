/* What a replay needs to know about a GPU's blocks, besides their sizes: see TM_DETAIL_REQUEST. */
#ifndef TM_TRACE_REQUESTS_H
#define TM_TRACE_REQUESTS_H

#include "base/bytes.h"

typedef struct {
    uint64_t requested_bytes; /* before the allocator rounded them */
    uint64_t stream, pool[2];
} tm_request;

enum {
    TM_REQUEST_MAX_BYTES = 4 * TM_VARINT_MAX_BYTES
};

/* Returns the number of bytes written. Zeros at the end are left out, so the usual request takes
 * few or none. */
static inline size_t
tm_request_encode(const tm_request *request, uint64_t size_bytes, uint8_t *out)
{
    uint64_t fields[] = {size_bytes - request->requested_bytes, request->stream, request->pool[0],
                         request->pool[1]};
    size_t count = TM_COUNT_OF(fields);
    while (count > 0 && fields[count - 1] == 0)
        count--;
    uint8_t *at = out;
    for (size_t index = 0; index < count; index++)
        at = tm_write_varint(at, fields[index]);
    return (size_t)(at - out);
}

/* Keeps a detail until the allocation that it describes. Zeroed memory holds none. */
typedef struct {
    uint64_t fields[4];
} tm_request_reader;

static inline void
tm_request_note(tm_request_reader *reader, tm_cursor detail)
{
    for (size_t index = 0; index < TM_COUNT_OF(reader->fields); index++)
        reader->fields[index] = tm_cursor_left(&detail) != 0 ? tm_get_varint(&detail) : 0;
}

/* Call it for every allocation, on any device. */
static inline tm_request
tm_request_take(tm_request_reader *reader, uint64_t size_bytes)
{
    const uint64_t *fields = reader->fields;
    tm_request request = {
        size_bytes - TM_MIN(size_bytes, fields[0]), fields[1], {fields[2], fields[3]}};
    *reader = (tm_request_reader){0};
    return request;
}

#endif
