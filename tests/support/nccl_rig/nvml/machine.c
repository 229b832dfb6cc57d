#include "machine.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "../gpu_record.h"

static struct gpu_record *_Atomic *own_gpu;

/* For a rank, which sees no GPU but its own. */
void nvml_show_only(struct gpu_record *_Atomic *gpu) { own_gpu = gpu; }

static bool is_stopped(int pid) {
    char path[64], status[512] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    const char *name_end = read(file, status, sizeof status - 1) > 0 ? strrchr(status, ')') : NULL;
    close(file);
    return name_end && (name_end[2] == 'T' || name_end[2] == 't');
}

/* A GPU goes on when its process is stopped: it ends its compute, and then spins in the first NCCL kernel, if any. */
static int64_t busy_until_ns(const struct gpu_record *record, int64_t now_ns) {
    if (!is_stopped(record->pid)) return record->usage.running_kernels ? now_ns : 0;
    return record->usage.unfinished_nccl_kernels ? now_ns : record->usage.sleeps_until_ns;
}

static int utilization(const struct gpu_record *record) {
    struct usage usage = record->usage;
    int64_t now_ns = later(monotonic_ns(), usage.counted_until_ns);
    count_usage(&usage, now_ns, busy_until_ns(record, now_ns));
    return (int)((100 * usage.last_period_busy_ns + SAMPLE_PERIOD_NS / 2) / SAMPLE_PERIOD_NS);
}

static void describe(struct gpu *gpu, const struct gpu_record *record) {
    *gpu = (struct gpu){.process_count = record->pid != 0, .pids = {record->pid}};
    gpu->memory_bytes[0] = record->memory_bytes;
    char *end = stpcpy(gpu->uuid, "GPU");
    for (int i = 0; i < 16; i++)
        end += sprintf(end, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", record->uuid[i]);
    snprintf(gpu->bus_id, sizeof gpu->bus_id, "00000000:%02X:00.0", record->pci_bus);
    snprintf(gpu->settings, sizeof gpu->settings,
             " ecc=0 sm_mhz=1000 max_sm_mhz=1000 throttle_reasons=0 utilization=%d",
             record->pid ? utilization(record) : 0);
}

/* Leaves the record empty unless a process has the GPU. That process may be stopped in the middle of a change, so the
 * last attempt stands. */
static void read_record(int file, struct gpu_record *record) {
    struct flock lock = {.l_type = F_WRLCK};
    if (fcntl(file, F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return;
    for (int attempt = 0; attempt < 10; attempt++) {
        uint32_t changes;
        if (pread(file, record, sizeof *record, 0) != sizeof *record) return;
        if (pread(file, &changes, sizeof changes, 0) > 0 && changes == record->changes && changes % 2 == 0) return;
    }
}

bool read_machine(struct host *host) {
    if (!machine_folder()) return false;
    if (own_gpu) {
        host->gpu_count = 1;
        describe(&host->gpus[0], *own_gpu);
        return true;
    }
    for (host->gpu_count = 0; host->gpu_count < MACHINE_GPUS; host->gpu_count++) {
        char path[PATH_MAX];
        gpu_path(path, (int)host->gpu_count);
        struct gpu_record record = {0};
        int file = open(path, O_RDONLY | O_CLOEXEC);
        if (file >= 0) {
            read_record(file, &record);
            close(file);
        } else if (host->gpu_count > 0) { /* A machine has its first GPU before any process takes it. */
            break;
        }
        name_gpu(&record, (int)host->gpu_count);
        describe(&host->gpus[host->gpu_count], &record);
    }
    return true;
}

_Static_assert((int)MACHINE_GPUS <= (int)MAX_GPUS, "a host holds every GPU of a machine");
