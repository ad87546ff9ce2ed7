#include "os/host.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <time.h>
#include <unistd.h>

#define NOT_FOUND UINT64_MAX

/* Reads a file line by line with no call to malloc, which stdio would make. */
typedef struct {
    int descriptor;
    size_t next, end; /* the part of `input` that has not been used yet */
    char input[2048];
    char line[PATH_MAX];
} line_reader;

static bool
open_lines(line_reader *reader, const char *directory, const char *name)
{
    int length = snprintf(reader->line, sizeof reader->line, "%s/%s", directory, name);
    bool fits = length > 0 && (size_t)length < sizeof reader->line;
    reader->descriptor = fits ? open(reader->line, O_RDONLY | O_CLOEXEC) : -1;
    reader->next = reader->end = 0;
    return reader->descriptor >= 0;
}

/* Returns NULL at the end of the file. A line that is too long is cut short. */
static char *
next_line(line_reader *reader)
{
    for (size_t length = 0;;) {
        if (reader->next == reader->end) {
            ssize_t size = read(reader->descriptor, reader->input, sizeof reader->input);
            reader->line[length] = '\0';
            if (size <= 0)
                return length != 0 ? reader->line : NULL;
            reader->next = 0;
            reader->end = (size_t)size;
        }
        char character = reader->input[reader->next++];
        if (character == '\n') {
            reader->line[length] = '\0';
            return reader->line;
        }
        if (length < sizeof reader->line - 1)
            reader->line[length++] = character;
    }
}

typedef struct {
    const char *prefix; /* the text before the number, such as "MemTotal:" */
    uint64_t *bytes;    /* left as it is if no line has that prefix and then a number */
} field;

static void
parse_field(const char *line, const field *fields, size_t count)
{
    for (size_t index = 0; index < count; index++) {
        size_t length = strlen(fields[index].prefix);
        if (strncmp(line, fields[index].prefix, length) != 0)
            continue;
        char *unit;
        uint64_t number = strtoull(line + length, &unit, 10);
        if (unit != line + length)
            *fields[index].bytes = strcmp(unit, " kB") == 0 ? number * TM_KIB : number;
    }
}

static bool
read_fields(const char *directory, const char *name, const field *fields, size_t count)
{
    line_reader reader;
    if (!open_lines(&reader, directory, name))
        return false;
    for (const char *line; (line = next_line(&reader)) != NULL;)
        parse_field(line, fields, count);
    close(reader.descriptor);
    return true;
}

static uint64_t
read_number(const char *directory, const char *name, const char *prefix)
{
    uint64_t number = NOT_FOUND;
    read_fields(directory, name, &(field){prefix, &number}, 1);
    return number;
}

tm_host_memory
tm_host_machine_memory(const char *root)
{
    /* sysinfo needs no /proc, but it knows neither the caches nor a container's own meminfo. */
    struct sysinfo machine = {0};
    sysinfo(&machine);
    uint64_t unit = machine.mem_unit;
    tm_host_memory memory = {machine.totalram * unit, machine.freeram * unit,
                             machine.totalswap * unit, machine.freeswap * unit};
    const field fields[] = {{"MemTotal:", &memory.total_bytes},
                            {"MemAvailable:", &memory.available_bytes},
                            {"SwapTotal:", &memory.swap_total_bytes},
                            {"SwapFree:", &memory.swap_free_bytes}};
    read_fields(root, "proc/meminfo", fields, TM_COUNT_OF(fields));
    return memory;
}

/* The two versions of control groups keep the same figures under different names. */
typedef struct {
    const char *mount, *limit_file, *usage_file, *reclaimable_prefix;
} group_layout;

static const group_layout version_1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                       "memory.usage_in_bytes", "total_inactive_file "};
static const group_layout version_2 = {"sys/fs/cgroup", "memory.max", "memory.current",
                                       "inactive_file "};

