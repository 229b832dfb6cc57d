/* The NCCL profiler plugin. NCCL calls it from the application's threads, its launcher and its proxy threads.
 * Every callback reports success: after a failed init NCCL 2.30 unloads the library twice. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "nccl_interface.h"
#include "probe.h"

/* Handles are tagged integers, never pointers. Children arrive long after their parent has stopped, and under PXN
 * from another process, so a handle must be safe to meet when it is stale or was never ours. */
enum handle_kind { HANDLE_CONTEXT = 1, HANDLE_GROUP, HANDLE_GROUP_CALL, HANDLE_CALL, HANDLE_CAPTURED_CALL,
                   HANDLE_OPERATION, HANDLE_CHANNEL, HANDLE_LINK, HANDLE_STEP };
#define VALUE_BITS 56

static int own_pid;

static void *make_handle(enum handle_kind kind, uint64_t value) {
  return (void *)(uintptr_t)((uint64_t)kind << VALUE_BITS | value);
}

static enum handle_kind kind_of(const void *handle) { return (enum handle_kind)((uintptr_t)handle >> VALUE_BITS); }

static uint64_t value_of(const void *handle) { return (uintptr_t)handle & ((UINT64_C(1) << VALUE_BITS) - 1); }

static struct signature describe(const struct communicator *communicator, const char *function, const char *dtype,
                                 size_t count, int peer) {
  static const struct { const char *name; uint8_t code; } functions[] = {
      {"AllReduce", FUNCTION_ALL_REDUCE}, {"AllGather", FUNCTION_ALL_GATHER},
      {"ReduceScatter", FUNCTION_REDUCE_SCATTER}, {"Send", FUNCTION_SEND}, {"Recv", FUNCTION_RECV},
      {"Broadcast", FUNCTION_BROADCAST}, {"Reduce", FUNCTION_REDUCE}, {"AlltoAll", FUNCTION_ALL_TO_ALL},
      {"Gather", FUNCTION_GATHER}, {"Scatter", FUNCTION_SCATTER},
  };
  /* NCCL has no name for uint8. */
  static const struct { const char *name; uint8_t code, bytes; } dtypes[] = {
      {"ncclFloat32", DTYPE_FLOAT32, 4}, {"ncclBfloat16", DTYPE_BFLOAT16, 2}, {"ncclInt8", DTYPE_INT8, 1},
      {"ncclFloat16", DTYPE_FLOAT16, 2}, {"ncclInt64", DTYPE_INT64, 8}, {"ncclInt32", DTYPE_INT32, 4},
      {"Unknown", DTYPE_UINT8, 1}, {"ncclFloat64", DTYPE_FLOAT64, 8}, {"ncclUint32", DTYPE_UINT32, 4},
      {"ncclUint64", DTYPE_UINT64, 8}, {"ncclFloat8e4m3", DTYPE_FLOAT8_E4M3, 1},
      {"ncclFloat8e5m2", DTYPE_FLOAT8_E5M2, 1},
  };
  struct signature signature = {.communicator = LOAD(communicator->number), .peer = -1, .bytes = count};
  for (size_t i = 0; function && !signature.function && i < sizeof functions / sizeof *functions; i++)
    if (!strcmp(function, functions[i].name)) signature.function = functions[i].code;
  for (size_t i = 0; dtype && !signature.dtype && i < sizeof dtypes / sizeof *dtypes; i++) {
    if (strcmp(dtype, dtypes[i].name)) continue;
    signature.dtype = dtypes[i].code;
    signature.bytes *= dtypes[i].bytes;
  }
  switch (signature.function) {
    case FUNCTION_ALL_GATHER: case FUNCTION_REDUCE_SCATTER: case FUNCTION_ALL_TO_ALL:
      signature.bytes *= communicator->size; /* NCCL counts one rank's share, and the ring the whole buffer */
      break;
    case FUNCTION_ALL_REDUCE: case FUNCTION_OTHER:
      break;
    default:
      signature.peer = peer;
  }
  return signature;
}

static void take_name_from_hook(struct communicator *communicator) {
  const char *group = LOAD(communicator->named) ? NULL : group_being_called();
  if (group && !atomic_exchange(&communicator->named, 1)) communicator_name(communicator, group);
}

static void *start_call(struct ring *ring, struct communicator *communicator, const struct nccl_event *event) {
  struct signature signature = describe(communicator, event->collective_call.function, event->collective_call.dtype,
                                        event->collective_call.count, event->collective_call.root);
  if (event->collective_call.captured) signature.flags = OPERATION_CAPTURED;
  take_name_from_hook(communicator);
  uint64_t call = operation_call(ring, communicator, signature);
  return make_handle(signature.flags ? HANDLE_CAPTURED_CALL : HANDLE_CALL, call);
}

