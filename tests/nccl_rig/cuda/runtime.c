/* On x86-64 a function may ignore trailing arguments, so each stand-in declares only those up to the last it uses. */
#include "runtime.h"

#include <errno.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "capture.h"
#include "fatal.h"
#include "kernel.h"

#define UNUSED __attribute__((unused))

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_READY = 600, NOT_SUPPORTED = 801 };

static int succeed(void) { return SUCCESS; }

static int give_zero(int *value) {
    *value = 0;
    return SUCCESS;
}

static int give_handle(void **handle) {
    static char object;
    *handle = &object;
    return SUCCESS;
}

static const char *error_text(void) { return "error in the CUDA stand-in"; }

static int give_error_text(int error UNUSED, const char **text) {
    *text = error_text();
    return SUCCESS;
}

/* The device. Compute capability 8.0 and no optional features keep NCCL away from NVLS, cuMem and GPUDirect. */

static int give_driver_version(int *version) {
    *version = 13000;
    return SUCCESS;
}

static int give_bus_id(char *text, int capacity) {
    snprintf(text, (size_t)capacity, "0000:f0:00.0");
    return SUCCESS;
}

static int give_uuid(char uuid[16]) {
    snprintf(uuid, 16, "standin%08x", (unsigned)getpid());
    return SUCCESS;
}

/* cudaDeviceProp in CUDA 13. That of CUDA 12 is longer, and has these fields in the same places. */
struct device_properties {
    char name[256];
    char unused_0[32];
    uint64_t memory_bytes;
    char unused_1[64];
    int32_t capability_major;
    char unused_2[644];
};
_Static_assert(offsetof(struct device_properties, memory_bytes) == 288, "cudaDeviceProp.totalGlobalMem");
_Static_assert(offsetof(struct device_properties, capability_major) == 360, "cudaDeviceProp.major");
_Static_assert(sizeof(struct device_properties) == 1008, "size of cudaDeviceProp");

static int give_properties(struct device_properties *properties) {
    *properties = (struct device_properties){.name = "CPU stand-in", .memory_bytes = 16ul << 30, .capability_major = 8};
    return SUCCESS;
}

static int give_attribute(int *value, int attribute) {
    enum { CAPABILITY_MAJOR = 75, OPT_IN_SHARED_MEMORY_BYTES = 97 };
    *value = attribute == CAPABILITY_MAJOR ? 8 : attribute == OPT_IN_SHARED_MEMORY_BYTES ? 166912 : 0;
    return SUCCESS;
}

/* Memory. */

enum { PAGE_BYTES = 4096 };

static int give_granularity(size_t *bytes) {
    *bytes = 2 << 20;
    return SUCCESS;
}

static int allocate(void **memory, size_t bytes) {
    return posix_memalign(memory, PAGE_BYTES, bytes) ? OUT_OF_MEMORY : SUCCESS;
}

static int release(void *memory) {
    free(memory);
    return SUCCESS;
}

/* cuMem, which NCCL uses only under NCCL_CUMEM_ENABLE=1. A range is usable once reserved, so handles stand for nothing.
 * Its size is kept in the page before it. */
static int reserve_range(char **range, size_t bytes) {
    size_t *header;
    if (allocate((void **)&header, PAGE_BYTES + bytes) != SUCCESS) return OUT_OF_MEMORY;
    *header = bytes;
    *range = (char *)header + PAGE_BYTES;
    return SUCCESS;
}

/* NCCL asks about other addresses than a range's first only when it registers a buffer. */
static int give_range(char **start, size_t *bytes, char *range) {
    if (start) *start = range;
    if (bytes) *bytes = *(size_t *)(range - PAGE_BYTES);
    return SUCCESS;
}

static int free_range(char *range) { return release(range - PAGE_BYTES); }

struct copy {
    void *destination;
    const void *source;
    void *staging;
    size_t bytes;
};

static void copy_task(void *argument) {
    struct copy *copy = argument;
    memmove(copy->destination, copy->source, copy->bytes);
    free(copy->staging);
}

static int copy_async(void *destination, const void *source, size_t bytes, int kind, struct stream *stream) {
    enum { DEVICE_TO_DEVICE = 3 };
    struct copy copy = {destination, source, NULL, bytes};
    /* CUDA reads pageable memory before it returns, and NCCL relies on that: it passes addresses on its stack. */
    if (kind != DEVICE_TO_DEVICE && !capture_frontier(stream))
        copy.source = copy.staging = memcpy(allocate_or_die(bytes), source, bytes);
    capture_or_enqueue(stream, copy_task, &copy, sizeof copy);
    return SUCCESS;
}

struct fill {
    void *destination;
    int value;
    size_t bytes;
};

static void fill_task(void *argument) {
    struct fill *fill = argument;
    memset(fill->destination, fill->value, fill->bytes);
}

static int fill_async(void *destination, int value, size_t bytes, struct stream *stream) {
    capture_or_enqueue(stream, fill_task, &(struct fill){destination, value, bytes}, sizeof(struct fill));
    return SUCCESS;
}