static void
apply_group_limit(tm_host_memory *memory, const char *directory, const group_layout *layout)
{
    uint64_t limit_bytes = read_number(directory, layout->limit_file, "");
    if (limit_bytes == NOT_FOUND) /* The group is not visible here, or its limit is "max". */
        return;
    uint64_t used_bytes = read_number(directory, layout->usage_file, "");
    uint64_t reclaimable_bytes = read_number(directory, "memory.stat", layout->reclaimable_prefix);
    if (used_bytes == NOT_FOUND)
        used_bytes = 0;
    if (reclaimable_bytes != NOT_FOUND)
        used_bytes -= TM_MIN(used_bytes, reclaimable_bytes);
    uint64_t room_bytes = limit_bytes - TM_MIN(limit_bytes, used_bytes);
    memory->total_bytes = TM_MIN(memory->total_bytes, limit_bytes);
    memory->available_bytes = TM_MIN(memory->available_bytes, room_bytes);
}

/* A group's ancestors limit it too. This function truncates `group` in place as it walks up to the
 * root. */
static void
apply_group_limits(tm_host_memory *memory, const char *root, char *group,
                   const group_layout *layout)
{
    for (char *end = group + strlen(group); end != NULL; end = strrchr(group, '/')) {
        *end = '\0';
        char directory[PATH_MAX];
        int length = snprintf(directory, sizeof directory, "%s/%s%s", root, layout->mount, group);
        if (length > 0 && (size_t)length < sizeof directory)
            apply_group_limit(memory, directory, layout);
    }
}

static bool
names_memory_controller(char *controllers)
{
    for (const char *name; (name = strsep(&controllers, ",")) != NULL;)
        if (strcmp(name, "memory") == 0)
            return true;
    return false;
}

tm_host_memory
tm_host_usable_memory(const char *root)
{
    tm_host_memory memory = tm_host_machine_memory(root);
    line_reader reader;
    if (!open_lines(&reader, root, "proc/self/cgroup"))
        return memory;
    /* Each line is ID:CONTROLLERS:GROUP. Version 2 lists no controllers. */
    for (char *rest; (rest = next_line(&reader)) != NULL;) {
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (rest != NULL && *controllers == '\0')
            apply_group_limits(&memory, root, rest, &version_2);
        else if (rest != NULL && names_memory_controller(controllers))
            apply_group_limits(&memory, root, rest, &version_1);
    }
    close(reader.descriptor);
    return memory;
}

bool
tm_host_process_memory(tm_process_memory *out)
{
    *out = (tm_process_memory){0};
    const field fields[] = {{"VmRSS:", &out->resident_bytes},
                            {"VmHWM:", &out->peak_resident_bytes},
                            {"VmSize:", &out->address_space_bytes},
                            {"VmData:", &out->data_bytes}};
    return read_fields("/proc/self", "status", fields, TM_COUNT_OF(fields));
}

typedef struct {
    char text[24];
} process_directory;

static process_directory
directory_of(pid_t process)
{
    process_directory directory;
    snprintf(directory.text, sizeof directory.text, "/proc/%d", (int)process);
    return directory;
}

bool
tm_host_identify(pid_t process, tm_process_identity *out)
{
    enum { /* Positions after the name. */
        PARENT = 1,
        FLAGS = 6,
        START_TIME = 19
    };
    const uint64_t forked_without_exec = 0x40; /* PF_FORKNOEXEC */
    line_reader reader;
    if (!open_lines(&reader, directory_of(process).text, "stat"))
        return false;
    char *line = next_line(&reader);
    close(reader.descriptor);
    /* The process's name may hold spaces, so fields are counted from the bracket that ends it. */
    char *name = line != NULL ? strchr(line, '(') : NULL;
    char *rest = name != NULL ? strrchr(name, ')') : NULL;
    if (rest == NULL || rest[1] != ' ')
        return false;
    *out = (tm_process_identity){0};
    memcpy(out->name, name + 1, TM_MIN((size_t)(rest - name - 1), sizeof out->name - 1));
    rest += 2;
    uint64_t numbers[START_TIME + 1] = {0};
    for (size_t index = 0; rest != NULL && index < TM_COUNT_OF(numbers); index++)
        numbers[index] = strtoull(strsep(&rest, " "), NULL, 10);
    out->parent = (pid_t)numbers[PARENT];
    out->is_fork = numbers[FLAGS] & forked_without_exec;
    out->start_ticks = numbers[START_TIME];
    return true;
}

