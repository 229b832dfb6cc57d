/* Event sets, which deliver the Xids that come after a GPU was registered. A set is for one thread at a time. */
#include <stdlib.h>
#include <unistd.h>

#include "state.h"

enum { XID_EVENT = 8 };

struct event_set {
    bool registered[MAX_GPUS];
    unsigned xids_passed[MAX_GPUS];
};

/* nvmlEventData_t */
struct event {
    handle device;
    uint64_t type, data;
    unsigned gpu_instance, compute_instance;
};
_Static_assert(sizeof(struct event) == 32, "nvmlEventData_t");

static bool find_xid(const struct gpu *gpu, unsigned place, uint64_t *xid) {
    const char *text = setting(gpu, "xids");
    while (text && *text >= '0' && *text <= '9') {
        char *end;
        *xid = strtoull(text, &end, 10);
        if (place-- == 0) return true;
        text = *end == ',' ? end + 1 : NULL;
    }
    return false;
}

int nvmlDeviceGetSupportedEventTypes(handle device, uint64_t *types) {
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status == SUCCESS) *types = number(&gpu, "event_types", XID_EVENT);
    return status;
}

int nvmlEventSetCreate(struct event_set **set) { return (*set = calloc(1, sizeof **set)) ? SUCCESS : MEMORY; }

int nvmlEventSetFree(struct event_set *set) {
    free(set);
    return SUCCESS;
}

int nvmlDeviceRegisterEvents(handle device, uint64_t types, struct event_set *set) {
    struct gpu gpu;
    int status = enter_gpu(__func__, device, &gpu);
    if (status != SUCCESS) return status;
    if (types & ~number(&gpu, "event_types", XID_EVENT)) return NOT_SUPPORTED;
    set->registered[device - 1] = types & XID_EVENT;
    for (uint64_t xid; find_xid(&gpu, set->xids_passed[device - 1], &xid);) set->xids_passed[device - 1]++;
    return SUCCESS;
}

/* With no event to deliver, it fails at once while any GPU is lost, in the set or not, as NVML's manual allows. */
static int take_event(struct event_set *set, struct event *event) {
    struct host host;
    int status = read_host(&host);
    if (status != SUCCESS) return status;
    status = TIMEOUT;
    for (unsigned i = 0; i < host.gpu_count; i++) {
        uint64_t xid;
        if (set->registered[i] && find_xid(&host.gpus[i], set->xids_passed[i], &xid)) {
            set->xids_passed[i]++;
            *event = (struct event){i + 1, XID_EVENT, xid, UINT32_MAX, UINT32_MAX};
            return SUCCESS;
        }
        if (number(&host.gpus[i], "lost", 0)) status = GPU_IS_LOST;
    }
    return status;
}

int nvmlEventSetWait_v2(struct event_set *set, struct event *event, unsigned timeout_ms) {
    for (unsigned waited_ms = 0;; waited_ms += POLL_MS) {
        int status = take_event(set, event);
        if (status != TIMEOUT || waited_ms >= timeout_ms) return status;
        usleep(POLL_MS * 1000);
    }
}