/* Streams and events. There is no default stream. */

static int create_stream(struct stream **stream) {
    *stream = stream_create();
    return SUCCESS;
}

static int destroy_stream(struct stream *stream) {
    stream_destroy(stream);
    return SUCCESS;
}

static int synchronize_stream(struct stream *stream) {
    stream_wait(stream, stream_end(stream));
    return SUCCESS;
}

static int create_event(struct cuda_event **event) {
    *event = calloc(1, sizeof **event);
    return *event ? SUCCESS : OUT_OF_MEMORY;
}

static int record_event(struct cuda_event *event, struct stream *stream) {
    capture_or_record(event, stream);
    return SUCCESS;
}

static int query_event(const struct cuda_event *event) { return event_is_done(&event->live) ? SUCCESS : NOT_READY; }

static int synchronize_event(struct cuda_event *event) {
    event_wait(&event->live);
    return SUCCESS;
}

static int enqueue_wait(struct stream *stream, struct cuda_event *event, unsigned flags) {
    enum { WAIT_EXTERNAL = 1 };
    capture_or_wait(stream, event, flags & WAIT_EXTERNAL);
    return SUCCESS;
}

/* Graphs. Their edges carry no data. */

static int give_capture_info(struct stream *stream, int *is_capturing, uint64_t *id, struct graph **graph,
                             struct node ***nodes, void **edges, size_t *node_count) {
    struct frontier *frontier = capture_frontier(stream);
    *is_capturing = frontier != NULL;
    if (!frontier) return SUCCESS;
    if (id) *id = graph_id(frontier->graph);
    if (graph) *graph = frontier->graph;
    if (nodes) *nodes = frontier->nodes.nodes;
    if (edges) *edges = NULL;
    if (node_count) *node_count = frontier->nodes.count;
    return SUCCESS;
}

static int give_capture_status(struct stream *stream, int *is_capturing) {
    return give_capture_info(stream, is_capturing, NULL, NULL, NULL, NULL, NULL);
}

static int update_frontier(struct stream *stream, struct node **nodes, void *edges UNUSED, size_t count,
                           unsigned replaces) {
    struct frontier *frontier = capture_frontier(stream);
    if (!frontier) FATAL("the stream is not capturing");
    if (replaces) frontier->nodes.count = 0;
    for (size_t i = 0; i < count; i++) node_set_add(&frontier->nodes, nodes[i]);
    return SUCCESS;
}

static int add_record_node(struct node **node, struct graph *graph, struct node **dependencies, size_t count,
                           struct cuda_event *event) {
    *node = graph_add_record(graph, &event->live);
    for (size_t i = 0; i < count; i++) graph_order(dependencies[i], *node);
    return SUCCESS;
}

static int add_edges(struct graph *graph UNUSED, struct node **from, struct node **to, void *edges UNUSED,
                     size_t count) {
    for (size_t i = 0; i < count; i++) graph_order(from[i], to[i]);
    return SUCCESS;
}

struct host_call {
    void (*function)(void *);
    void *argument;
};

static int create_user_object(struct host_call **destructor, void *argument, void (*function)(void *)) {
    *destructor = allocate_or_die(sizeof **destructor);
    **destructor = (struct host_call){function, argument};
    return SUCCESS;
}

/* NCCL always hands its only reference to the graph. */
static int retain_user_object(struct graph *graph, struct host_call *destructor) {
    graph_add_destructor(graph, destructor->function, destructor->argument);
    return release(destructor);
}

/* Launches. */

