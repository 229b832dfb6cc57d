#include "runtime.h"

#include <dlfcn.h>
#include <string.h>

#include "fatal.h"
#include "memory.h"

int cudaGraphAddDependencies(void *graph, void *from, void *to, void *edges, size_t count);
int cudaStreamGetCaptureInfo(void *stream, void *status, void *id, void *graph, void *nodes, void *edges, void *count);
int cudaStreamUpdateCaptureDependencies(void *stream, void *nodes, void *edges, size_t count, unsigned replaces);

static void *find_export(const char *name) {
    Dl_info self;
    void *library = dladdr(find_export, &self) ? dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD) : NULL;
    if (!library) FATAL("cannot find its own library");
    return dlsym(library, name);
}

/* NCCL calls some driver functions without a null check, so a crash at address 0 means that one needs a stand-in. */
EXPORTED int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version UNUSED,
                                              uint64_t flags UNUSED, int *not_found) {
    *function = find_export(name);
    if (not_found) *not_found = *function == NULL;
    return SUCCESS;
}

static int find_driver_function_12(const char *name, void **function, uint64_t flags, int *not_found) {
    return cudaGetDriverEntryPointByVersion(name, function, 0, flags, not_found);
}

static int give_capture_info_12(void *stream, void *status, void *id, void *graph, void *nodes, void *count) {
    return cudaStreamGetCaptureInfo(stream, status, id, graph, nodes, NULL, count);
}

static int update_frontier_12(void *stream, void *nodes, size_t count, unsigned replaces) {
    return cudaStreamUpdateCaptureDependencies(stream, nodes, NULL, count, replaces);
}

static int add_edges_12(void *graph, void *from, void *to, size_t count) {
    return cudaGraphAddDependencies(graph, from, to, NULL, count);
}

struct stand_in {
    const char *name;
    void *function;
};

/* Where CUDA 12 has another name, or other arguments under the same name. */
static const struct stand_in FOR_CUDA_12[] = {
    {"cudaGetDriverEntryPoint", find_driver_function_12},
    {"cudaGraphAddDependencies", add_edges_12},
    {"cudaStreamGetCaptureInfo_v2", give_capture_info_12},
    {"cudaStreamUpdateCaptureDependencies", update_frontier_12},
    {NULL, NULL},
};

/* On a recent GPU NCCL frees through cuMem, which does not wait for other streams as these two do. */
static const struct stand_in FOR_NCCL[] = {
    {"cudaFree", memory_free_now},
    {"cudaFreeHost", memory_free_now},
    {NULL, NULL},
};

static void *find_in(const struct stand_in *table, const char *name) {
    while (table->name && strcmp(table->name, name) != 0) table++;
    return table->function;
}

void *runtime_find(const char *name, bool is_cuda_12) {
    return (is_cuda_12 ? find_in(FOR_CUDA_12, name) : NULL) ?: find_in(FOR_NCCL, name) ?: find_export(name);
}

int runtime_reject(const char *name) {
    fprintf(stderr, "CUDA stand-in: NCCL called %s, which is not implemented; add it in nccl_rig/cuda\n", name);
    return NOT_SUPPORTED;
}