static void *submit(struct ring *ring, struct communicator *communicator, struct signature signature,
                    const void *parent, uint64_t call, uint32_t channels) {
  if (kind_of(parent) == HANDLE_CAPTURED_CALL) {
    signature.flags |= OPERATION_CAPTURED;
    atomic_fetch_or(&communicator->flags, COMMUNICATOR_CAPTURED);
  }
  if (ring->header.detail < DETAIL_KERNELS) signature.flags |= OPERATION_UNOBSERVABLE;
  take_name_from_hook(communicator);
  return make_handle(HANDLE_OPERATION, operation_submit(ring, communicator, signature, call, channels));
}

static void *start_collective(struct ring *ring, struct communicator *communicator, const struct nccl_event *event,
                              bool has_call_events) {
  struct signature signature = describe(communicator, event->collective.function, event->collective.dtype,
                                        event->collective.count, event->collective.root);
  bool has_parent = kind_of(event->parent) == HANDLE_CALL || kind_of(event->parent) == HANDLE_CAPTURED_CALL;
  /* On v4 this is the first that we hear of the call. */
  uint64_t call = !has_call_events ? operation_call(ring, communicator, signature)
                                   : has_parent ? value_of(event->parent) : 0;
  if (!event->collective.channels) signature.flags |= OPERATION_UNOBSERVABLE;
  return submit(ring, communicator, signature, event->parent, call, event->collective.channels);
}

static void *start_p2p(struct ring *ring, struct communicator *communicator, const struct nccl_event *event) {
  struct signature signature =
      describe(communicator, event->p2p.function, event->p2p.dtype, event->p2p.count, event->p2p.peer);
  if (!is_point_to_point(&signature)) return NULL;
  if (signature.peer == (int)communicator->rank) {
    /* NCCL 2.26 to 2.30: a send to oneself, as in an all-to-all, has no kernel event, and can leave the host's work
     * counter behind the GPU's. Later operations then get an earlier one's times, and may seem done while hung. */
    signature.flags |= OPERATION_UNOBSERVABLE;
    atomic_fetch_or(&communicator->flags, COMMUNICATOR_UNTRUSTED);
  }
  /* Its channel count is not passed on: the v4 adapter leaves that unset, and fewer may report than it says. */
  return submit(ring, communicator, signature, event->parent, 0, 0);
}

static void *start_channel(struct ring *ring, const struct nccl_event *event) {
  uint64_t ticket = value_of(event->parent);
  struct operation *operation = kind_of(event->parent) == HANDLE_OPERATION ? operation_find(ring, ticket) : NULL;
  if (!operation) return NULL;
  if (ADD(operation->channels_started, 1) == 1) operation_start(ring, operation, event->kernel.gpu_ns);
  return make_handle(HANDLE_CHANNEL, ticket);
}

static void stop_channel(struct ring *ring, uint64_t ticket, uint64_t gpu_ns) {
  struct operation *operation = operation_find(ring, ticket);
  if (!operation) return;
  raise_to(&operation->end_ns, gpu_ns);
  uint32_t expected = operation->channels ? operation->channels : LOAD(operation->channels_started);
  if (ADD(operation->channels_stopped, 1) >= expected) operation_finish(ring, ticket, LOAD(operation->end_ns), 0);
}

static void *start_proxy(struct ring *ring, uint32_t communicator, const struct nccl_event *event) {
  /* Under PXN this is another process's operation, and its context only looks like one of ours. */
  if (event->proxy.pid != own_pid) return NULL;
  struct link *link = link_find(ring, communicator, event->proxy.peer, event->proxy.channel,
                                event->proxy.sending ? DIRECTION_SEND : DIRECTION_RECV);
  if (!link) return NULL;
  atomic_fetch_add(&link->expected, (uint64_t)event->proxy.steps);
  return make_handle(HANDLE_LINK, (uint64_t)(link - ring->links));
}

/* One proxy thread owns a link, and it drives the NIC, so steps use plain stores and read the clock only when the
 * wire turns busy or free. */
#define BUMP(field, amount) STORE(field, LOAD(field) + (amount))

static void step_changed(struct link *link, int state, uint64_t bytes) {
  switch (state) {
    case STATE_SEND_GPU_WAIT: case STATE_RECV_WAIT:
      BUMP(link->posted, 1);
      break;
    case STATE_SEND_PEER_WAIT: /* repeats at every poll */
      STORE(link->peer_wait, 1);
      break;
    case STATE_SEND_WAIT:
      STORE(link->peer_wait, 0);
      if (!LOAD(link->wire_since_ns)) STORE(link->wire_since_ns, host_ns());
      __attribute__((fallthrough));
    case STATE_RECV_FLUSH_WAIT: /* in any other state the size is left over from another step */
      BUMP(link->moved, 1);
      BUMP(link->bytes, bytes);
      break;
    case STATE_RECV_GPU_WAIT:
      BUMP(link->flushed, 1);
  }
}

static void stop_step(struct link *link) {
  BUMP(link->done, 1);
  uint64_t since_ns = LOAD(link->wire_since_ns);
  if (!since_ns || LOAD(link->done) < LOAD(link->moved)) return;
  BUMP(link->wire_ns, host_ns() - since_ns);
  STORE(link->wire_since_ns, 0);
}

