/* Captures Python stacks by reading the interpreter's private frame structures. */
#define Py_BUILD_CORE_MODULE
#include <Python.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

#include "cpython/frames.h"
#include "torch/linker.h"

#if PY_VERSION_HEX >= 0x030D0000
#define CURRENT_FRAME(thread) ((thread)->current_frame)
#define INSTRUCTION(frame) ((frame)->instr_ptr)
#define CODE(frame) _PyFrame_GetCode(frame)
#else
#define CURRENT_FRAME(thread) ((thread)->cframe->current_frame)
#define INSTRUCTION(frame) ((frame)->prev_instr)
#define CODE(frame) ((frame)->f_code)
#endif

#if PY_VERSION_HEX >= 0x030E0000
#define FUNCTION(frame) PyStackRef_AsPyObjectBorrow((frame)->f_funcobj)
#elif PY_VERSION_HEX >= 0x030C0000
#define FUNCTION(frame) ((frame)->f_funcobj)
#else
#define FUNCTION(frame) ((PyObject *)(frame)->f_func)
#endif

typedef struct {
    char *text; /* owned */
    tm_frame_rank rank;
} ranked_prefix;

enum {
    BOOKMARK_STEP = 512,   /* in bytes of bytecode */
    MOST_HASHES = 1 << 16, /* Recursion of varying shape can make unlimited new stacks. */
};

typedef struct {
    tm_frame frame; /* all but the line */
    bool is_import;
    /* CPython finds a line by decoding the code's table from its start, which would make a long
     * function quadratic. Bookmark N is the decoder's state at N steps into the bytecode. */
    TM_VEC(PyCodeAddressRange) bookmarks;
} known_code;

/* The symbols' lock guards these four. The maps are keyed by addresses inside code objects, so they
 * are valid only as long as we are told when each code object is freed. */
static TM_VEC(ranked_prefix) prefixes;
static tm_map frame_by_code = TM_MAP_OF(known_code);
static tm_map stack_by_hash = TM_MAP_OF(uint32_t);
static TM_VEC(_PyInterpreterFrame *) walked;

static destructor original_code_dealloc;
static bool is_attached;

static void
on_code_dealloc(PyObject *code)
{
    tm_process_symbols_acquire();
    known_code *known = tm_map_find(&frame_by_code, (uintptr_t)code);
    if (known != NULL) {
        TM_VEC_FREE(&known->bookmarks);
        tm_map_remove(&frame_by_code, known);
        tm_map_free(&stack_by_hash);
    }
    tm_process_symbols_release();
    original_code_dealloc(code);
}

/* Encodes by hand, because Python's encoder allocates. A lone surrogate stands for a byte of a
 * file name that is not UTF-8, and becomes that byte again. */
static uint32_t
add_text(tm_symbols *symbols, PyObject *text)
{
    if (PyUnicode_IS_ASCII(text))
        return tm_symbols_add_name(symbols, PyUnicode_DATA(text),
                                   (size_t)PyUnicode_GET_LENGTH(text));
    tm_buffer utf8 = {0};
    for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(text); index++) {
        Py_UCS4 point = PyUnicode_READ_CHAR(text, index);
        bool is_byte = point < 0x80 || (point >= 0xDC80 && point <= 0xDCFF);
        int extra = is_byte ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
        uint8_t bytes[4] = {(uint8_t)(is_byte ? point : 0xFF80u >> extra | point >> 6 * extra)};
        for (int place = 1; place <= extra; place++)
            bytes[place] = (uint8_t)(0x80 | (point >> 6 * (extra - place) & 0x3F));
        tm_put_bytes(&utf8, bytes, (size_t)extra + 1);
    }
    uint32_t name = tm_symbols_add_name(symbols, (const char *)utf8.items, utf8.count);
    TM_VEC_FREE(&utf8);
    return name;
}

static tm_frame_rank
rank_of(const char *file)
{
    size_t longest = 0;
    tm_frame_rank rank = TM_RANK_USER;
    for (size_t index = 0; index < prefixes.count; index++) {
        const char *prefix = prefixes.items[index].text;
        size_t length = strlen(prefix);
        if (length > longest && strncmp(file, prefix, length) == 0) {
            longest = length;
            rank = prefixes.items[index].rank;
        }
    }
    /* site-packages may lie inside the standard library's directory. */
    const char *rest = file + (longest != 0 ? longest - 1 : 0);
    return strstr(rest, "/site-packages/") || strstr(rest, "/dist-packages/") ? TM_RANK_LIBRARY
                                                                              : rank;
}

