#include "fifo.h"

#include <string.h>
#include <time.h>

#include "polite.h"

/* The longest pause bounds both what a hung kernel costs in CPU and what waking adds to a KernelCh duration. */
enum { SHORTEST_PAUSE_NS = 10 * 1000, LONGEST_PAUSE_NS = 1000 * 1000 };

enum { LL_HALF_BYTES = 4, LL_PAYLOAD_BYTES = 8 };

struct fifo fifo_open(const struct communicator *comm, struct connection *connection, enum direction direction,
                      enum protocol protocol, unsigned steps_per_slice, unsigned steps_per_chunk) {
    if (protocol == PROTOCOL_LL)
        return (struct fifo){connection, protocol, (size_t)comm->buffer_bytes[PROTOCOL_LL] / FIFO_SLOTS, 1};

    connection->step = round_up(connection->step, steps_per_chunk);
    /* The proxy would wait for ever for the skipped slots. */
    if (direction == RECV) *connection->consumed = connection->step;
    return (struct fifo){connection, protocol, (size_t)connection->simple_slot_bytes, steps_per_slice};
}

/* Valid only once the slot is ready: for shared buffers the proxy picks its place at the last moment. */
static void *current_slot(const struct fifo *fifo) {
    const struct connection *connection = fifo->connection;
    size_t index = connection->step % FIFO_SLOTS;
    char *buffer = connection->buffer[fifo->protocol];
    if (fifo->protocol == PROTOCOL_SIMPLE && connection->slots[index].placement == SLOT_AT_OFFSET)
        return buffer + connection->slots[index].offset;
    return buffer + index * fifo->slot_bytes;
}

/* Wraps after 2^32 steps, which no test reaches, so stale flags are never cleaned. */
static uint32_t ll_flag(const struct fifo *fifo) { return (uint32_t)(fifo->connection->step + 1); }

bool fifo_can_put(const struct fifo *fifo) {
    /* Do not rearrange: with shared buffers `consumed` starts at minus FIFO_SLOTS, and the sum must wrap to zero. */
    return *fifo->connection->consumed + FIFO_SLOTS >= fifo->connection->step + fifo->steps_per_slice;
}

/* Returns the bytes on the wire. */
static size_t pack_ll(struct ll_line *lines, uint32_t flag, const char *source, size_t bytes) {
    size_t line_count = divide_up(bytes, LL_PAYLOAD_BYTES);
    for (size_t half = 0; half < 2 * line_count; half++) {
        size_t at = half * LL_HALF_BYTES;
        uint32_t payload = 0;
        if (at < bytes) memcpy(&payload, source + at, min_size(LL_HALF_BYTES, bytes - at));
        lines[half / 2].half[half % 2].payload = payload;
        atomic_store_explicit(&lines[half / 2].half[half % 2].flag, flag, memory_order_release);
    }
    return line_count * sizeof *lines;
}

void fifo_put(const struct fifo *fifo, const char *source, size_t bytes) {
    struct connection *connection = fifo->connection;
    struct slot_info *info = &connection->slots[connection->step % FIFO_SLOTS];
    if (fifo->protocol == PROTOCOL_LL) {
        info->wire_bytes = (int64_t)pack_ll(current_slot(fifo), ll_flag(fifo), source, bytes);
    } else {
        memcpy(current_slot(fifo), source, bytes);
        info->wire_bytes = (int64_t)bytes;
        *connection->produced = connection->step + fifo->steps_per_slice;
    }
    connection->step += fifo->steps_per_slice;
    polite_note_progress();
}

bool fifo_can_take(const struct fifo *fifo, size_t bytes) {
    if (fifo->protocol == PROTOCOL_SIMPLE)
        return *fifo->connection->produced >= fifo->connection->step + fifo->steps_per_slice;

    /* Backwards, so that a slice that is still arriving fails at the first look. */
    const struct ll_line *lines = current_slot(fifo);
    uint32_t flag = ll_flag(fifo);
    for (size_t line = divide_up(bytes, LL_PAYLOAD_BYTES); line-- > 0;)
        if (lines[line].half[0].flag != flag || lines[line].half[1].flag != flag) return false;
    return true;
}

static void unpack_ll(const struct ll_line *lines, char *destination, size_t bytes) {
    for (size_t at = 0, half = 0; at < bytes; at += LL_HALF_BYTES, half++)
        memcpy(destination + at, &lines[half / 2].half[half % 2].payload, min_size(LL_HALF_BYTES, bytes - at));
}

void fifo_take(const struct fifo *fifo, char *destination, size_t bytes) {
    if (fifo->protocol == PROTOCOL_LL)
        unpack_ll(current_slot(fifo), destination, bytes);
    else
        memcpy(destination, current_slot(fifo), bytes);
    fifo->connection->step += fifo->steps_per_slice;
    *fifo->connection->consumed = fifo->connection->step;
    polite_note_progress();
}

bool fifo_pause(const struct communicator *comm, unsigned idle_polls) {
    if (*comm->abort_flag) return false;
    /* Sleeps and never yields: NCCL's proxy threads spin, and a yield can hand them a whole time slice. */
    struct timespec pause = {.tv_nsec = (long)min_size((idle_polls + 1ul) * SHORTEST_PAUSE_NS, LONGEST_PAUSE_NS)};
    nanosleep(&pause, NULL);
    return true;
}
