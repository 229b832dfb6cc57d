/* The private structures that NCCL hands to its kernels, reduced to the fields that the CPU kernel uses.
 *
 * They change between releases, so the build sets NCCL_MINOR: 30 for NCCL 2.30. The asserted numbers come from the DWARF
 * of each wheel in KERNEL_VERSIONS (__init__.py), for example:
 *     gdb -batch -ex 'ptype/o struct ncclConnInfo' libnccl.so.2
 */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define ASSERT_SIZE(type, bytes) _Static_assert(sizeof(struct type) == (bytes), "size of " #type)
#define ASSERT_OFFSET(type, field, bytes) _Static_assert(offsetof(struct type, field) == (bytes), #type "." #field)

#define SINCE(minor, now, before) (NCCL_MINOR >= (minor) ? (now) : (before))

enum { MAX_CHANNELS = 64, FIFO_SLOTS = 8, STAMP_SLOTS = 64 };
enum protocol { PROTOCOL_LL = 0, PROTOCOL_SIMPLE = 2, PROTOCOL_COUNT = 3 };

/* ncclLLFifoLine: eight payload bytes. A half is valid once its flag equals the step number plus one. */
struct ll_line {
    struct {
        uint32_t payload;
        _Atomic uint32_t flag;
    } half[2];
};
ASSERT_SIZE(ll_line, 16);

/* ncclConnFifo: what the kernel and the proxy tell each other about one slot. */
enum { SLOT_AT_OFFSET = 1 };
struct slot_info {
    int32_t placement;
#if NCCL_MINOR >= 31
    int64_t offset;
#else
    int32_t offset;
#endif
    _Atomic int64_t wire_bytes;
    char unused[8];
};
ASSERT_OFFSET(slot_info, wire_bytes, SINCE(31, 16, 8));
ASSERT_SIZE(slot_info, SINCE(31, 32, 24));

/* ncclConnInfo: one direction of one connection. */
struct connection {
    char *buffer[PROTOCOL_COUNT];
    char unused_0[24];
    _Atomic uint64_t *produced;
    _Atomic uint64_t *consumed;
    char unused_1[8];
    int32_t simple_slot_bytes;
    char unused_2[20];
    struct slot_info *slots;
    uint64_t step;
    char unused_3[40];
};
ASSERT_OFFSET(connection, produced, 48);
ASSERT_OFFSET(connection, consumed, 56);
ASSERT_OFFSET(connection, simple_slot_bytes, 72);
ASSERT_OFFSET(connection, slots, 96);
ASSERT_OFFSET(connection, step, 104);
ASSERT_SIZE(connection, 152);

/* ncclDevChannelPeer */
enum { FOR_COLLECTIVES = 0, FOR_P2P = 1 };
struct peer {
    struct connection send[2];
    struct connection recv[2];
};
ASSERT_SIZE(peer, 608);

/* ncclDevChannel, with its ncclRing inline. */
struct channel {
    struct peer **peers;
    int32_t previous_rank;
    int32_t next_rank;
    const int32_t *ranks_from_self; /* Ring order, starting with this rank. */
    char unused_0[SINCE(29, 8, 0)];
    int32_t ring_position;
    char unused_1[324];
    uint64_t works_done;
    char unused_2[SINCE(29, 0, 8)];
};
ASSERT_OFFSET(channel, ranks_from_self, 16);
ASSERT_OFFSET(channel, ring_position, SINCE(29, 32, 24));
ASSERT_OFFSET(channel, works_done, SINCE(29, 360, 352));
ASSERT_SIZE(channel, 368);

/* ncclDevProfiler: the proxy polls these to raise KernelCh events. */
struct stamp_ring {
    struct stamp {
        _Atomic uint64_t work_number;
        uint64_t gpu_time_ns;
    } slot[STAMP_SLOTS];
};
ASSERT_SIZE(stamp_ring, 1024);

/* ncclKernelCommAndChannels. The kernels of 2.26 also report their progress through the work queue, and to a profiler
 * in another form. These do neither, which is enough for a short job whose plugin NCCL has refused. */
struct communicator {
    int32_t rank;
    int32_t size;
    char unused_0[8];
    int32_t buffer_bytes[PROTOCOL_COUNT];
    char unused_1[SINCE(27, 20, 28)];
    _Atomic uint32_t *abort_flag;
    char unused_2[16];
    struct stamp_ring *started; /* One ring a channel, as is `completed`. */
    struct stamp_ring *completed;
    char unused_3[SINCE(27, 8, 0)];
    struct channel channels[MAX_CHANNELS];
};
ASSERT_OFFSET(communicator, buffer_bytes, 16);
ASSERT_OFFSET(communicator, abort_flag, SINCE(27, 48, 56));
ASSERT_OFFSET(communicator, started, SINCE(27, 72, 80));
ASSERT_OFFSET(communicator, completed, SINCE(27, 80, 88));
ASSERT_OFFSET(communicator, channels, 96);

/* ncclDevWorkColl. The first channel, each middle one and the last have their own share and chunk size. */
struct collective_work {
    uint8_t first_channel;
    uint8_t last_channel;
    uint8_t unused_0;
    uint8_t scalar_is_address : 1, : 6, profiled : 1;
    int32_t root;
    char unused_1[SINCE(30, 16, 0)];
    char *output;
    const char *input;
    char unused_2[SINCE(30, 40, 32)];
    uint64_t first_elements, middle_elements, last_elements;
    uint64_t first_chunk_grains : 21, middle_chunk_grains : 21, last_chunk_grains : 21;
    uint64_t scalar;
    char unused_3[SINCE(30, 8, 0)];
};
ASSERT_OFFSET(collective_work, root, 4);
ASSERT_OFFSET(collective_work, output, SINCE(30, 24, 8));
ASSERT_OFFSET(collective_work, input, SINCE(30, 32, 16));
ASSERT_OFFSET(collective_work, first_elements, SINCE(30, 80, 56));
ASSERT_OFFSET(collective_work, scalar, SINCE(30, 112, 88));
ASSERT_SIZE(collective_work, SINCE(30, 128, 96));
enum { LL_GRAIN_BYTES = 16, SIMPLE_GRAIN_BYTES = 512 };

/* ncclDevWorkBcast: one channel's share of one Broadcast, in a group that has several roots. From 2.29. */
struct multi_root_work {
    int32_t hops_from_root;
    int32_t chunk_bytes;
    const char *input;
    char *output;
    uint64_t bytes;
    char unused[16];
};
ASSERT_OFFSET(multi_root_work, bytes, 24);
ASSERT_SIZE(multi_root_work, 48);

/* ncclDevWorkP2p: a send and a receive, either of which may be absent (no parts). */
enum direction { SEND = 0, RECV = 1 };
struct p2p_work {
    char *address[2];
    uint64_t bytes[2];
    int32_t peer[2];
    uint8_t channel_count;
    uint8_t first_channel;
    uint8_t parts[2];
    uint8_t packed_chunk_bytes[2];
    uint8_t send_is_ll : 1, recv_is_ll : 1, : 4, profiled : 1;
};
ASSERT_OFFSET(p2p_work, peer, 32);
ASSERT_OFFSET(p2p_work, parts, 42);
ASSERT_OFFSET(p2p_work, packed_chunk_bytes, 44);
ASSERT_SIZE(p2p_work, 48);
enum { P2P_WORKS_PER_BATCH = 8, P2P_PART_ALIGNMENT_BYTES = 4096 };

/* ncclDevWorkBatch */
enum work_kind { WORK_P2P = 0, WORK_COLLECTIVE = 1, WORK_MULTI_ROOT = 3 };
struct batch {
    uint32_t distance_to_next : 14; /* Zero in a channel's last batch. */
    uint32_t continues_in_next : 1;
    uint32_t work_kind : 2;
    uint32_t function_id : 15;
    uint32_t works_offset;
    uint64_t works_mask; /* Bit i selects the i-th work after works_offset. */
};
ASSERT_SIZE(batch, 16);

/* ncclDevKernelArgs. The n-th channel in the mask starts with batches[n]. */
enum { WORKS_IN_ARGUMENTS = 0 };
struct kernel_arguments {
    struct communicator *comm;
    uint64_t channel_mask;
    uint8_t works_location;
    uint32_t work_queue_mask;
    const char *work_queue;
    struct batch batches[];
};
ASSERT_OFFSET(kernel_arguments, work_queue_mask, 20);
ASSERT_OFFSET(kernel_arguments, batches, 32);

/* A batch's function_id is ncclDevFuncRowToId[row + protocol]. These rows are the ring algorithm's. A collective that
 * reduces has one for each operation and, within that, for each of TYPES_IN_ROWS types, at even distances. */
enum {
    ROW_ALL_GATHER = 1,
    ROW_BROADCAST = 13,
    ROW_MULTI_ROOT = 16,
    ROW_ALL_REDUCE = SINCE(29, 22, 19),
    ROW_REDUCE = SINCE(29, 1099, 1096),
    ROW_REDUCE_SCATTER = SINCE(29, 1279, 1276),
};
enum { TYPES_IN_ROWS = 12, ALL_REDUCE_ROW_DISTANCE = 18, REDUCE_ROW_DISTANCE = 3, REDUCE_SCATTER_ROW_DISTANCE = 12 };
