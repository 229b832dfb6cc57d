/* The functions that PyTorch imports and that older releases of NCCL lack. Without them it would not load. */
#include <dlfcn.h>

#include "../cuda/api.h"
#include "../cuda/fatal.h"

#if NCCL_MINOR < 30
static int refuse(void) {
    enum { INVALID_USAGE = 5 };
    return INVALID_USAGE;
}

EXPORT_AS(ncclGetLsaMultimemDevicePointer, refuse);
EXPORT_AS(ncclGetPeerDevicePointer, refuse);
#endif

#if NCCL_MINOR < 29
EXPORT_AS(ncclCommGetUniqueId, refuse);
EXPORT_AS(ncclCommGrow, refuse);
EXPORT_AS(ncclCommMemStats, refuse);
EXPORT_AS(ncclCommResume, refuse);
EXPORT_AS(ncclCommSuspend, refuse);
EXPORT_AS(ncclPutSignal, refuse);
EXPORT_AS(ncclSignal, refuse);
EXPORT_AS(ncclWaitSignal, refuse);
EXPORT_AS(ncclWinGetUserPtr, refuse);
#endif

#if NCCL_MINOR < 28
EXPORT_AS(ncclCommRevoke, refuse);
EXPORT_AS(ncclDevCommCreate, refuse);
EXPORT_AS(ncclDevCommDestroy, refuse);

/* A build of PyTorch for this release would make the last two out of sends and receives, as these do. */

static void *find(const char *name) {
    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD), *function = library ? dlsym(library, name) : NULL;
    if (!function) FATAL("cannot find %s", name);
    return function;
}

enum { EVERY_RANK = -1 };

/* Sends to `root`, which receives a block from each rank. If all ranks are roots, each is sent a block of its own. */
static int exchange(const char *input, char *output, size_t count, int type, int root, void *comm, void *stream) {
    static const size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    int (*start)(void) = find("ncclGroupStart"), (*end)(void) = find("ncclGroupEnd");
    int (*get_size)(void *, int *) = find("ncclCommCount"), (*get_rank)(void *, int *) = find("ncclCommUserRank");
    int (*send)(const void *, size_t, int, int, void *, void *) = find("ncclSend");
    int (*receive)(void *, size_t, int, int, void *, void *) = find("ncclRecv");

    int size, rank, status = get_size(comm, &size) ?: get_rank(comm, &rank) ?: start();
    if (status) return status;
    for (int peer = 0; peer < size; peer++) {
        size_t block = (size_t)peer * count * TYPE_BYTES[type];
        if (root == EVERY_RANK || root == peer)
            status = send(input + (root == EVERY_RANK ? block : 0), count, type, peer, comm, stream) ?: status;
        if (root == EVERY_RANK || root == rank)
            status = receive(output + block, count, type, peer, comm, stream) ?: status;
    }
    return end() ?: status;
}

EXPORTED int ncclAlltoAll(const char *input, char *output, size_t count, int type, void *comm, void *stream) {
    return exchange(input, output, count, type, EVERY_RANK, comm, stream);
}

EXPORT_AS(ncclGather, exchange);
#endif
