/* NCCL's events, as calls, operations and link counters in the ring. NCCL raises them on the application's threads,
 * its launcher and its proxy threads. */
#include <stdio.h>

#include "nccl_plugin.h"

/* Most callbacks are a channel's or a step's. Keeping the rest out of line spares those a stack frame. */
#define EVERY_CALLBACK static inline __attribute__((always_inline))
#define ONCE_AN_OPERATION static __attribute__((noinline))
/* A send or a receive has no number among the calls. This bit marks a count that only tells its handle from others. */
#define TRANSFER (UINT64_C(1) << (VALUE_BITS - 1))

static void take_name_from_hook(struct communicator *communicator) {
  const char *group = LOAD(communicator->named) ? NULL : group_being_called();
  if (group && !atomic_exchange(&communicator->named, 1)) communicator_name(communicator, group);
}

/* From NCCL 2.31 the host counts each replay's work, as the GPU does. */
static bool times_replays(struct context *context) { return LOAD(context->release) >= 7 && kernel_events_on(); }

static void note_capture(struct ring *ring, struct context *context, struct communicator *communicator) {
  communicator_flag(ring, communicator, COMMUNICATOR_CAPTURED | (times_replays(context) ? COMMUNICATOR_REPLAYS_TIMED : 0));
}

static void *start_call(struct ring *ring, struct context *context, const struct nccl_event *event) {
  struct communicator *communicator = context_recorder(ring, context, true);
  if (!communicator) return NULL;
  struct signature signature = nccl_signature(communicator, event->collective_call.function, event->collective_call.dtype,
                                              event->collective_call.count, event->collective_call.root);
  if (event->collective_call.captured) {
    signature.flags = OPERATION_CAPTURED;
    note_capture(ring, context, communicator);
  }
  take_name_from_hook(communicator);
  communicator_take_role(communicator);
  void *call = make_handle(signature.flags ? HANDLE_CAPTURED_CALL : HANDLE_CALL, operation_call(ring, communicator, signature));
  hazards_at_call(ring, context, &signature, call, event->parent);
  return call;
}

static void *start_p2p_call(struct ring *ring, struct context *context, const struct nccl_event *event) {
  struct communicator *communicator = context_recorder(ring, context, true);
  if (!communicator) return NULL;
  communicator_take_role(communicator);
  bool captured = event->p2p_call.captured;
  if (captured) note_capture(ring, context, communicator);
  void *call = make_handle(captured ? HANDLE_CAPTURED_CALL : HANDLE_CALL, TRANSFER | ADD(context->transfers, 1));
  hazards_at_call(ring, context, &(struct signature){.function = FUNCTION_SEND}, call, event->parent);
  return call;
}

/* Kernel events only ever go off, so if they are on at a launch, they were when NCCL read the mask for it. */
static bool is_timed(struct context *context) { return kernel_events_on() && LOAD(context->behind) != UINT64_MAX; }

static void *submit(struct ring *ring, struct context *context, struct communicator *communicator,
                    struct signature signature, const void *parent, uint64_t call, uint32_t channels) {
  if (kind_of(parent) == HANDLE_CAPTURED_CALL) {
    if (times_replays(context)) call = 0; /* it is an operation like any other, but for having no call of its own */
    else signature.flags |= OPERATION_CAPTURED;
  }
  if (is_timed(context)) hazards_at_operation(context, parent);
  else signature.flags |= OPERATION_UNOBSERVABLE;
  take_name_from_hook(communicator);
  return make_handle(HANDLE_OPERATION, operation_submit(ring, communicator, signature, call, channels));
}

/* Interface v4 does not say that a collective is a graph's replay, and only ranks that use the network report one. But
 * a replay does not advance NCCL's number for its function, so the next collective of that function repeats it. */
static bool follows_replay(struct context *context, uint8_t function, uint64_t number) {
  return function != FUNCTION_OTHER && function <= FUNCTION_REDUCE &&
         atomic_exchange(&context->next_number[function], number + 1) == number + 1;
}

static void *start_collective(struct ring *ring, struct context *context, const struct nccl_event *event,
                              bool has_call_events) {
  struct communicator *communicator = context_recorder(ring, context, false);
  if (!communicator) return NULL;
  struct signature signature = nccl_signature(communicator, event->collective.function, event->collective.dtype,
                                              event->collective.count, event->collective.root);
  bool has_parent = kind_of(event->parent) == HANDLE_CALL || kind_of(event->parent) == HANDLE_CAPTURED_CALL;
  if (!has_call_events && follows_replay(context, signature.function, event->collective.number_for_function))
    note_capture(ring, context, communicator);
  /* On v4 this is the first that we hear of the call. */
  if (!has_call_events) communicator_take_role(communicator);
  uint64_t call = !has_call_events ? operation_call(ring, communicator, signature)
                  : has_parent && !(value_of(event->parent) & TRANSFER) ? value_of(event->parent) : 0;
  /* A lone collective takes the first channels. With none, as under CollNet, nothing says which event is the last. */
  if (!(first_channels(event->collective.channels) & ~LOAD(context->behind))) signature.flags |= OPERATION_UNOBSERVABLE;
  return submit(ring, context, communicator, signature, event->parent, call, event->collective.channels);
}