bool
tm_host_read_counters(pid_t process, tm_process_counters *out)
{
    *out = (tm_process_counters){0};
    uint64_t total_bytes = 0;
    const field fields[] = {{"VmRSS:", &total_bytes},
                            {"RssFile:", &out->resident.file_bytes},
                            {"RssShmem:", &out->resident.shared_bytes},
                            {"VmHWM:", &out->peak_bytes},
                            {"VmSize:", &out->address_space_bytes}};
    read_fields(directory_of(process).text, "status", fields, TM_COUNT_OF(fields));
    /* Sandboxes such as gVisor give only the total. */
    uint64_t backed_bytes = out->resident.file_bytes + out->resident.shared_bytes;
    out->resident.anonymous_bytes = total_bytes - TM_MIN(total_bytes, backed_bytes);
    return total_bytes != 0;
}

typedef struct {
    bool is_file, is_shared_memory, follows_file;
    uint64_t end;
    uint64_t resident, proportional, anonymous, private_dirty;
    uint64_t proportional_anonymous, proportional_shared; /* only a modern rollup has these */
} mapping;

/* A header is "RANGE PERMISSIONS OFFSET DEVICE INODE PATH". */
static mapping
parse_mapping_header(const char *header, const mapping *previous)
{
    const char *path = strchr(header, '/'), *permissions = strchr(header, ' ');
    bool is_shared = permissions != NULL && strlen(permissions) > 4 && permissions[4] == 's';
    static const char *const in_memory[] = {"/dev/shm/", "/dev/zero", "/memfd:", "/SYSV"};
    mapping parsed = {.is_file = path != NULL, .proportional_anonymous = NOT_FOUND};
    char *dash;
    uint64_t start = strtoull(header, &dash, 16);
    parsed.end = *dash == '-' ? strtoull(dash + 1, NULL, 16) : 0;
    parsed.follows_file = !parsed.is_file && previous->is_file && previous->end == start &&
                          strchr(header, '[') == NULL;
    for (size_t index = 0; path != NULL && is_shared && index < TM_COUNT_OF(in_memory); index++)
        parsed.is_shared_memory |= strncmp(path, in_memory[index], strlen(in_memory[index])) == 0;
    return parsed;
}

static void
add_mapping(tm_process_pages *pages, const mapping *one)
{
    if (one->resident == 0)
        return;
    uint64_t anonymous = one->proportional_anonymous, shared = one->proportional_shared;
    if (anonymous == NOT_FOUND) { /* Assume that its pages are all shared to the same degree. */
        double share = (double)one->proportional / (double)one->resident;
        anonymous = (uint64_t)((double)one->anonymous * share);
        anonymous = TM_MAX(anonymous, TM_MIN(one->private_dirty, one->anonymous));
        anonymous = TM_MIN(anonymous, one->proportional);
        shared = one->is_shared_memory ? one->proportional - anonymous : 0;
    }
    pages->proportional.anonymous_bytes += anonymous;
    pages->anonymous_bytes += one->anonymous;
    pages->proportional.shared_bytes += shared;
    pages->proportional.file_bytes +=
        one->proportional - TM_MIN(one->proportional, anonymous + shared);
    /* Shared memory that only this process has touched is private and dirty too. */
    uint64_t own_bytes = one->private_dirty - TM_MIN(one->private_dirty, shared);
    pages->own_anonymous_bytes += TM_MIN(own_bytes, anonymous);
    pages->written_file_bytes += one->is_file ? one->anonymous : 0;
    pages->after_file_bytes += one->follows_file ? one->anonymous : 0;
}

bool
tm_host_walk_pages(pid_t process, bool by_mapping, tm_process_pages *out)
{
    line_reader reader;
    process_directory directory = directory_of(process);
    if ((by_mapping || !open_lines(&reader, directory.text, "smaps_rollup")) &&
        !open_lines(&reader, directory.text, "smaps"))
        return false;
    *out = (tm_process_pages){0};
    mapping one = {0};
    const field fields[] = {{"Rss:", &one.resident},
                            {"Pss:", &one.proportional},
                            {"Pss_Anon:", &one.proportional_anonymous},
                            {"Pss_Shmem:", &one.proportional_shared},
                            {"Private_Dirty:", &one.private_dirty},
                            {"Anonymous:", &one.anonymous}};
    for (const char *line; (line = next_line(&reader)) != NULL;) {
        if (*line == 'R' || *line == 'P' || *line == 'A') {
            parse_field(line, fields, TM_COUNT_OF(fields));
        } else if (*line < 'A' || *line > 'Z') { /* A header starts with an address. */
            add_mapping(out, &one);
            one = parse_mapping_header(line, &one);
        }
    }
    add_mapping(out, &one);
    close(reader.descriptor);
    return out->proportional.anonymous_bytes + out->proportional.file_bytes != 0;
}

