/* NCCL's calling thread and its proxy service thread spin on recv while they wait for each other. With fewer cores than
 * threads each exchange burns a time slice, and with KernelCh on, a communicator's first operation makes 256 of them:
 * seconds in all. */
#pragma once

#include <errno.h>
#include <sched.h>
#include <stdbool.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>

/* NCCL names its threads only under NCCL_SET_THREAD_NAME=1. */
static inline bool is_progress_thread(void) {
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return strstr(name, "NCCL Progress") == name;
}

/* The progress thread polls many sockets in turn, and yielding at each would stretch the steps that it reports. */
static inline ssize_t polite_recv(int socket, void *buffer, size_t capacity, int flags) {
    ssize_t received = recv(socket, buffer, capacity, flags);
    if (received < 0 && errno == EAGAIN && !is_progress_thread()) sched_yield();
    return received;
}
