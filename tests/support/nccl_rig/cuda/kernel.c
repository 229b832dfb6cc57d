#include "kernel.h"

#include <pthread.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

#include "collectives.h"
#include "fatal.h"
#include "p2p.h"

/* The shared memory that NCCL sets aside for a batch on compute capability 8.0. */
enum { BATCH_BYTES = 8192 };

/* Works that run under one pair of timestamps. */
struct works {
    enum work_kind kind;
    int function_id;
    size_t count;
    union {
        char bytes[BATCH_BYTES];
        struct collective_work collective[BATCH_BYTES / sizeof(struct collective_work)];
        struct multi_root_work multi_root[BATCH_BYTES / sizeof(struct multi_root_work)];
        struct p2p_work p2p[BATCH_BYTES / sizeof(struct p2p_work)];
    };
};

struct block {
    const struct kernel_arguments *arguments;
    const struct batch *first_batch;
    int channel_id;
    pthread_t thread;
};

static const int32_t *function_id_by_row;
static int64_t gpu_minus_monotonic_ns;

static int64_t read_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

void kernel_configure(const int32_t *function_ids, int64_t gpu_clock_offset_ns) {
    function_id_by_row = function_ids;
    /* Like a GPU's timer, this resembles Unix time but does not follow it when it is stepped. */
    gpu_minus_monotonic_ns = read_clock_ns(CLOCK_REALTIME) - read_clock_ns(CLOCK_MONOTONIC) + gpu_clock_offset_ns;
}

static size_t work_bytes(enum work_kind kind) {
    switch (kind) {
    case WORK_P2P: return sizeof(struct p2p_work);
    case WORK_COLLECTIVE: return sizeof(struct collective_work);
    case WORK_MULTI_ROOT: return sizeof(struct multi_root_work);
    }
    FATAL("registered buffers are not supported (work kind %d)", kind);
}

/* Byte by byte, because a work can straddle the end of the circular work queue. */
static void copy_work(char *destination, const struct kernel_arguments *arguments, uint32_t offset, size_t bytes) {
    bool is_inline = arguments->works_location == WORKS_IN_ARGUMENTS;
    const char *base = is_inline ? (const char *)arguments : arguments->work_queue;
    for (size_t i = 0; i < bytes; i++) destination[i] = base[(offset + i) & arguments->work_queue_mask];
}

/* Loads `batch` and those that continue it. Returns the channel's next batch, or null after its last. */
static const struct batch *load_works(struct works *works, const struct kernel_arguments *arguments,
                                      const struct batch *batch) {
    works->kind = batch->work_kind;
    works->function_id = batch->function_id;
    works->count = 0;
    size_t bytes = work_bytes(works->kind);
    for (;; batch += batch->distance_to_next) {
        for (unsigned bit = 0; bit < 64; bit++) {
            if (!(batch->works_mask >> bit & 1)) continue;
            if ((works->count + 1) * bytes > BATCH_BYTES) FATAL("a batch is longer than %d bytes", BATCH_BYTES);
            copy_work(works->bytes + works->count++ * bytes, arguments, batch->works_offset + bit * bytes, bytes);
        }
        if (!batch->continues_in_next) return batch->distance_to_next ? batch + batch->distance_to_next : NULL;
    }
}

static bool is_profiled(const struct works *works, size_t index) {
    if (works->kind == WORK_P2P) return works->p2p[index].profiled;
    return works->kind == WORK_COLLECTIVE && works->collective[index].profiled;
}

static void stamp(struct stamp_ring *ring, const struct works *works, uint64_t works_done) {
    for (size_t index = 0; index < works->count; index++) {
        if (!is_profiled(works, index)) continue;
        uint64_t number = works_done + index + 1;
        struct stamp *slot = &ring->slot[number % STAMP_SLOTS];
        /* The proxy reads the time as soon as it sees the number. */
        slot->gpu_time_ns = (uint64_t)(read_clock_ns(CLOCK_MONOTONIC) + gpu_minus_monotonic_ns);
        slot->work_number = number;
    }
}