static int
line_at(known_code *known, PyCodeObject *code, int offset)
{
    if (offset < BOOKMARK_STEP)
        return PyCode_Addr2Line(code, offset);
    size_t wanted = (size_t)offset / BOOKMARK_STEP;
    if (!TM_VEC_RESERVE(&known->bookmarks, wanted + 1))
        return PyCode_Addr2Line(code, offset);
    PyCodeAddressRange *bookmarks = known->bookmarks.items;
    if (known->bookmarks.count == 0) {
        const uint8_t *table = (const uint8_t *)PyBytes_AS_STRING(code->co_linetable);
        bookmarks[known->bookmarks.count++] = (PyCodeAddressRange){
            .ar_start = -1,
            .ar_line = -1,
            .opaque = {code->co_firstlineno, table, table + PyBytes_GET_SIZE(code->co_linetable)},
        };
    }
    for (size_t next; (next = known->bookmarks.count) <= wanted; known->bookmarks.count++) {
        bookmarks[next] = bookmarks[next - 1];
        _PyCode_CheckLineNumber((int)next * BOOKMARK_STEP, &bookmarks[next]);
    }
    PyCodeAddressRange range = bookmarks[wanted];
    return _PyCode_CheckLineNumber(offset, &range);
}

/* NULL when memory runs out. The pointer is valid until the next call. */
static known_code *
know_code(tm_symbols *symbols, PyCodeObject *code)
{
    bool is_new;
    known_code *known = tm_map_insert(&frame_by_code, (uintptr_t)code, &is_new);
    if (known != NULL && is_new) {
        known->frame.file = add_text(symbols, code->co_filename);
        known->frame.function = add_text(symbols, code->co_name);
        const char *file = tm_symbols_name(symbols, known->frame.file);
        known->frame.rank = rank_of(file);
        known->is_import = strcmp(file, "<frozen importlib._bootstrap>") == 0;
    }
    return known;
}

/* Sets *may_remember to false if we would not be told when this frame's code object is freed. */
static uint32_t
add_call(tm_symbols *symbols, uint32_t caller, _PyInterpreterFrame *frame, bool *may_remember)
{
    PyCodeObject *code = CODE(frame);
    known_code *known = know_code(symbols, code);
    if (known == NULL) {
        *may_remember = false;
        return caller;
    }
    tm_frame call = known->frame;
    int line = line_at(known, code, _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT));
    call.line = (uint32_t)TM_MAX(line, 0);
    return tm_symbols_add_call(symbols, caller, call);
}

static TM_NOINLINE uint32_t
add_stack(tm_symbols *symbols, uint64_t hash, uint32_t base, _PyInterpreterFrame *innermost,
          const void *outer_frame)
{
    /* Keep the innermost frames, which matter most. Use only half of the limit, since the frames of
     * a backward pass may be added on top. */
    const size_t most_frames = TM_MOST_STACK_FRAMES / 2 - 1;
    walked.count = 0;
    for (_PyInterpreterFrame *frame = innermost;
         frame != NULL && frame != outer_frame && walked.count < most_frames;
         frame = frame->previous)
        if (!_PyFrame_IsIncomplete(frame) && !TM_VEC_PUSH(&walked, frame))
            return 0;
    uint32_t stack = base;
    bool may_remember = true;
    while (walked.count > 0)
        stack = add_call(symbols, stack, walked.items[--walked.count], &may_remember);
    if (stack_by_hash.count >= MOST_HASHES)
        tm_map_free(&stack_by_hash);
    uint32_t *remembered = may_remember ? tm_map_insert(&stack_by_hash, hash, NULL) : NULL;
    if (remembered != NULL)
        *remembered = stack;
    return stack;
}

static const void *
innermost_frame(void)
{
    PyThreadState *thread = PyGILState_GetThisThreadState();
    return thread != NULL ? CURRENT_FRAME(thread) : NULL;
}

static uint64_t
current_instruction(void)
{
    const _PyInterpreterFrame *frame = innermost_frame();
    return frame != NULL ? (uintptr_t)INSTRUCTION(frame) : 0;
}

static bool
is_running(const void *function, const void *outer_frame)
{
    for (_PyInterpreterFrame *frame = (_PyInterpreterFrame *)innermost_frame();
         frame != NULL && frame != outer_frame; frame = frame->previous)
        if (!_PyFrame_IsIncomplete(frame) && FUNCTION(frame) == function)
            return true;
    return false;
}

/* The address of a frame's current instruction identifies both its code and its line, so a hash of
 * those addresses identifies the stack. */
