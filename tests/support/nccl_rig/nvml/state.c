#include "state.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "machine.h"

static const char SPACE[] = " \t\r\n";

static const char *state_path(void) {
    const char *path = getenv("NVML_STANDIN_STATE");
    return path && *path ? path : NULL;
}

static bool add_process(const char *word, struct gpu *gpu) {
    if (gpu->process_count == MAX_PROCESSES) return false;
    char *end;
    gpu->pids[gpu->process_count] = strtoul(word, &end, 10);
    /* All ones means "not available". */
    gpu->memory_bytes[gpu->process_count++] = *end == '/' ? strtoull(end + 1, &end, 10) : UINT64_MAX;
    return *end == '\0';
}

static bool add_setting(const char *word, struct gpu *gpu) {
    size_t used = strlen(gpu->settings), room = sizeof gpu->settings - used;
    return (size_t)snprintf(gpu->settings + used, room, " %s", word) < room;
}

static bool parse_line(char *line, struct host *host) {
    char *rest, *word = strtok_r(line, SPACE, &rest);
    if (!word) return true;
    struct gpu *gpu = &host->driver;
    if (strcmp(word, "driver") != 0) {
        const char *bus_id = strtok_r(NULL, SPACE, &rest);
        if (!bus_id || host->gpu_count == MAX_GPUS) return false;
        gpu = &host->gpus[host->gpu_count++];
        *gpu = (struct gpu){0};
        snprintf(gpu->uuid, sizeof gpu->uuid, "%s", word);
        snprintf(gpu->bus_id, sizeof gpu->bus_id, "%s", bus_id);
    }
    while ((word = strtok_r(NULL, SPACE, &rest)))
        if (!(strchr(word, '=') ? add_setting(word, gpu) : add_process(word, gpu))) return false;
    return true;
}

int read_host(struct host *host) {
    host->driver = (struct gpu){0};
    if (!state_path()) {
        if (read_machine(host)) return SUCCESS;
        host->gpu_count = 1;
        host->gpus[0] = (struct gpu){.uuid = "GPU-00000000-0000-0000-0000-000000000000"};
        return SUCCESS;
    }
    FILE *file = fopen(state_path(), "re");
    if (!file) return DRIVER_NOT_LOADED;

    int status = SUCCESS;
    char *line = NULL;
    size_t capacity = 0;
    host->gpu_count = 0;
    while (status == SUCCESS && getline(&line, &capacity, file) >= 0)
        if (!parse_line(line, host)) status = UNKNOWN;
    free(line);
    fclose(file);
    return status;
}

const char *setting(const struct gpu *gpu, const char *name) {
    char key[128];
    int length = snprintf(key, sizeof key, " %s=", name);
    const char *found = strstr(gpu->settings, key);
    return found ? found + length : NULL;
}

uint64_t number(const struct gpu *gpu, const char *name, uint64_t otherwise) {
    const char *value = setting(gpu, name);
    return value ? strtoull(value, NULL, 10) : otherwise;
}

static bool is_word(const char *value, const char *word) {
    return value && strcspn(value, SPACE) == strlen(word) && strncmp(value, word, strlen(word)) == 0;
}

static bool blocks(const struct gpu *gpu, const char *function) {
    return is_word(setting(gpu, "block"), "all") || is_word(setting(gpu, "block"), function);
}

static void note_call(const char *function, handle device) {
    if (!state_path()) return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.calls", state_path());
    int calls = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (calls < 0) return;
    dprintf(calls, "%u %s\n", (unsigned)device - 1, function);
    close(calls);
}

int enter_driver(const char *function, struct host *host) {
    int status;
    while ((status = read_host(host)) == SUCCESS && blocks(&host->driver, function)) usleep(POLL_MS * 1000);
    return status == SUCCESS ? (int)number(&host->driver, function, SUCCESS) : status;
}

static int read_gpu(handle device, struct gpu *gpu) {
    struct host host;
    int status = read_host(&host);
    if (status != SUCCESS) return status;
    if (device > host.gpu_count) return GPU_IS_LOST;
    *gpu = host.gpus[device - 1];
    return SUCCESS;
}

int enter_gpu(const char *function, handle device, struct gpu *gpu) {
    if (device == 0) return INVALID_ARGUMENT;
    int status = read_gpu(device, gpu);
    note_call(function, device);
    for (; status == SUCCESS && blocks(gpu, function); status = read_gpu(device, gpu)) usleep(POLL_MS * 1000);
    if (status != SUCCESS) return status;
    return number(gpu, "lost", 0) ? GPU_IS_LOST : (int)number(gpu, function, SUCCESS);
}
