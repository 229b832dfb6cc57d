/* On x86-64 a function may ignore trailing arguments, so each stand-in declares only those up to the last it uses. */
#include "runtime.h"

#include <string.h>
#include <unistd.h>

#include "fatal.h"
#include "kernel.h"
#include "stream.h"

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

static int give_granularity(size_t *bytes) {
    *bytes = 2 << 20;
    return SUCCESS;
}

static int allocate(void **memory, size_t bytes) {
    return posix_memalign(memory, 4096, bytes) ? OUT_OF_MEMORY : SUCCESS;
}

static int release(void *memory) {
    free(memory);
    return SUCCESS;
}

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
    if (kind != DEVICE_TO_DEVICE) copy.source = copy.staging = memcpy(allocate_or_die(bytes), source, bytes);
    stream_enqueue(stream, copy_task, &copy, sizeof copy);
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
    stream_enqueue(stream, fill_task, &(struct fill){destination, value, bytes}, sizeof(struct fill));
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

static int give_capture_status(struct stream *stream UNUSED, int *is_capturing) { return give_zero(is_capturing); }

struct event {
    struct stream *stream; /* Null until the event is recorded, and until then it counts as done. */
    uint64_t position;
};

static int create_event(struct event **event) {
    *event = calloc(1, sizeof **event);
    return *event ? SUCCESS : OUT_OF_MEMORY;
}

static int record_event(struct event *event, struct stream *stream) {
    *event = (struct event){stream, stream_end(stream)};
    return SUCCESS;
}

static int query_event(const struct event *event) {
    return !event->stream || stream_reaches(event->stream, event->position, 0) ? SUCCESS : NOT_READY;
}

static int synchronize_event(const struct event *event) {
    if (event->stream) stream_wait(event->stream, event->position);
    return SUCCESS;
}

static void wait_task(void *event) { synchronize_event(event); }

/* Waits on a copy: recording the event again must not move a wait that is already queued. */
static int enqueue_wait(struct stream *stream, const struct event *event) {
    if (query_event(event) != SUCCESS) stream_enqueue(stream, wait_task, event, sizeof *event);
    return SUCCESS;
}

/* Launches. */

struct host_call {
    void (*function)(void *);
    void *argument;
};

static void host_call_task(void *argument) {
    struct host_call *call = argument;
    call->function(call->argument);
}

static int launch_host_call(struct stream *stream, void (*function)(void *), void *argument) {
    stream_enqueue(stream, host_call_task, &(struct host_call){function, argument}, sizeof(struct host_call));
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
    stream_enqueue(config->stream, kernel_run, extra[1], *(size_t *)extra[3]);
    return SUCCESS;
}

/* NCCL calls some driver functions without a null check, so a crash at address 0 means that the table needs another. */
static int find_driver_function(const char *name, void **function, unsigned version UNUSED, uint64_t flags UNUSED,
                                int *not_found) {
    *function = runtime_find(name);
    if (not_found) *not_found = *function == NULL;
    return SUCCESS;
}

static int find_driver_function_in_cuda_12(const char *name, void **function, uint64_t flags, int *not_found) {
    return find_driver_function(name, function, 0, flags, not_found);
}

static const struct {
    const char *name;
    void *function;
} STAND_INS[] = {
    {"cuCtxGetCurrent", give_handle},
    {"cuDeviceGet", give_zero},
    {"cuDeviceGetAttribute", give_zero},
    {"cuDeviceGetUuid", give_uuid},
    {"cuGetErrorName", give_error_text},
    {"cuGetErrorString", give_error_text},
    {"cuLaunchKernelEx", launch_kernel},
    {"cuMemGetAllocationGranularity", give_granularity},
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
    {"cudaGetDeviceProperties_v2", give_properties},
    {"cudaGetDriverEntryPoint", find_driver_function_in_cuda_12},
    {"cudaGetDriverEntryPointByVersion", find_driver_function},
    {"cudaGetErrorString", error_text},
    {"cudaGetFuncBySymbol", give_handle},
    {"cudaGetLastError", succeed},
    {"cudaHostAlloc", allocate},
    {"cudaLaunchHostFunc", launch_host_call},
    {"cudaMalloc", allocate},
    {"cudaMemPoolCreate", give_handle},
    {"cudaMemPoolDestroy", succeed},
    {"cudaMemPoolSetAttribute", succeed},
    {"cudaMemcpyAsync", copy_async},
    {"cudaMemsetAsync", fill_async},
    {"cudaSetDevice", succeed},
    {"cudaStreamCreateWithFlags", create_stream},
    {"cudaStreamDestroy", destroy_stream},
    {"cudaStreamGetCaptureInfo", give_capture_status},
    {"cudaStreamGetCaptureInfo_v2", give_capture_status},
    {"cudaStreamSynchronize", synchronize_stream},
    {"cudaStreamWaitEvent", enqueue_wait},
    {"cudaThreadExchangeStreamCaptureMode", succeed},
};

void *runtime_find(const char *name) {
    for (size_t i = 0; i < sizeof STAND_INS / sizeof *STAND_INS; i++)
        if (strcmp(STAND_INS[i].name, name) == 0) return STAND_INS[i].function;
    return NULL;
}

int runtime_reject(const char *name) {
    fprintf(stderr, "CUDA stand-in: NCCL called %s, which is not implemented; add it to runtime.c\n", name);
    return NOT_SUPPORTED;
}
