/* The proxy has been told how many steps each operation takes, so chunks and slices must be cut exactly as NCCL's own
 * kernels cut them, empty ones included. One step too few or too many hangs the connection. */
#include "collectives.h"

#include <string.h>

#include "fatal.h"
#include "fifo.h"

struct ring {
    const struct communicator *comm;
    const struct channel *channel;
    struct fifo from_previous, to_next;
    size_t element_bytes;
    struct reduction reduction;
    bool reduces;
    unsigned slices_per_chunk;
    char *scratch; /* Holds a whole FIFO, and so any slice. */
    bool aborted;
};

/* What this rank does with one chunk. In a reduction, `input` is folded into what it receives. */
struct hop {
    bool receives, sends;
    const char *input;
    char *output;
    size_t bytes;
};

/* The bytes of a work that fall to one channel. */
struct share {
    size_t begin, end, chunk_bytes;
    size_t all_channels_bytes;
};

static struct ring open_ring(struct communicator *comm, int channel_id, struct function function) {
    enum collective collective = function.collective;
    enum protocol protocol = function.protocol;
    struct channel *channel = &comm->channels[channel_id];
    bool sliced = protocol == PROTOCOL_SIMPLE && collective != BROADCAST && collective != REDUCE;
    unsigned steps_per_slice = sliced ? 2 : 1, steps_per_chunk = sliced ? 4 : 1;
    struct connection *in = &channel->peers[channel->previous_rank]->recv[FOR_COLLECTIVES];
    struct connection *out = &channel->peers[channel->next_rank]->send[FOR_COLLECTIVES];
    return (struct ring){
        .comm = comm,
        .channel = channel,
        .from_previous = fifo_open(comm, in, RECV, protocol, steps_per_slice, steps_per_chunk),
        .to_next = fifo_open(comm, out, SEND, protocol, steps_per_slice, steps_per_chunk),
        .element_bytes = element_bytes(function.type),
        .reduces = collective != ALL_GATHER && collective != BROADCAST,
        .slices_per_chunk = steps_per_chunk / steps_per_slice,
        .scratch = allocate_or_die((size_t)comm->buffer_bytes[protocol]),
    };
}

static size_t slice_bytes(const struct ring *ring, size_t chunk_bytes) {
    if (ring->slices_per_chunk == 1) return chunk_bytes;
    size_t even = round_up(divide_up(chunk_bytes, ring->slices_per_chunk), 16 * ring->element_bytes);
    size_t smallest = ring->to_next.slot_bytes * ring->to_next.steps_per_slice / 32;
    return even > smallest ? even : smallest;
}

static bool await_fifos(struct ring *ring, const struct hop *hop, size_t bytes) {
    for (unsigned polls = 0; !ring->aborted; polls++) {
        bool has_room = !hop->sends || fifo_can_put(&ring->to_next);
        if (has_room && (!hop->receives || fifo_can_take(&ring->from_previous, bytes))) return true;
        ring->aborted = !fifo_pause(ring->comm, polls);
    }
    return false;
}

static void run_hop(struct ring *ring, struct hop hop) {
    size_t at = 0;
    for (unsigned slice = 0; slice < ring->slices_per_chunk; slice++) {
        size_t bytes = min_size(slice_bytes(ring, hop.bytes), hop.bytes - at);
        if (!await_fifos(ring, &hop, bytes)) return;

        bool folds = ring->reduces && hop.input && (hop.receives || ring->reduction.operation == SCALED_SUM);
        const char *result = hop.receives || folds ? ring->scratch : hop.input + at;
        if (hop.receives) fifo_take(&ring->from_previous, ring->scratch, bytes);
        if (folds) reduce(&ring->reduction, ring->scratch, hop.input + at, bytes, !hop.receives, hop.output != NULL);
        if (hop.output) memmove(hop.output + at, result, bytes);
        if (hop.sends) fifo_put(&ring->to_next, result, bytes);
        at += bytes;
    }
}

/* One rank's place, counted from 0, on a chunk's way once round the ring. */
static void pass_along(struct ring *ring, int place, const char *input, char *output, size_t bytes) {
    run_hop(ring, (struct hop){place > 0, place < ring->comm->size - 1, input, output, bytes});
}

static int rank_upstream(const struct ring *ring, int hops) {
    return ring->channel->ranks_from_self[(ring->comm->size - hops) % ring->comm->size];
}

static int hops_from(const struct ring *ring, int rank) {
    int hops = 0;
    while (rank_upstream(ring, hops) != rank) hops++;
    return hops;
}

