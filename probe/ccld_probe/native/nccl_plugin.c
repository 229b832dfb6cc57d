/* The NCCL profiler plugin. NCCL calls it from the application's threads, its launcher and its proxy threads.
 * Every callback reports success: after a failed init NCCL 2.30 unloads the library twice. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "nccl_interface.h"
#include "probe.h"

/* Handles are tagged integers, never pointers. Children arrive long after their parent has stopped, and under PXN
 * from another process, so a handle must be safe to meet when it is stale or was never ours. */
enum handle_kind { HANDLE_CONTEXT = 1, HANDLE_GROUP, HANDLE_GROUP_CALL, HANDLE_CALL, HANDLE_CAPTURED_CALL,
                   HANDLE_OPERATION, HANDLE_CHANNEL, HANDLE_LINK, HANDLE_STEP };
#define VALUE_BITS 56
/* NCCL keeps 64 time stamps a channel. With nearly so many operations behind it, one may be given a later one's. */
#define SHALLOW_QUEUE 32
/* Most callbacks are a channel's or a step's. Keeping the rest out of line spares those a stack frame. */
#define EVERY_CALLBACK static inline __attribute__((always_inline))
#define ONCE_AN_OPERATION static __attribute__((noinline))

/* Set by the first init. A context is `context_prefix` and a communicator's number. The prefix differs
 * between processes, since those in different containers may have one pid. */
static _Atomic uint32_t context_prefix;
static _Atomic int own_pid;
static _Atomic enum detail detail;

static void *make_handle(enum handle_kind kind, uint64_t value) {
  return (void *)(uintptr_t)((uint64_t)kind << VALUE_BITS | value);
}

static enum handle_kind kind_of(const void *handle) { return (enum handle_kind)((uintptr_t)handle >> VALUE_BITS); }

static uint64_t value_of(const void *handle) { return (uintptr_t)handle & ((UINT64_C(1) << VALUE_BITS) - 1); }

/* Null unless the context is this process's, and its communicator is open. */
EVERY_CALLBACK struct communicator *communicator_from(struct ring *ring, const void *context) {
  return (uintptr_t)context >> 32 == LOAD(context_prefix) ? communicator_find(ring, (uint32_t)(uintptr_t)context) : NULL;
}

static void take_name_from_hook(struct communicator *communicator) {
  const char *group = LOAD(communicator->named) ? NULL : group_being_called();
  if (group && !atomic_exchange(&communicator->named, 1)) communicator_name(communicator, group);
}

static void *start_call(struct ring *ring, struct communicator *communicator, const struct nccl_event *event) {
  struct signature signature = nccl_signature(communicator, event->collective_call.function, event->collective_call.dtype,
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
    communicator_flag(ring, communicator, COMMUNICATOR_CAPTURED);
  }
  if (LOAD(detail) < DETAIL_KERNELS) signature.flags |= OPERATION_UNOBSERVABLE;
  take_name_from_hook(communicator);
  return make_handle(HANDLE_OPERATION, operation_submit(ring, communicator, signature, call, channels));
}

static void *start_collective(struct ring *ring, struct communicator *communicator, const struct nccl_event *event,
                              bool has_call_events) {
  struct signature signature = nccl_signature(communicator, event->collective.function, event->collective.dtype,
                                              event->collective.count, event->collective.root);
  bool has_parent = kind_of(event->parent) == HANDLE_CALL || kind_of(event->parent) == HANDLE_CAPTURED_CALL;
  /* On v4 this is the first that we hear of the call. */
  uint64_t call = !has_call_events ? operation_call(ring, communicator, signature)
                                   : has_parent ? value_of(event->parent) : 0;
  /* As with CollNet. Nothing then says which kernel event is the last. */
  if (!event->collective.channels) signature.flags |= OPERATION_UNOBSERVABLE;
  return submit(ring, communicator, signature, event->parent, call, event->collective.channels);
}

static void *start_p2p(struct ring *ring, struct communicator *communicator, const struct nccl_event *event) {
  struct signature signature =
      nccl_signature(communicator, event->p2p.function, event->p2p.dtype, event->p2p.count, event->p2p.peer);
  if (!is_point_to_point(&signature)) return NULL;
  if (signature.peer == (int)PEEK(communicator->rank)) {
    /* NCCL 2.26 to 2.30: a send to oneself, as in an all-to-all, has no kernel event, and can leave the host's work
     * counter behind the GPU's. Later operations then get an earlier one's times, and may seem done while hung. */
    signature.flags |= OPERATION_UNOBSERVABLE;
    communicator_flag(ring, communicator, COMMUNICATOR_UNTRUSTED);
  }
  /* Its channel count is not passed on: the v4 adapter leaves that unset, and fewer may report than it says. */
  return submit(ring, communicator, signature, event->parent, 0, 0);
}

static void *start_p2p_call(struct ring *ring, struct communicator *communicator, const struct nccl_event *event) {
  if (!event->p2p_call.captured) return make_handle(HANDLE_CALL, 0);
  communicator_flag(ring, communicator, COMMUNICATOR_CAPTURED);
  return make_handle(HANDLE_CAPTURED_CALL, 0);
}

