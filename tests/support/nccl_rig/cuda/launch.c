#include "launch.h"

#include <pthread.h>
#include <string.h>

#include "capture.h"
#include "fatal.h"
#include "kernel.h"
#include "reduction.h"

static int launch_sleep(struct stream *stream, int64_t ns) {
    return capture_or_enqueue(stream, TASK_SLEEP, sleep_task, &ns, sizeof ns);
}

void stream_occupy(struct stream *stream, double seconds) {
    launch_sleep(stream_of(stream), (int64_t)(seconds * 1e9));
}

struct call {
    void (*run)(void *), (*release)(void *);
    void *argument;
};

static void call_task(void *argument) {
    struct call *call = argument;
    call->run(call->argument);
    if (call->release) call->release(call->argument);
}

int launch_closure(struct stream *handle, void (*run)(void *), void (*release)(void *), void *closure) {
    struct frontier *frontier = capture_frontier(handle);
    if (frontier) graph_add_destructor(frontier->graph, release, closure);
    struct call call = {run, frontier ? NULL : release, closure};
    return report(capture_or_enqueue(stream_of(handle), TASK_KERNEL, call_task, &call, sizeof call));
}

EXPORTED int cudaLaunchHostFunc(struct stream *handle, void (*function)(void *), void *argument) {
    struct call call = {function, NULL, argument};
    return report(capture_or_enqueue(stream_of(handle), TASK_HOST_CALL, call_task, &call, sizeof call));
}

/* The start of CUlaunchConfig, and of cudaLaunchConfig_t. */
struct launch_config {
    char unused[32];
    struct stream *stream;
};

/* Only NCCL launches through the driver. Its `extra` list is: a tag, the arguments, a tag, the address of their size. */
EXPORTED int cuLaunchKernelEx(const struct launch_config *config, void *function UNUSED, void **parameters UNUSED,
                              void **extra) {
    if (!extra) return NO_KERNEL_IMAGE;
    return capture_or_enqueue(stream_of(config->stream), TASK_NCCL_KERNEL, kernel_run, extra[1], *(size_t *)extra[3]);
}

/* Kernels that are launched through the runtime are known by name. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct named_kernel {
    const void *function;
    const char *name;
} *kernels;
static size_t kernel_count, kernel_capacity;

void launch_name_kernel(const void *function, const char *name) {
    pthread_mutex_lock(&lock);
    if (kernel_count == kernel_capacity) {
        kernel_capacity = 2 * kernel_capacity + 1024;
        if (!(kernels = realloc(kernels, kernel_capacity * sizeof *kernels))) FATAL("no memory for kernels' names");
    }
    kernels[kernel_count++] = (struct named_kernel){function, name};
    pthread_mutex_unlock(&lock);
}

/* Moves the kernel to the front, where the next search finds it at once. */
static const char *name_of(const void *function) {
    struct named_kernel found = {NULL, "a kernel with no name"};
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < kernel_count && !found.function; i++) {
        if (kernels[i].function != function) continue;
        found = kernels[i];
        memmove(kernels + 1, kernels, i * sizeof *kernels);
        kernels[0] = found;
    }
    pthread_mutex_unlock(&lock);
    return found.name;
}

/* NCCL's kernel for an average or a scaled sum in a communicator of one rank. */
struct one_rank_reduce {
    enum element_type type;
    char *output;
    const char *input;
    size_t count;
    uint64_t scalar;
    bool scalar_is_address;
};

static void one_rank_reduce_task(void *argument) {
    const struct one_rank_reduce *work = argument;
    struct reduction reduction = reduction_of(SCALED_SUM, work->type, work->scalar, work->scalar_is_address);
    reduce(&reduction, work->output, work->input, work->count * element_bytes(work->type), true, true);
}

static int launch_one_rank_reduce(struct stream *stream, const char *mangled_type, void **arguments) {
    static const char *const MANGLED[ELEMENT_TYPES] = {"a", "h", "i", "j", "l", "m", "6__half", "f", "d", "13__nv_bf"};
    for (enum element_type type = 0; type < ELEMENT_TYPES; type++) {
        if (strncmp(mangled_type, MANGLED[type], strlen(MANGLED[type])) != 0) continue;
        struct one_rank_reduce work = {type, *(char **)arguments[0], *(char **)arguments[1], *(size_t *)arguments[2],
                                       *(uint64_t *)arguments[3], *(bool *)arguments[4]};
        return capture_or_enqueue(stream, TASK_KERNEL, one_rank_reduce_task, &work, sizeof work);
    }
    return NO_KERNEL_IMAGE;
}

static int launch_by_name(struct stream *stream, const char *name, void **arguments) {
    static const char ONE_RANK[] = "oneRankReduceI13FuncPreMulSumI";
    /* That of torch.cuda._sleep. Its argument is in cycles, and the clock runs at 1 GHz. */
    if (strstr(name, "11spin_kernelEl")) return launch_sleep(stream, *(int64_t *)arguments[0]);
    const char *one_rank = strstr(name, ONE_RANK);
    if (one_rank) return launch_one_rank_reduce(stream, one_rank + strlen(ONE_RANK), arguments);
    fprintf(stderr, "CUDA stand-in: cannot run %s\n", name);
    return NO_KERNEL_IMAGE;
}

struct dim3 {
    unsigned x, y, z;
};

EXPORTED int cudaLaunchKernel(const void *function, struct dim3 grid UNUSED, struct dim3 block UNUSED, void **arguments,
                              size_t shared_bytes UNUSED, struct stream *handle) {
    return report(launch_by_name(stream_of(handle), name_of(function), arguments));
}

EXPORTED int cudaLaunchKernelExC(const struct launch_config *config, const void *function, void **arguments) {
    return report(launch_by_name(stream_of(config->stream), name_of(function), arguments));
}

EXPORT_AS(cudaFuncGetAttributes, succeed);
EXPORT_AS(cudaFuncSetAttribute, succeed);
EXPORT_AS(cudaGetFuncBySymbol, give_handle);
EXPORT_AS(cudaLaunchCooperativeKernel, cudaLaunchKernel);

/* What nvcc's code calls: to register kernels as a library loads, and for each <<<...>>>. */

static _Thread_local struct stream *configured_stream;

EXPORTED void **__cudaRegisterFatBinary(void) {
    static void *module;
    return &module;
}

EXPORTED void __cudaRegisterFunction(void **module UNUSED, const void *function, char *on_device UNUSED,
                                     const char *name) {
    launch_name_kernel(function, name);
}

EXPORTED int __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return SUCCESS;
}

EXPORTED int __cudaPushCallConfiguration(struct dim3 grid UNUSED, struct dim3 block UNUSED, size_t shared_bytes UNUSED,
                                         struct stream *handle) {
    configured_stream = handle;
    return SUCCESS;
}

EXPORTED int __cudaPopCallConfiguration(struct dim3 *grid UNUSED, struct dim3 *block UNUSED,
                                        size_t *shared_bytes UNUSED, struct stream **handle) {
    *handle = configured_stream;
    return SUCCESS;
}

EXPORT_AS(__cudaInitModule, succeed);
EXPORT_AS(__cudaLaunchKernel, cudaLaunchKernel);
EXPORT_AS(__cudaRegisterFatBinaryEnd, succeed);
EXPORT_AS(__cudaRegisterVar, succeed);
EXPORT_AS(__cudaUnregisterFatBinary, succeed);