static uint32_t
capture_stack(uint32_t base, const void *outer_frame)
{
    _PyInterpreterFrame *innermost = (_PyInterpreterFrame *)innermost_frame();
    uint64_t hash = (base + 1) * 0xD6E8FEB86659FD93u;
    for (_PyInterpreterFrame *frame = innermost; frame != NULL && frame != outer_frame;
         frame = frame->previous)
        hash = ((hash << 23 | hash >> 41) ^ (uintptr_t)INSTRUCTION(frame)) * 0x9E3779B97F4A7C15u;

    tm_symbols *symbols = tm_process_symbols_acquire();
    const uint32_t *known = tm_map_find(&stack_by_hash, hash);
    uint32_t stack =
        TM_LIKELY(known != NULL) ? *known : add_stack(symbols, hash, base, innermost, outer_frame);
    tm_process_symbols_release();
    return stack;
}

/* Whole stacks of sampled allocations would soon fill a bounded table of symbols. */
static uint32_t
add_brief_stack(tm_symbols *symbols)
{
    enum {
        USERS,          /* the innermost frame of the user's */
        CALLED_BY_USER, /* says which library was at work */
        LIBRARYS,       /* the innermost frame of a library other than torch */
        INNERMOST,
        KEPT_COUNT
    };
    _PyInterpreterFrame *kept[KEPT_COUNT] = {0};
    for (_PyInterpreterFrame *frame = (_PyInterpreterFrame *)innermost_frame();
         frame != NULL && kept[USERS] == NULL; frame = frame->previous) {
        const known_code *known =
            _PyFrame_IsIncomplete(frame) ? NULL : know_code(symbols, CODE(frame));
        if (known == NULL)
            continue;
        if (known->is_import)
            return TM_IMPORT_STACK;
        if (kept[INNERMOST] == NULL)
            kept[INNERMOST] = frame;
        if (kept[LIBRARYS] == NULL && known->frame.rank == TM_RANK_LIBRARY)
            kept[LIBRARYS] = frame;
        kept[known->frame.rank == TM_RANK_USER ? USERS : CALLED_BY_USER] = frame;
    }
    uint32_t stack = 0;
    bool may_remember;
    const _PyInterpreterFrame *last = NULL;
    for (int index = 0; index < KEPT_COUNT; index++) {
        if (kept[index] != NULL && kept[index] != last)
            stack = add_call(symbols, stack, kept[index], &may_remember);
        last = kept[index] != NULL ? kept[index] : last;
    }
    return stack;
}

static uint32_t
capture_brief_stack(void)
{
    tm_symbols *symbols = tm_process_symbols_try_acquire();
    if (symbols == NULL)
        return 0;
    uint32_t stack = add_brief_stack(symbols);
    tm_process_symbols_release();
    return stack;
}

bool
tm_frames_add_prefix(const char *prefix, tm_frame_rank rank)
{
    ranked_prefix entry = {strdup(prefix), rank};
    tm_process_symbols_acquire();
    bool fits = entry.text != NULL && TM_VEC_PUSH(&prefixes, entry);
    tm_process_symbols_release();
    if (!fits)
        free(entry.text);
    return fits;
}

tm_status
tm_frames_attach(tm_recorder_sources *sources, tm_error *error)
{
    tm_status status = tm_seam_check_enabled("frames", error);
    if (status != TM_OK)
        return status;
    if (!is_attached) {
        original_code_dealloc = PyCode_Type.tp_dealloc;
        PyCode_Type.tp_dealloc = on_code_dealloc;
        is_attached = true;
    }
    sources->innermost_frame = innermost_frame;
    sources->current_instruction = current_instruction;
    sources->is_running = is_running;
    sources->capture_stack = capture_stack;
    sources->capture_brief_stack = capture_brief_stack;
    return TM_OK;
}

void
tm_frames_detach(void)
{
    /* If another tool has since wrapped our destructor, it still calls ours, so we stay
     * attached. */
    if (!is_attached || PyCode_Type.tp_dealloc != on_code_dealloc)
        return;
    PyCode_Type.tp_dealloc = original_code_dealloc;
    is_attached = false;
    tm_process_symbols_acquire();
    size_t cursor = 0;
    for (known_code *known; (known = tm_map_next(&frame_by_code, &cursor, NULL)) != NULL;)
        TM_VEC_FREE(&known->bookmarks);
    tm_map_free(&frame_by_code);
    tm_map_free(&stack_by_hash);
    tm_process_symbols_release();
}