static void *start_p2p(struct ring *ring, struct context *context, const struct nccl_event *event) {
  struct communicator *communicator = context_recorder(ring, context, false);
  if (!communicator) return NULL;
  struct signature signature =
      nccl_signature(communicator, event->p2p.function, event->p2p.dtype, event->p2p.count, event->p2p.peer);
  if (!is_point_to_point(&signature)) return NULL;
  if (signature.peer == LOAD(context->rank)) {
    signature.flags |= OPERATION_UNOBSERVABLE;
    hazards_at_send_to_self(ring, context, event->p2p.channels);
  } else if (!is_timed(context) && LOAD(communicator->timed)) {
    /* Where some operations have had times, only this flag says that a transfer that is logged may yet hold its rank. */
    communicator_flag(ring, communicator, COMMUNICATOR_UNTRUSTED);
  }
  /* Its channel count is not passed on: fewer may report than it says. */
  return submit(ring, context, communicator, signature, event->parent, 0, 0);
}

static void *start_proxy(struct ring *ring, struct context *context, const struct nccl_event *event) {
  /* Under PXN, this process carries another's operation. */
  if (event->proxy.pid != LOAD(own_pid) || !link_events_on()) return NULL;
  struct link *link = context_link(ring, context, event->proxy.peer, event->proxy.channel,
                                   event->proxy.sending ? DIRECTION_SEND : DIRECTION_RECV);
  if (!link) return NULL;
  BUMP(link->expected, (uint64_t)event->proxy.steps);
  return make_handle(HANDLE_LINK, (uint64_t)(link - ring->links));
}

/* It stays open while NCCL connects to a peer that has not come. */
static void *start_group_call(struct ring *ring) {
  atomic_fetch_add(&ring->header.calling, 1);
  return make_handle(HANDLE_GROUP_CALL, (uint32_t)ADD(ring->header.transitions, 1));
}

ONCE_AN_OPERATION void *start_other(void *handle, uint64_t type, const struct nccl_event *event, bool has_call_events) {
  struct ring *ring = LOAD(the_ring);
  struct context *context = context_find(handle);
  if (!ring || !context) return NULL;
  switch (type) {
    case EVENT_GROUP_CALL: return start_group_call(ring);
    case EVENT_COLLECTIVE_CALL: return start_call(ring, context, event);
    case EVENT_P2P_CALL: return start_p2p_call(ring, context, event);
    case EVENT_GROUP: return make_handle(HANDLE_GROUP, LOAD(context->number)); /* with null, 2.27 reports no operation */
    case EVENT_COLLECTIVE: return start_collective(ring, context, event, has_call_events);
    case EVENT_P2P: return start_p2p(ring, context, event);
    case EVENT_PROXY_OPERATION: return start_proxy(ring, context, event);
    default: return NULL;
  }
}

/* The handle is always written: NCCL reuses the field without clearing it. */
EVERY_CALLBACK int start(void *context, void **handle, uint64_t type, const struct nccl_event *event,
                         bool has_call_events) {
  if (type == EVENT_KERNEL_CHANNEL) *handle = channel_started(LOAD(the_ring), context_find(context), event);
  else if (type != EVENT_PROXY_STEP) *handle = start_other(context, type, event, has_call_events);
  else *handle = kind_of(event->parent) == HANDLE_LINK ? make_handle(HANDLE_STEP, value_of(event->parent)) : NULL;
  return 0;
}

int events_start_v4(void *context, void **handle, struct nccl_event *event) {
  return start(context, handle, event->type_v4, event, false);
}

int events_start(void *context, void **handle, struct nccl_event *event) {
  return start(context, handle, event->type, event, true);
}

/* An operation's own stop means only that it was enqueued. */
int events_stop(void *handle) {
  struct ring *ring = LOAD(the_ring);
  if (!ring) return 0;
  if (kind_of(handle) == HANDLE_STEP) link_step_stopped(&ring->links[value_of(handle) % RING_LINKS]);
  if (kind_of(handle) == HANDLE_GROUP) hazards_after_launch(context_numbered((uint32_t)value_of(handle)));
  if (kind_of(handle) == HANDLE_GROUP_CALL) {
    atomic_fetch_sub(&ring->header.calling, 1);
    atomic_fetch_add(&ring->header.transitions, 1);
  }
  return 0;
}

int events_state(void *handle, int state, const uint64_t *argument) {
  struct ring *ring = LOAD(the_ring);
  if (!ring || !argument) return 0;
  if (kind_of(handle) == HANDLE_STEP) link_step_changed(&ring->links[value_of(handle) % RING_LINKS], state, *argument);
  else if (state == STATE_KERNEL_CHANNEL_STOP) channel_stopped(ring, handle, *argument);
  return 0;
}

struct context *events_init(const struct introduction *introduction) {
  char rendezvous[24];
  snprintf(rendezvous, sizeof rendezvous, "%016llx", (unsigned long long)introduction->id);
  ring_open(IDENTITY_NCCL, introduction->rank, introduction->size, rendezvous);
  memory_yield_to(introduction);
  struct ring *ring = LOAD(the_ring);
  struct context *context = context_open(introduction);
  if (!ring) return context;
  note_plugin_loaded();
  if (!context) {
    atomic_fetch_add(&ring->header.communicators_lost, 1);
    return NULL;
  }
  /* Interface v4 reports a call only after NCCL has connected. The hook shows PyTorch's own calls from their start. */
  if (introduction->interface < 5 && !LOAD(ring->header.joining) && !group_being_called())
    atomic_fetch_or(&ring->header.notes, NOTE_CONNECTS_UNSEEN);
  mask_choose(ring, context);
  if (!LOAD(context->by_pytorch)) context_enter(ring, context);
  return context;
}

int events_finalize(void *handle) {
  struct context *context = context_find(handle);
  if (context) context_close(context);
  return 0;
}