static void *start(void *context, uint64_t type, const struct nccl_event *event, bool has_call_events) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return NULL;
  if (type == EVENT_KERNEL_CHANNEL) return start_channel(ring, event);
  if (type == EVENT_PROXY_STEP)
    return kind_of(event->parent) == HANDLE_LINK ? make_handle(HANDLE_STEP, value_of(event->parent)) : NULL;
  uint32_t number = kind_of(context) == HANDLE_CONTEXT ? (uint32_t)value_of(context) : 0;
  struct communicator *communicator = communicator_find(ring, number);
  if (!communicator) return NULL;
  switch (type) {
    case EVENT_GROUP_CALL: /* it stays open while NCCL connects to a peer that has not come */
      atomic_fetch_add(&ring->header.calling, 1);
      atomic_fetch_add(&ring->header.transitions, 1);
      return make_handle(HANDLE_GROUP_CALL, 0);
    case EVENT_COLLECTIVE_CALL: return start_call(ring, communicator, event);
    case EVENT_P2P_CALL: return make_handle(event->p2p_call.captured ? HANDLE_CAPTURED_CALL : HANDLE_CALL, 0);
    case EVENT_GROUP: return make_handle(HANDLE_GROUP, 0); /* NCCL 2.27 reports no operation of a null group */
    case EVENT_COLLECTIVE: return start_collective(ring, communicator, event, has_call_events);
    case EVENT_P2P: return start_p2p(ring, communicator, event);
    case EVENT_PROXY_OPERATION: return start_proxy(ring, number, event);
    default: return NULL;
  }
}

/* The handle is always written: NCCL reuses the field without clearing it. */
static int start_v4(void *context, void **handle, struct nccl_event *event) {
  *handle = start(context, event->type_v4, event, false);
  return 0;
}

static int start_v5(void *context, void **handle, struct nccl_event *event) {
  *handle = start(context, event->type, event, true);
  return 0;
}

/* An operation's own stop means only that it was enqueued. */
static int stop(void *handle) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return 0;
  if (kind_of(handle) == HANDLE_STEP) stop_step(&ring->links[value_of(handle) % RING_LINKS]);
  if (kind_of(handle) == HANDLE_GROUP_CALL) {
    atomic_fetch_sub(&ring->header.calling, 1);
    atomic_fetch_add(&ring->header.transitions, 1);
  }
  return 0;
}

static int record_state(void *handle, int state, const uint64_t *argument) {
  struct ring *ring = LOAD(the_ring);
  if (!ring || !argument) return 0;
  if (kind_of(handle) == HANDLE_STEP) step_changed(&ring->links[value_of(handle) % RING_LINKS], state, *argument);
  if (kind_of(handle) == HANDLE_CHANNEL && state == STATE_KERNEL_CHANNEL_STOP)
    stop_channel(ring, value_of(handle), *argument);
  return 0;
}

static int init_v5(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                   void *logger) {
  (void)nodes, (void)logger;
  char rendezvous[24];
  snprintf(rendezvous, sizeof rendezvous, "%016llx", (unsigned long long)id);
  struct ring *ring = ring_open(IDENTITY_NCCL, rank, size, rendezvous);
  *context = NULL;
  if (!ring) return 0;
  __atomic_store_n(&own_pid, getpid(), __ATOMIC_RELAXED);
  note_plugin_loaded();
  *context = make_handle(HANDLE_CONTEXT, communicator_open(ring, id, rank, size, CLOCK_OF_GPU, name));
  /* NCCL delivers these events' ancestors too. The mask is one for the process, and never changes. */
  int events = EVENT_COLLECTIVE | EVENT_P2P;
  if (ring->header.detail >= DETAIL_KERNELS) events |= EVENT_KERNEL_CHANNEL;
  if (ring->header.detail >= DETAIL_LINKS) events |= EVENT_PROXY_OPERATION | EVENT_PROXY_STEP;
  __atomic_store_n(mask, events, __ATOMIC_RELAXED);
  return 0;
}

static int init_v4(void **context, int *mask, const char *name, uint64_t id, int nodes, int size, int rank,
                   void *logger) {
  return init_v5(context, id, mask, name, nodes, size, rank, logger);
}

static int finalize(void *context) {
  if (kind_of(context) == HANDLE_CONTEXT) operations_close(LOAD(the_ring), (uint32_t)value_of(context));
  return 0;
}

EXPORT const NCCL_PROFILER(nccl_init_v4) ncclProfiler_v4 = {"ccld", init_v4, start_v4, stop, record_state, finalize};
EXPORT const NCCL_PROFILER(nccl_init_v5) ncclProfiler_v5 = {"ccld", init_v5, start_v5, stop, record_state, finalize};
EXPORT const NCCL_PROFILER(nccl_init_v5) ncclProfiler_v6 = {"ccld", init_v5, start_v5, stop, record_state, finalize};