/* A channel runs its operations in order. A start that comes before an earlier operation's is another operation's, and
 * NCCL has lost count. That is the only sign of a graph's replay on NCCL 2.27, and of causes that nobody has found. */
static void check_order(struct ring *ring, struct communicator *communicator, uint64_t ticket, uint8_t channel,
                        uint64_t gpu_ns) {
  uint64_t witness = LOAD(communicator->witness);
  bool follows = (uint8_t)witness == channel && witness >> 8 < ticket;
  if (!gpu_ns || (follows && gpu_ns < LOAD(communicator->witness_ns))) {
    communicator_flag(ring, communicator, COMMUNICATOR_UNTRUSTED);
  } else if (LOAD(ring->header.tickets) - ticket < SHALLOW_QUEUE) {
    STORE(communicator->witness, ticket << 8 | channel);
    STORE(communicator->witness_ns, gpu_ns);
  }
}

ONCE_AN_OPERATION int start_first_channel(struct ring *ring, struct communicator *communicator,
                                          struct operation *operation, const struct nccl_event *event) {
  check_order(ring, communicator, value_of(event->parent), event->kernel.channel, event->kernel.gpu_ns);
  operation_start(ring, operation, event->kernel.gpu_ns);
  return 0;
}

/* One thread reports all of a communicator's kernels, so this and the next count with plain stores. */
EVERY_CALLBACK int start_channel(void *context, void **handle, const struct nccl_event *event) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_from(ring, context);
  uint64_t ticket = value_of(event->parent);
  struct operation *operation = kind_of(event->parent) == HANDLE_OPERATION ? operation_find(ring, ticket) : NULL;
  *handle = communicator && operation ? make_handle(HANDLE_CHANNEL, ticket) : NULL;
  if (!*handle) return 0;
  uint32_t started = LOAD(operation->channels_started);
  STORE(operation->channels_started, started + 1);
  return started ? 0 : start_first_channel(ring, communicator, operation, event);
}

EVERY_CALLBACK void stop_channel(struct ring *ring, uint64_t ticket, uint64_t gpu_ns) {
  struct operation *operation = operation_find(ring, ticket);
  if (!operation) return;
  if (gpu_ns > LOAD(operation->end_ns)) STORE(operation->end_ns, gpu_ns);
  uint32_t channels = PEEK(operation->channels), stopped = LOAD(operation->channels_stopped) + 1;
  STORE(operation->channels_stopped, stopped);
  if (stopped >= (channels ? channels : LOAD(operation->channels_started)))
    operation_finish(ring, ticket, LOAD(operation->end_ns), 0);
}

static void *start_proxy(struct ring *ring, struct communicator *communicator, const struct nccl_event *event) {
  if (event->proxy.pid != LOAD(own_pid)) return NULL; /* under PXN, this process carries another's operation */
  struct link *link = link_find(ring, LOAD(communicator->number), event->proxy.peer, event->proxy.channel,
                                event->proxy.sending ? DIRECTION_SEND : DIRECTION_RECV);
  if (!link) return NULL;
  BUMP(link->expected, (uint64_t)event->proxy.steps);
  return make_handle(HANDLE_LINK, (uint64_t)(link - ring->links));
}

ONCE_AN_OPERATION void *start_other(void *context, uint64_t type, const struct nccl_event *event, bool has_call_events) {
  struct ring *ring = LOAD(the_ring);
  struct communicator *communicator = communicator_from(ring, context);
  if (!communicator) return NULL;
  switch (type) {
    case EVENT_GROUP_CALL: /* it stays open while NCCL connects to a peer that has not come */
      atomic_fetch_add(&ring->header.calling, 1);
      atomic_fetch_add(&ring->header.transitions, 1);
      return make_handle(HANDLE_GROUP_CALL, 0);
    case EVENT_COLLECTIVE_CALL: return start_call(ring, communicator, event);
    case EVENT_P2P_CALL: return start_p2p_call(ring, communicator, event);
    case EVENT_GROUP: return make_handle(HANDLE_GROUP, 0); /* NCCL 2.27 reports no operation of a null group */
    case EVENT_COLLECTIVE: return start_collective(ring, communicator, event, has_call_events);
    case EVENT_P2P: return start_p2p(ring, communicator, event);
    case EVENT_PROXY_OPERATION: return start_proxy(ring, communicator, event);
    default: return NULL;
  }
}

/* The handle is always written: NCCL reuses the field without clearing it. */
EVERY_CALLBACK int start(void *context, void **handle, uint64_t type, const struct nccl_event *event,
                         bool has_call_events) {
  if (type == EVENT_KERNEL_CHANNEL) return start_channel(context, handle, event);
  if (type != EVENT_PROXY_STEP) *handle = start_other(context, type, event, has_call_events);
  else *handle = kind_of(event->parent) == HANDLE_LINK ? make_handle(HANDLE_STEP, value_of(event->parent)) : NULL;
  return 0;
}

