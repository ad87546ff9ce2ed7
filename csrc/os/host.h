/* What Linux says about the memory of this machine and its processes. This is the only code that
 * reads /proc and control groups.
 *
 * Nothing here allocates, so it still works when memory has run out. */
#ifndef TM_OS_HOST_H
#define TM_OS_HOST_H

#include <sys/types.h>

#include "base/compiler.h"

typedef struct {
    uint64_t total_bytes;
    uint64_t available_bytes; /* what is free, plus the caches that the kernel would give up */
    uint64_t swap_total_bytes, swap_free_bytes;
} tm_host_memory;

typedef struct {
    uint64_t resident_bytes, peak_resident_bytes;
    uint64_t address_space_bytes; /* what RLIMIT_AS limits */
    uint64_t data_bytes;          /* what RLIMIT_DATA limits */
} tm_process_memory;

/* `root` is the directory that holds proc/ and sys/. Only tests pass anything but TM_HOST_ROOT. */
#define TM_HOST_ROOT ""

/* The whole machine. Where /proc is not mounted, caches do not count as available. */
tm_host_memory tm_host_machine_memory(const char *root);

/* The same, but total and available bytes are lowered to what each of this process's control groups
 * allows. In a container, these are the figures that matter. */
tm_host_memory tm_host_usable_memory(const char *root);

typedef struct {
    pid_t parent;
    uint64_t start_ticks; /* since boot; tells apart processes that had the same id */
    bool is_fork;         /* it has not run a program of its own since it was forked */
    char name[16];
} tm_process_identity;

/* Resident memory by what backs it. Shared memory includes files in /dev/shm. */
typedef struct {
    uint64_t anonymous_bytes, file_bytes, shared_bytes;
} tm_resident;

typedef struct {
    tm_resident resident;
    uint64_t peak_bytes, address_space_bytes;
} tm_process_counters;

typedef struct {
    tm_resident proportional;     /* each page is divided among the processes that map it */
    uint64_t anonymous_bytes;     /* in full */
    uint64_t own_anonymous_bytes; /* those that no other process shares */
    uint64_t written_file_bytes;  /* anonymous pages inside private mappings of files */
    /* Anonymous pages that directly follow a file. A library's zeroed globals lie there, but so may
     * any other mapping. */
    uint64_t after_file_bytes;
} tm_process_pages;

/* The functions that take a process return false if it has ended or cannot be read. */
bool tm_host_identify(pid_t process, tm_process_identity *out);

/* Takes microseconds, because the kernel keeps these as counters. */
bool tm_host_read_counters(pid_t process, tm_process_counters *out);

/* Takes milliseconds for each GiB, because the kernel walks the page tables. Only a walk
 * `by_mapping`, which is slower still, sets the last two fields. */
bool tm_host_walk_pages(pid_t process, bool by_mapping, tm_process_pages *out);

/* Visits the machine's processes in order of id. */
void tm_host_visit_processes(void (*visit)(pid_t process));
/* A thread's id also serves for tm_host_identify. */
void tm_host_visit_own_threads(void (*visit)(pid_t thread));

/* Returns a descriptor for tm_host_owns_page, which the caller closes, or -1. */
int tm_host_open_page_map(pid_t process);

/* Whether the page is resident and mapped by that process alone. */
bool tm_host_owns_page(int page_map, uint64_t address);

/* These two return false where /proc is not mounted. */
bool tm_host_process_memory(tm_process_memory *out);
bool tm_host_process_age(double *seconds);

/* How much of a range of this process's addresses is resident. Above 1 GiB it is estimated from
 * evenly spaced parts, so that it never takes more than milliseconds. Where Linux does not list a
 * process's pages, those in the page cache count instead. */
uint64_t tm_host_resident_bytes_in(uint64_t address, uint64_t size_bytes);

#endif
