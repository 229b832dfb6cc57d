/* Keeps NCCL's spinning threads from starving the others, where there are fewer cores than threads. */
#pragma once

#include <sys/types.h>

#include "api.h"

/* NCCL's calling thread and its proxy service thread spin on recv while they wait for each other. Each exchange would
 * burn a time slice, and with KernelCh on, a communicator's first operation makes 256 of them: seconds in all. */
ssize_t polite_recv(int socket, void *buffer, size_t capacity, int flags);

/* From now on, NCCL's threads sleep where they would yield: for longer, the longer no data has moved. */
EXPORTED void polite_sleep_when_idle(void *libnccl);

void polite_note_progress(void);
