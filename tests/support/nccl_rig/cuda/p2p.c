#include "p2p.h"

#include <string.h>

#include "fatal.h"
#include "fifo.h"

struct transfer {
    struct fifo fifo;
    enum direction direction;
    char *cursor;
    size_t bytes_left, chunk_bytes;
    bool finished; /* Not the same as no bytes left: an empty message still takes a step. */
};

/* Five bits of exponent and three of mantissa, with an implied leading one unless the exponent is zero. */
static size_t unpack_size(uint8_t packed) {
    size_t exponent = packed / 8, mantissa = packed % 8;
    return exponent == 0 ? mantissa : (8 + mantissa) << (exponent - 1);
}

/* Before 2.28 a message's parts are spread over the channels, whose count is a power of two, in bit-reversed order. */
static size_t part_on(const struct p2p_work *work, int channel_id) {
    size_t distance = (size_t)(channel_id + work->channel_count - work->first_channel) % work->channel_count;
    if (NCCL_MINOR >= 28) return distance;
    size_t reversed = 0;
    for (size_t bit = 1; bit < work->channel_count; bit *= 2) reversed = reversed * 2 + !!(distance & bit);
    return reversed;
}

/* False if this channel carries no part of the message. */
static bool find_part(const struct p2p_work *work, enum direction direction, int channel_id, size_t *begin,
                      size_t *bytes) {
    size_t part = part_on(work, channel_id);
    if (part >= work->parts[direction]) return false;
    size_t total = work->bytes[direction];
    size_t part_bytes = round_up(divide_up(total, work->parts[direction]), P2P_PART_ALIGNMENT_BYTES);
    *begin = min_size(part * part_bytes, total);
    *bytes = min_size(part_bytes, total - *begin);
    return true;
}

static struct fifo open_fifo(struct communicator *comm, int channel_id, const struct p2p_work *work,
                             enum direction direction) {
    struct peer *peer = comm->channels[channel_id].peers[work->peer[direction]];
    struct connection *connection = direction == SEND ? &peer->send[FOR_P2P] : &peer->recv[FOR_P2P];
    bool is_ll = direction == SEND ? work->send_is_ll : work->recv_is_ll;
    return fifo_open(comm, connection, direction, is_ll ? PROTOCOL_LL : PROTOCOL_SIMPLE, 1, 1);
}

/* Moves one chunk if the FIFO allows it. */
static bool advance(struct transfer *transfer) {
    size_t bytes = min_size(transfer->chunk_bytes, transfer->bytes_left);
    if (transfer->direction == SEND) {
        if (!fifo_can_put(&transfer->fifo)) return false;
        fifo_put(&transfer->fifo, transfer->cursor, bytes);
    } else {
        if (!fifo_can_take(&transfer->fifo, bytes)) return false;
        fifo_take(&transfer->fifo, transfer->cursor, bytes);
    }
    transfer->cursor += bytes;
    transfer->bytes_left -= bytes;
    transfer->finished = transfer->bytes_left == 0;
    return true;
}

/* Two ranks that each finished a send before starting to receive would deadlock, so all transfers advance together. */
static void finish_all(const struct communicator *comm, struct transfer *transfers, size_t count) {
    size_t unfinished = count;
    unsigned idle_polls = 0;
    while (unfinished > 0) {
        bool moved = false;
        for (struct transfer *transfer = transfers; transfer < transfers + count; transfer++) {
            if (transfer->finished || !advance(transfer)) continue;
            moved = true;
            unfinished -= transfer->finished;
        }
        if (moved)
            idle_polls = 0;
        else if (!fifo_pause(comm, idle_polls++))
            return;
    }
}

void run_p2p(struct communicator *comm, int channel_id, const struct p2p_work *works, size_t work_count) {
    if (work_count > P2P_WORKS_PER_BATCH) FATAL("%zu sends and receives in one batch", work_count);
    struct transfer transfers[2 * P2P_WORKS_PER_BATCH];
    size_t count = 0, begin, bytes;
    for (const struct p2p_work *work = works; work < works + work_count; work++) {
        if (work->peer[SEND] == comm->rank) {
            if (find_part(work, SEND, channel_id, &begin, &bytes))
                memmove(work->address[RECV] + begin, work->address[SEND] + begin, bytes);
            continue;
        }
        for (enum direction direction = SEND; direction <= RECV; direction++) {
            if (!find_part(work, direction, channel_id, &begin, &bytes)) continue;
            transfers[count++] = (struct transfer){
                .fifo = open_fifo(comm, channel_id, work, direction),
                .direction = direction,
                .cursor = work->address[direction] + begin,
                .bytes_left = bytes,
                .chunk_bytes = unpack_size(work->packed_chunk_bytes[direction]),
            };
        }
    }
    finish_all(comm, transfers, count);
}