static void sleep_task(void *argument) {
    double seconds = *(double *)argument;
    struct timespec left = {(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) {}
}

void stream_occupy(struct stream *stream, double seconds) {
    capture_or_enqueue(stream, sleep_task, &seconds, sizeof seconds);
}

static void host_call_task(void *argument) {
    struct host_call *call = argument;
    call->function(call->argument);
}

static int launch_host_call(struct stream *stream, void (*function)(void *), void *argument) {
    capture_or_enqueue(stream, host_call_task, &(struct host_call){function, argument}, sizeof(struct host_call));
    return SUCCESS;
}

/* The start of CUlaunchConfig. */
struct launch_config {
    char unused[32];
    struct stream *stream;
};

/* NCCL's `extra` list is always: a tag, the arguments, a tag, the address of their size. */
static int launch_kernel(const struct launch_config *config, void *function UNUSED, void **parameters UNUSED,
                         void **extra) {
    capture_or_enqueue(config->stream, kernel_run, extra[1], *(size_t *)extra[3]);
    return SUCCESS;
}

/* NCCL calls some driver functions without a null check, so a crash at address 0 means that the table needs another. */
static int find_driver_function(const char *name, void **function, unsigned version UNUSED, uint64_t flags UNUSED,
                                int *not_found) {
    *function = runtime_find(name, false);
    if (not_found) *not_found = *function == NULL;
    return SUCCESS;
}

static int find_driver_function_12(const char *name, void **function, uint64_t flags, int *not_found) {
    return find_driver_function(name, function, 0, flags, not_found);
}

static int give_capture_info_12(struct stream *stream, int *is_capturing, uint64_t *id, struct graph **graph,
                                struct node ***nodes, size_t *node_count) {
    return give_capture_info(stream, is_capturing, id, graph, nodes, NULL, node_count);
}

static int update_frontier_12(struct stream *stream, struct node **nodes, size_t count, unsigned replaces) {
    return update_frontier(stream, nodes, NULL, count, replaces);
}

static int add_edges_12(struct graph *graph, struct node **from, struct node **to, size_t count) {
    return add_edges(graph, from, to, NULL, count);
}

struct stand_in {
    const char *name;
    void *function;
};

/* Where CUDA 12 has another name, or other arguments under the same name. */
static const struct stand_in CUDA_12_STAND_INS[] = {
    {"cudaGetDeviceProperties_v2", give_properties},
    {"cudaGetDriverEntryPoint", find_driver_function_12},
    {"cudaGraphAddDependencies", add_edges_12},
    {"cudaStreamGetCaptureInfo_v2", give_capture_info_12},
    {"cudaStreamUpdateCaptureDependencies", update_frontier_12},
    {NULL, NULL},
};

static const struct stand_in STAND_INS[] = {
    {"cuCtxGetCurrent", give_handle},
    {"cuDeviceGet", give_zero},
    {"cuDeviceGetAttribute", give_zero},
    {"cuDeviceGetUuid", give_uuid},
    {"cuGetErrorName", give_error_text},
    {"cuGetErrorString", give_error_text},
    {"cuLaunchKernelEx", launch_kernel},
    {"cuMemAddressFree", free_range},
    {"cuMemAddressReserve", reserve_range},
    {"cuMemCreate", give_handle},
    {"cuMemGetAddressRange", give_range},
    {"cuMemGetAllocationGranularity", give_granularity},
    {"cuMemMap", succeed},
    {"cuMemRelease", succeed},
    {"cuMemRetainAllocationHandle", give_handle},
    {"cuMemSetAccess", succeed},
    {"cuMemUnmap", succeed},
    {"cudaDeviceGetAttribute", give_attribute},
    {"cudaDeviceGetPCIBusId", give_bus_id},
    {"cudaDriverGetVersion", give_driver_version},
    {"cudaEventCreateWithFlags", create_event},
    {"cudaEventDestroy", release},
    {"cudaEventQuery", query_event},
    {"cudaEventRecord", record_event},
    {"cudaEventSynchronize", synchronize_event},
    {"cudaFree", release},
    {"cudaFreeHost", release},
    {"cudaFuncGetAttributes", succeed},
    {"cudaFuncSetAttribute", succeed},
    {"cudaGetDevice", give_zero},
    {"cudaGetDeviceProperties", give_properties},
    {"cudaGetDriverEntryPointByVersion", find_driver_function},
    {"cudaGetErrorString", error_text},
    {"cudaGetFuncBySymbol", give_handle},
    {"cudaGetLastError", succeed},
    {"cudaGraphAddDependencies", add_edges},
    {"cudaGraphAddEventRecordNode", add_record_node},
    {"cudaGraphRetainUserObject", retain_user_object},
    {"cudaHostAlloc", allocate},
    {"cudaLaunchHostFunc", launch_host_call},
    {"cudaMalloc", allocate},
    {"cudaMallocAsync", allocate},
    {"cudaMallocFromPoolAsync", allocate},
    {"cudaMemPoolCreate", give_handle},
    {"cudaMemPoolDestroy", succeed},
    {"cudaMemPoolSetAttribute", succeed},
    {"cudaMemcpyAsync", copy_async},
    {"cudaMemsetAsync", fill_async},
    {"cudaSetDevice", succeed},
    {"cudaStreamCreateWithFlags", create_stream},
    {"cudaStreamDestroy", destroy_stream},
    {"cudaStreamGetCaptureInfo", give_capture_info},
    {"cudaStreamIsCapturing", give_capture_status},
    {"cudaStreamSynchronize", synchronize_stream},
    {"cudaStreamUpdateCaptureDependencies", update_frontier},
    {"cudaStreamWaitEvent", enqueue_wait},
    {"cudaThreadExchangeStreamCaptureMode", succeed},
    {"cudaUserObjectCreate", create_user_object},
    {NULL, NULL},
};

static void *find_in(const struct stand_in *table, const char *name) {
    while (table->name && strcmp(table->name, name) != 0) table++;
    return table->function;
}

void *runtime_find(const char *name, bool is_cuda_12) {
    void *function = is_cuda_12 ? find_in(CUDA_12_STAND_INS, name) : NULL;
    return function ? function : find_in(STAND_INS, name);
}

int runtime_reject(const char *name) {
    fprintf(stderr, "CUDA stand-in: NCCL called %s, which is not implemented; add it to runtime.c\n", name);
    return NOT_SUPPORTED;
}
