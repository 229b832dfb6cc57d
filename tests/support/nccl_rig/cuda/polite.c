#include "polite.h"

#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "../gpu_record.h"
#include "imports.h"

/* A pause is this share of the time since data last moved, so it adds little to a wait. */
enum { PAUSE_DIVISOR = 8, SHORTEST_PAUSE_NS = 20 * 1000, LONGEST_PAUSE_NS = 1000 * 1000 };

static _Atomic uint64_t progress;
static int (*give_way)(void) = sched_yield;

void polite_note_progress(void) { progress++; }

static int sleep_briefly(void) {
    static _Thread_local uint64_t seen_progress;
    static _Thread_local int64_t idle_since_ns, woke_ns;
    int64_t now_ns = monotonic_ns();
    /* A thread that has been away is in a new wait. */
    if (seen_progress != progress || now_ns - woke_ns > 10 * LONGEST_PAUSE_NS) idle_since_ns = now_ns;
    seen_progress = progress;
    int64_t pause_ns = earlier(SHORTEST_PAUSE_NS + (now_ns - idle_since_ns) / PAUSE_DIVISOR, LONGEST_PAUSE_NS);
    nanosleep(&(struct timespec){.tv_nsec = pause_ns}, NULL);
    woke_ns = monotonic_ns();
    return 0;
}

void polite_sleep_when_idle(void *libnccl) {
    give_way = sleep_briefly;
    redirect_import(libnccl, "sched_yield", sleep_briefly);
}

/* NCCL names its threads only under NCCL_SET_THREAD_NAME=1. */
static bool is_progress_thread(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return strstr(name, "NCCL Progress") == name;
}

/* The progress thread polls many sockets in turn, and giving way at each would stretch the steps that it reports. */
ssize_t polite_recv(int socket, void *buffer, size_t capacity, int flags) {
    ssize_t received = recv(socket, buffer, capacity, flags);
    if (received > 0) polite_note_progress();
    if (received < 0 && errno == EAGAIN && !is_progress_thread()) {
        give_way();
        errno = EAGAIN;
    }
    return received;
}