/* Each round takes one chunk a rank. A chunk goes round once to be summed, and on again to be handed out. */
static void all_reduce(struct ring *ring, const struct collective_work *work, struct share share) {
    int size = ring->comm->size, last_hop = 2 * size - 2;
    for (size_t round = share.begin; round < share.end; round += size * share.chunk_bytes) {
        size_t chunk_bytes = min_size(share.chunk_bytes, round_up(divide_up(share.end - round, size), 16));
        for (int hop = 0; hop <= last_hop; hop++) {
            int chunk = (ring->channel->ring_position + 2 * size - 1 - hop) % size;
            size_t at = min_size(round + chunk * chunk_bytes, share.end);
            run_hop(ring, (struct hop){
                .receives = hop > 0,
                .sends = hop < last_hop,
                .input = hop < size ? work->input + at : NULL,
                .output = hop >= size - 1 ? work->output + at : NULL,
                .bytes = min_size(chunk_bytes, share.end - at),
            });
        }
    }
}

static void all_gather_chunk(struct ring *ring, const char *input, char *output, size_t bytes, size_t rank_stride) {
    for (int place = 0; place < ring->comm->size; place++)
        pass_along(ring, place, place == 0 ? input : NULL, output + rank_upstream(ring, place) * rank_stride, bytes);
}

static void reduce_scatter_chunk(struct ring *ring, const char *input, char *output, size_t bytes, size_t rank_stride) {
    for (int place = 0; place < ring->comm->size; place++) {
        int owner = rank_upstream(ring, place + 1);
        pass_along(ring, place, input + owner * rank_stride, owner == ring->comm->rank ? output : NULL, bytes);
    }
}

static void broadcast_chunk(struct ring *ring, const char *input, char *output, size_t bytes, int hops_from_root) {
    pass_along(ring, hops_from_root, hops_from_root == 0 ? input : NULL, output, bytes);
}

/* The sum starts just after the root and ends at it. */
static void reduce_chunk(struct ring *ring, const char *input, char *output, size_t bytes, int hops_from_root) {
    int size = ring->comm->size;
    pass_along(ring, (hops_from_root + size - 1) % size, input, hops_from_root == 0 ? output : NULL, bytes);
}

static struct share share_of(const struct collective_work *work, int channel_id, enum protocol protocol,
                             size_t element_bytes) {
    size_t grain = protocol == PROTOCOL_LL ? LL_GRAIN_BYTES : SIMPLE_GRAIN_BYTES;
    struct share share = {0};
    for (int id = work->first_channel; id <= work->last_channel; id++) {
        bool first = id == work->first_channel, last = id == work->last_channel;
        size_t elements = first ? work->first_elements : last ? work->last_elements : work->middle_elements;
        size_t grains = first ? work->first_chunk_grains : last ? work->last_chunk_grains : work->middle_chunk_grains;
        if (id == channel_id) {
            share.begin = share.all_channels_bytes;
            share.end = share.begin + elements * element_bytes;
            share.chunk_bytes = grains * grain;
        }
        share.all_channels_bytes += elements * element_bytes;
    }
    return share;
}

static void run_by_chunk(struct ring *ring, enum collective collective, const struct collective_work *work,
                         struct share share) {
    for (size_t at = share.begin; at < share.end; at += share.chunk_bytes) {
        const char *input = work->input + at;
        char *output = work->output + at;
        size_t bytes = min_size(share.chunk_bytes, share.end - at);
        if (collective == ALL_GATHER)
            all_gather_chunk(ring, input, output, bytes, share.all_channels_bytes);
        else if (collective == REDUCE_SCATTER)
            reduce_scatter_chunk(ring, input, output, bytes, share.all_channels_bytes);
        else if (collective == BROADCAST)
            broadcast_chunk(ring, input, output, bytes, hops_from(ring, work->root));
        else
            reduce_chunk(ring, input, output, bytes, hops_from(ring, work->root));
    }
}

void run_collective(struct communicator *comm, int channel_id, struct function function,
                    const struct collective_work *work) {
    struct ring ring = open_ring(comm, channel_id, function);
    if (ring.reduces)
        ring.reduction = reduction_of(function.operation, function.type, work->scalar, work->scalar_is_address);
    struct share share = share_of(work, channel_id, function.protocol, ring.element_bytes);
    if (function.collective == ALL_REDUCE)
        all_reduce(&ring, work, share);
    else
        run_by_chunk(&ring, function.collective, work, share);
    free(ring.scratch);
}

/* The Broadcasts share one FIFO and take turns in it, a chunk at a time. */
void run_multi_root_broadcast(struct communicator *comm, int channel_id, enum protocol protocol,
                              const struct multi_root_work *works, size_t work_count) {
    struct ring ring = open_ring(comm, channel_id, (struct function){BROADCAST, protocol, SUM, INT8});
    bool any_left = true;
    for (size_t turn = 0; any_left; turn++) {
        any_left = false;
        for (const struct multi_root_work *work = works; work < works + work_count; work++) {
            size_t at = turn * work->chunk_bytes;
            if (at >= work->bytes) continue;
            size_t bytes = min_size(work->chunk_bytes, work->bytes - at);
            broadcast_chunk(&ring, work->input + at, work->output + at, bytes, work->hops_from_root);
            any_left = true;
        }
    }
    free(ring.scratch);
}