static void
visit_ids(const char *path, void (*visit)(pid_t id))
{
    int directory = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return;
    _Alignas(struct dirent64) char entries[8192]; /* opendir would allocate. */
    for (long size; (size = syscall(SYS_getdents64, directory, entries, sizeof entries)) > 0;) {
        for (long at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)(entries + at);
            long process = strtol(entry->d_name, NULL, 10);
            if (process > 0)
                visit((pid_t)process);
            at += entry->d_reclen;
        }
    }
    close(directory);
}

void
tm_host_visit_processes(void (*visit)(pid_t process))
{
    visit_ids("/proc", visit);
}

void
tm_host_visit_own_threads(void (*visit)(pid_t thread))
{
    visit_ids("/proc/self/task", visit);
}

int
tm_host_open_page_map(pid_t process)
{
    line_reader reader;
    open_lines(&reader, directory_of(process).text, "pagemap");
    return reader.descriptor;
}

bool
tm_host_owns_page(int page_map, uint64_t address)
{
    const uint64_t present_and_exclusive = (uint64_t)1 << 63 | (uint64_t)1 << 56;
    uint64_t entry;
    off_t offset = (off_t)(address / (uint64_t)getpagesize() * sizeof entry);
    return pread(page_map, &entry, sizeof entry, offset) == sizeof entry &&
           (entry & present_and_exclusive) == present_and_exclusive;
}

bool
tm_host_process_age(double *seconds)
{
    tm_process_identity identity;
    struct timespec now;
    if (!tm_host_identify(getpid(), &identity) || clock_gettime(CLOCK_BOOTTIME, &now) != 0)
        return false;
    double started = (double)identity.start_ticks / (double)sysconf(_SC_CLK_TCK);
    *seconds = (double)now.tv_sec + (double)now.tv_nsec / 1e9 - started;
    return true;
}

uint64_t
tm_host_resident_bytes_in(uint64_t address, uint64_t size_bytes)
{
    enum {
        RUN_PAGES = 512,
        MOST_RUNS = 512,
        IS_PRESENT_BIT = 63
    };
    uint64_t page_bytes = (uint64_t)getpagesize(), end = address + size_bytes;
    uint64_t end_page = (end + page_bytes - 1) / page_bytes;
    uint64_t stride_pages = TM_MAX((end_page - address / page_bytes) / MOST_RUNS, RUN_PAGES);
    uint64_t examined_bytes = 0, resident_bytes = 0, entries[RUN_PAGES];
    unsigned char cached[RUN_PAGES];
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    for (uint64_t first = address / page_bytes; first < end_page; first += stride_pages) {
        size_t count = TM_MIN(end_page - first, RUN_PAGES), wanted = count * sizeof *entries;
        bool has_entries =
            pagemap >= 0 &&
            pread(pagemap, entries, wanted, (off_t)(first * sizeof *entries)) == (ssize_t)wanted;
        if (!has_entries && mincore((void *)(first * page_bytes), count * page_bytes, cached) != 0)
            continue;
        for (size_t index = 0; index < count; index++) {
            uint64_t page = (first + index) * page_bytes;
            uint64_t bytes = TM_MIN(page + page_bytes, end) - TM_MAX(page, address);
            examined_bytes += bytes;
            if (has_entries ? entries[index] >> IS_PRESENT_BIT : cached[index] & 1u)
                resident_bytes += bytes;
        }
    }
    if (pagemap >= 0)
        close(pagemap);
    return examined_bytes != 0
               ? (uint64_t)((__uint128_t)resident_bytes * size_bytes / examined_bytes)
               : 0;
}
