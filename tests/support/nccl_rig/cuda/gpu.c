#include "gpu.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fatal.h"

static struct gpu_record unpublished = {.pci_bus = 0xf0};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* For this process's NVML, which must not open the file: closing it again would end the lock. */
EXPORTED struct gpu_record *_Atomic own_gpu = &unpublished;

static struct gpu_record *take_gpu(int index) {
    char path[PATH_MAX];
    gpu_path(path, index);
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    if (file < 0) FATAL("cannot open %s: %s", path, strerror(errno));
    if (fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0) {
        close(file);
        return NULL;
    }
    struct gpu_record fresh = {.pid = getpid()}, *record = MAP_FAILED;
    name_gpu(&fresh, index);
    if (write(file, &fresh, sizeof fresh) == sizeof fresh)
        record = mmap(NULL, sizeof fresh, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (record == MAP_FAILED) FATAL("cannot write %s: %s", path, strerror(errno));
    return record;
}

static void leave_to_parent(void) { own_gpu = &unpublished; }

static void open_gpu(void) {
    snprintf((char *)unpublished.uuid, sizeof unpublished.uuid, "standin%08x", (unsigned)getpid());
    if (!machine_folder()) return;
    mkdir(machine_folder(), 0755);
    struct gpu_record *record = NULL;
    for (int index = 0; index < MACHINE_GPUS && !record; index++) record = take_gpu(index);
    if (!record) FATAL("all %d GPUs of %s are taken", MACHINE_GPUS, machine_folder());
    own_gpu = record;
    pthread_atfork(NULL, NULL, leave_to_parent);
}

struct gpu_record *gpu(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_gpu);
    return own_gpu;
}

static void change_usage(int running, int unfinished_nccl, int64_t sleeps_until_ns) {
    struct gpu_record *record = gpu();
    struct usage *usage = &record->usage;
    pthread_mutex_lock(&lock);
    int64_t now_ns = monotonic_ns();
    record->changes++;
    count_usage(usage, now_ns, usage->running_kernels ? now_ns : 0);
    usage->running_kernels += running;
    usage->unfinished_nccl_kernels += unfinished_nccl;
    usage->sleeps_until_ns = later(usage->sleeps_until_ns, sleeps_until_ns);
    record->changes++;
    pthread_mutex_unlock(&lock);
}

void gpu_count_kernels(int running, int unfinished_nccl) { change_usage(running, unfinished_nccl, 0); }
void gpu_sleeps_until(int64_t time_ns) { change_usage(0, 0, time_ns); }
