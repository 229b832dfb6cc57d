#include "memory.h"

#include <pthread.h>
#include <search.h>

#include "capture.h"
#include "fatal.h"
#include "gpu.h"

enum { PAGE_BYTES = 4096 };

struct range {
    char *start;
    size_t bytes;
    enum memory_kind kind;
    int ordinal;
};

int cudaGetDevice(int *ordinal);
int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes);

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *ranges;

/* Ranges that overlap are equal, so a search for one byte finds the range that holds it. */
static int compare(const void *first, const void *second) {
    const struct range *a = first, *b = second;
    return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static void add_range(void *start, size_t bytes, enum memory_kind kind) {
    struct range *range = allocate_or_die(sizeof *range);
    *range = (struct range){start, bytes ? bytes : 1, kind, 0};
    cudaGetDevice(&range->ordinal);
    if (kind == DEVICE) gpu()->memory_bytes += range->bytes;
    pthread_mutex_lock(&lock);
    if (!tsearch(range, &ranges, compare)) FATAL("no memory for a range");
    pthread_mutex_unlock(&lock);
}

/* Gives a range that is PAGEABLE and empty for an address in none. */
static struct range find_range(const void *address, bool removes) {
    struct range key = {.start = (char *)address, .bytes = 1}, result = {0};
    pthread_mutex_lock(&lock);
    struct range **found = tfind(&key, &ranges, compare), *range = found ? *found : NULL;
    if (range) result = *range;
    if (range && removes) {
        tdelete(&key, &ranges, compare);
        free(range);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

enum memory_kind memory_kind_at(const void *address) { return find_range(address, false).kind; }

static int allocate(void **memory, size_t bytes, enum memory_kind kind) {
    size_t free_bytes, total_bytes;
    cudaMemGetInfo(&free_bytes, &total_bytes);
    if (kind == DEVICE && bytes > free_bytes) return report(OUT_OF_MEMORY);
    if (posix_memalign(memory, PAGE_BYTES, bytes ? bytes : 1) != 0) return report(OUT_OF_MEMORY);
    add_range(*memory, bytes, kind);
    return SUCCESS;
}

static int allocate_on_device(void **memory, size_t bytes) { return allocate(memory, bytes, DEVICE); }

EXPORTED int cudaMalloc(void **memory, size_t bytes) {
    return report(capture_check_unsafe_call()) ?: allocate(memory, bytes, DEVICE);
}

EXPORTED int cudaHostAlloc(void **memory, size_t bytes) {
    return report(capture_check_unsafe_call()) ?: allocate(memory, bytes, PINNED);
}

int memory_free_now(void *memory) {
    struct range range = find_range(memory, true);
    if (range.kind == DEVICE) gpu()->memory_bytes -= range.bytes;
    free(memory);
    return SUCCESS;
}

EXPORTED int cudaFree(void *memory) {
    if (!memory) return SUCCESS;
    int status = capture_check_unsafe_call();
    if (status != SUCCESS) return report(status);
    streams_wait_for_all();
    return memory_free_now(memory);
}

EXPORTED int cudaHostRegister(void *memory, size_t bytes) {
    add_range(memory, bytes, PINNED);
    return SUCCESS;
}

EXPORTED int cudaHostUnregister(void *memory) {
    return find_range(memory, true).kind == PINNED ? SUCCESS : report(INVALID_VALUE);
}

/* The start of cudaPointerAttributes. */
struct pointer_attributes {
    int32_t kind, ordinal;
    const void *on_device, *on_host;
};

EXPORTED int cudaPointerGetAttributes(struct pointer_attributes *attributes, const void *address) {
    struct range range = find_range(address, false);
    *attributes = (struct pointer_attributes){range.kind, range.ordinal, range.kind == PAGEABLE ? NULL : address,
                                              range.kind == DEVICE ? NULL : address};
    return SUCCESS;
}

EXPORT_AS(cudaFreeHost, cudaFree);
EXPORT_AS(cudaMallocAsync, allocate_on_device);
EXPORT_AS(cudaMallocFromPoolAsync, allocate_on_device);
EXPORT_AS(cudaMemPoolCreate, give_handle);
EXPORT_AS(cudaMemPoolDestroy, succeed);
EXPORT_AS(cudaMemPoolSetAttribute, succeed);

/* cuMem, which NCCL uses only under NCCL_CUMEM_ENABLE=1. A range is usable once reserved, so handles are empty. */

EXPORTED int cuMemGetAllocationGranularity(size_t *bytes) {
    *bytes = 2 << 20;
    return SUCCESS;
}

EXPORTED int cuMemGetAddressRange(char **start, size_t *bytes, const void *address) {
    struct range range = find_range(address, false);
    if (start) *start = range.start;
    if (bytes) *bytes = range.bytes;
    return range.start ? SUCCESS : INVALID_VALUE;
}

EXPORT_AS(cuMemAddressFree, memory_free_now);
EXPORT_AS(cuMemAddressReserve, allocate_on_device);
EXPORT_AS(cuMemCreate, give_handle);
EXPORT_AS(cuMemMap, succeed);
EXPORT_AS(cuMemRelease, succeed);
EXPORT_AS(cuMemRetainAllocationHandle, give_handle);
EXPORT_AS(cuMemSetAccess, succeed);
EXPORT_AS(cuMemUnmap, succeed);
