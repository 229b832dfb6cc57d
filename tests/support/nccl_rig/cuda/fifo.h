/* The kernel's end of a FIFO whose other end is NCCL's proxy thread. Only fifo_pause blocks. */
#pragma once

#include <stdbool.h>

#include "nccl_layout.h"

struct fifo {
    struct connection *connection;
    enum protocol protocol;
    size_t slot_bytes;
    unsigned steps_per_slice;
};

/* A slice is what one put or take moves. The proxy starts each operation on a multiple of steps_per_chunk. */
struct fifo fifo_open(const struct communicator *comm, struct connection *connection, enum direction direction,
                      enum protocol protocol, unsigned steps_per_slice, unsigned steps_per_chunk);

bool fifo_can_put(const struct fifo *fifo);
void fifo_put(const struct fifo *fifo, const char *source, size_t bytes);
bool fifo_can_take(const struct fifo *fifo, size_t bytes);
void fifo_take(const struct fifo *fifo, char *destination, size_t bytes);

/* Gives up the CPU, for longer the more polls in a row found nothing. False once the communicator is aborted. */
bool fifo_pause(const struct communicator *comm, unsigned idle_polls);

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t divide_up(size_t value, size_t divisor) { return (value + divisor - 1) / divisor; }
static inline size_t round_up(size_t value, size_t unit) { return divide_up(value, unit) * unit; }