static bool is_function(const struct works *works, int row, enum protocol *protocol) {
    *protocol = works->function_id == function_id_by_row[row + PROTOCOL_LL] ? PROTOCOL_LL : PROTOCOL_SIMPLE;
    return works->function_id == function_id_by_row[row + *protocol];
}

static struct function find_function(const struct works *works) {
    static const struct {
        int first, distance;
    } ROWS[] = {
        [ALL_REDUCE] = {ROW_ALL_REDUCE, ALL_REDUCE_ROW_DISTANCE},
        [ALL_GATHER] = {ROW_ALL_GATHER, 0},
        [REDUCE_SCATTER] = {ROW_REDUCE_SCATTER, REDUCE_SCATTER_ROW_DISTANCE},
        [BROADCAST] = {ROW_BROADCAST, 0},
        [REDUCE] = {ROW_REDUCE, REDUCE_ROW_DISTANCE},
    };
    struct function function;
    for (function.operation = 0; function.operation < OPERATIONS; function.operation++)
        for (function.type = 0; function.type < ELEMENT_TYPES; function.type++)
            for (function.collective = 0; function.collective < sizeof ROWS / sizeof *ROWS; function.collective++) {
                int variant = (int)(function.operation * TYPES_IN_ROWS + function.type);
                int row = ROWS[function.collective].first + variant * ROWS[function.collective].distance;
                if (is_function(works, row, &function.protocol)) return function;
            }
    FATAL("no CPU kernel for NCCL function %d: use NCCL_ALGO=Ring, NCCL_PROTO=LL or Simple, and no 8-bit floats",
          works->function_id);
}

static void run_works(struct communicator *comm, int channel_id, const struct works *works) {
    enum protocol protocol;
    if (works->kind == WORK_P2P) {
        run_p2p(comm, channel_id, works->p2p, works->count);
        return;
    }
    if (works->kind == WORK_MULTI_ROOT && is_function(works, ROW_MULTI_ROOT, &protocol)) {
        run_multi_root_broadcast(comm, channel_id, protocol, works->multi_root, works->count);
        return;
    }
    struct function function = find_function(works);
    for (size_t index = 0; index < works->count; index++)
        run_collective(comm, channel_id, function, &works->collective[index]);
}

/* Two things that mislead a profiler are kept as they are on a GPU: an aborted batch is stamped as completed, and works
 * are counted whether or not the host counted them. This follows the source of 2.27 to 2.30. The kernels of 2.31 are
 * taken to count in the same way, unchecked, and the phase timestamps that they add are not written. */
static void *run_block(void *argument) {
    const struct block *block = argument;
    struct communicator *comm = block->arguments->comm;
    struct channel *channel = &comm->channels[block->channel_id];
    const struct batch *batch = block->first_batch;
    struct works works;
    do {
        batch = load_works(&works, block->arguments, batch);
        stamp(&comm->started[block->channel_id], &works, channel->works_done);
        run_works(comm, block->channel_id, &works);
        stamp(&comm->completed[block->channel_id], &works, channel->works_done);
        channel->works_done += works.count;
    } while (batch && !*comm->abort_flag);
    return NULL;
}

void kernel_run(void *raw_arguments) {
    if (!HAS_KERNELS) return;
    const struct kernel_arguments *arguments = raw_arguments;
    struct block blocks[MAX_CHANNELS];
    int count = 0;
    for (int channel_id = 0; channel_id < MAX_CHANNELS; channel_id++) {
        if (!(arguments->channel_mask >> channel_id & 1)) continue;
        blocks[count] = (struct block){arguments, &arguments->batches[count], channel_id, 0};
        count++;
    }
    for (int i = 1; i < count; i++) {
        int error = pthread_create(&blocks[i].thread, NULL, run_block, &blocks[i]);
        if (error) FATAL("cannot start a channel's thread: %s", strerror(error));
    }
    if (count > 0) run_block(&blocks[0]);
    for (int i = 1; i < count; i++) pthread_join(blocks[i].thread, NULL);
}