static int start_v4(void *context, void **handle, struct nccl_event *event) {
  return start(context, handle, event->type_v4, event, false);
}

static int start_v5(void *context, void **handle, struct nccl_event *event) {
  return start(context, handle, event->type, event, true);
}

/* An operation's own stop means only that it was enqueued. */
static int stop(void *handle) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return 0;
  if (kind_of(handle) == HANDLE_STEP) link_step_stopped(&ring->links[value_of(handle) % RING_LINKS]);
  if (kind_of(handle) == HANDLE_GROUP_CALL) {
    atomic_fetch_sub(&ring->header.calling, 1);
    atomic_fetch_add(&ring->header.transitions, 1);
  }
  return 0;
}

static int record_state(void *handle, int state, const uint64_t *argument) {
  struct ring *ring = LOAD(the_ring);
  if (!ring || !argument) return 0;
  if (kind_of(handle) == HANDLE_STEP) link_step_changed(&ring->links[value_of(handle) % RING_LINKS], state, *argument);
  if (kind_of(handle) == HANDLE_CHANNEL && state == STATE_KERNEL_CHANNEL_STOP)
    stop_channel(ring, value_of(handle), *argument);
  return 0;
}

/* From NCCL 2.29 a broadcast reports no kernel, unless that variable is 0. NCCL's proxy may then wait for a time stamp
 * that no kernel writes, and ncclCommDestroy with it. `ccld env` sets the variable, but a launcher may not pass it on. */
static enum detail safe_detail(enum detail asked, int version) {
  const char *allgatherv = getenv("NCCL_ALLGATHERV_ENABLE");
  if (version < 6 || asked < DETAIL_KERNELS || (allgatherv && !strcmp(allgatherv, "0"))) return asked;
  warn_once("NCCL_ALLGATHERV_ENABLE is not 0, and kernel events could then hang NCCL, so only calls are recorded. "
            "Give every rank all of the variables that `ccld env` prints.");
  return DETAIL_CALLS;
}

static int init(int version, void **context, int *mask, const char *name, uint64_t id, int size, int rank) {
  char rendezvous[24];
  snprintf(rendezvous, sizeof rendezvous, "%016llx", (unsigned long long)id);
  struct ring *ring = ring_open(IDENTITY_NCCL, rank, size, rendezvous);
  *context = NULL;
  if (!ring) return 0;
  const struct header *header = &ring->header;
  uint64_t process = mix(mix(header->opened_ns, header->pid), header->pid_namespace);
  STORE(context_prefix, (uint32_t)((uintptr_t)make_handle(HANDLE_CONTEXT, process >> (64 - VALUE_BITS)) >> 32));
  STORE(own_pid, (int)header->pid);
  enum detail undecided = DETAIL_OFF;
  if (!LOAD(detail)) atomic_compare_exchange_strong(&detail, &undecided, safe_detail(header->detail, version));
  note_plugin_loaded();

  uint32_t number = communicator_open(ring, id, rank, size, CLOCK_OF_GPU, name);
  if (number && LOAD(detail) < DETAIL_KERNELS)
    communicator_flag(ring, communicator_slot(ring, number), COMMUNICATOR_CALLS_ONLY);
  *context = (void *)((uintptr_t)LOAD(context_prefix) << 32 | number);
  /* NCCL delivers these events' ancestors too. The mask is one for the process, and never changes. */
  int events = EVENT_COLLECTIVE | EVENT_P2P;
  if (LOAD(detail) >= DETAIL_KERNELS) events |= EVENT_KERNEL_CHANNEL;
  if (LOAD(detail) >= DETAIL_LINKS) events |= EVENT_PROXY_OPERATION | EVENT_PROXY_STEP;
  POKE(*mask, events);
  return 0;
}

static int init_v4(void **context, int *mask, const char *name, uint64_t id, int nodes, int size, int rank,
                   void *logger) {
  (void)nodes, (void)logger;
  return init(4, context, mask, name, id, size, rank);
}

static int init_v5(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                   void *logger) {
  (void)nodes, (void)logger;
  return init(5, context, mask, name, id, size, rank);
}

static int init_v6(void **context, uint64_t id, int *mask, const char *name, int nodes, int size, int rank,
                   void *logger) {
  (void)nodes, (void)logger;
  return init(6, context, mask, name, id, size, rank);
}

static int finalize(void *context) {
  struct ring *ring = LOAD(the_ring);
  if (communicator_from(ring, context)) operations_close(ring, (uint32_t)(uintptr_t)context);
  return 0;
}

EXPORT const NCCL_PROFILER(nccl_init_v4) ncclProfiler_v4 = {"ccld", init_v4, start_v4, stop, record_state, finalize};
EXPORT const NCCL_PROFILER(nccl_init_v5) ncclProfiler_v5 = {"ccld", init_v5, start_v5, stop, record_state, finalize};
EXPORT const NCCL_PROFILER(nccl_init_v5) ncclProfiler_v6 = {"ccld", init_v6, start_v5, stop, record_state, finalize};
