/* Several threads call the plugin at random: in any order, and with handles that are fresh, stale, null, another
 * process's or noise. Afterwards one orderly collective must still be recorded rightly. Built with each sanitizer. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nccl_plugin.h"

static const struct nccl_profiler *v4, *v5, *v6, *v7;

enum { THREADS = 4, OPEN = 24, HANDLES = 256, RECENT = 4 };
#define PICK(array) array[below(sizeof array / sizeof *array)]

static const char *const FUNCTIONS[] = {"AllReduce", "AllGather", "Broadcast", "Send", "Recv", "Send", "Recv", "", "?", NULL};
static const char *const DTYPES[] = {"ncclFloat32", "ncclInt8", "Unknown", "ncclFloat32 and more", NULL};
static const char *const NAMES[] = {"tensor", "", NULL, "a name that is a good deal longer than the sixty-four bytes that it may have"};
static const uint64_t TYPES[] = {EVENT_GROUP, EVENT_COLLECTIVE, EVENT_COLLECTIVE, EVENT_P2P, EVENT_PROXY_OPERATION,
                                 EVENT_PROXY_STEP, EVENT_KERNEL_CHANNEL, EVENT_KERNEL_CHANNEL, EVENT_KERNEL_CHANNEL,
                                 EVENT_GROUP_CALL, EVENT_COLLECTIVE_CALL, EVENT_P2P_CALL, 0, 1 << 5, 1 << 12, UINT64_MAX};
static const int STATES[] = {STATE_SEND_GPU_WAIT, STATE_SEND_PEER_WAIT, STATE_SEND_WAIT, STATE_RECV_WAIT,
                             STATE_RECV_FLUSH_WAIT, STATE_RECV_GPU_WAIT, STATE_KERNEL_CHANNEL_STOP,
                             STATE_KERNEL_CHANNEL_STOP, STATE_KERNEL_CHANNEL_STOP, STATE_KERNEL_CHANNEL_STOP, -1, 99};

/* Threads swap handles through these with relaxed accesses, which hide no race from ThreadSanitizer. */
static void *opened[OPEN], *handles[HANDLES];
static int mask, turns;
static _Thread_local uint64_t seed;
static _Thread_local void *recent[RECENT];

static uint64_t noise(void) { return mix(mix(1, seed += UINT64_C(0x632be59bd9b4e019)), 1); }

static uint64_t below(uint64_t limit) { return noise() % limit; }

static uint64_t mostly_below(uint64_t limit) { return below(16) ? below(limit) : noise(); }

static void *sometimes_wrong(void *handle) {
  switch (below(24)) {
    case 0: return NULL;
    case 1: return (void *)noise();
    case 2: return &seed;                                                  /* a pointer, as another plugin's would be */
    case 3: return (void *)((uintptr_t)handle ^ UINT64_C(1) << below(64)); /* nearly ours, as another rank's would be */
    case 4: return PEEK(PICK(opened));
    default: return handle;
  }
}

static void *any_context(void) { return sometimes_wrong(PEEK(PICK(opened))); }

static void *any_handle(void) { return sometimes_wrong(below(2) ? PICK(recent) : PEEK(PICK(handles))); }

static void start_any(void) {
  struct nccl_event event;
  for (size_t i = 0; i < sizeof event / 8; i++) ((any_word *)&event)[i] = noise();
  bool old = !below(4);
  uint64_t type = PICK(TYPES);
  if (old) type = event.type_v4 = (uint8_t)type;
  else event.type = type;
  event.parent = any_handle();
  uint8_t captured = below(2000) ? 0 : (uint8_t)noise();
  if (type == EVENT_COLLECTIVE_CALL) {
    event.collective_call.function = PICK(FUNCTIONS), event.collective_call.dtype = PICK(DTYPES);
    event.collective_call.captured = captured;
  } else if (type == EVENT_P2P_CALL) {
    event.p2p_call.function = PICK(FUNCTIONS), event.p2p_call.dtype = PICK(DTYPES), event.p2p_call.captured = captured;
  } else if (type == EVENT_COLLECTIVE) {
    event.collective.function = PICK(FUNCTIONS), event.collective.dtype = PICK(DTYPES);
    event.collective.channels = (uint8_t)mostly_below(3);
  } else if (type == EVENT_P2P) {
    event.p2p.function = PICK(FUNCTIONS), event.p2p.dtype = PICK(DTYPES), event.p2p.peer = (int)mostly_below(200);
  } else if (type == EVENT_PROXY_OPERATION) {
    if (below(4)) event.proxy.pid = getpid();
    event.proxy.peer = (int)mostly_below(8), event.proxy.sending = (int)below(2);
  } else if (type == EVENT_KERNEL_CHANNEL) {
    event.kernel.channel = (uint8_t)mostly_below(2), event.kernel.gpu_ns = below(100) ? host_ns() : mostly_below(2);
  }
  void *const unwritten = &event, *handle = unwritten;
  assert(!(old ? v4->start_event : v5->start_event)(any_context(), &handle, &event));
  assert(handle != unwritten);
  if (handle) POKE(PICK(handles), PICK(recent) = handle);
}

static void replace_communicator(void) {
  void *context = NULL;
  int size = (int)below(200), rank = (int)mostly_below(200);
  /* Kernel events would end for good with a v4 communicator, or with so many of v6 that /dev/shm is short of their pools. */
  size_t place = below(OPEN);
  assert(!(place ? v7 : v6)->init(&context, noise(), &mask, PICK(NAMES), size, size, rank, NULL));
  assert(!v5->finalize(__atomic_exchange_n(&opened[place], context, __ATOMIC_RELAXED)));
}

static void *call_at_random(void *own_seed) {
  seed = (uintptr_t)own_seed;
  for (int turn = 0; turn < turns; turn++) {
    uint64_t dice = below(1000), argument = below(8) ? host_ns() : noise();
    if (dice < 3) replace_communicator();
    else if (dice < 4) assert(!v5->finalize(below(2) ? any_context() : any_handle()));
    else if (dice < 500) start_any();
    else if (dice < 650) assert(!v5->stop_event(any_handle()));
    else assert(!v5->record_state(any_handle(), PICK(STATES), below(16) ? &argument : NULL));
  }
  return NULL;
}

static void check_an_orderly_collective(struct ring *ring) {
  void *context, *call, *operation, *kernel;
  uint64_t end_ns = 2000;
  v7->init(&context, 7, &mask, "orderly", 1, 2, 0, NULL);
  struct nccl_event event = {.type = EVENT_COLLECTIVE_CALL, .collective_call = {"AllReduce", 8, "ncclFloat32", 0, NULL, 0}};
  v5->start_event(context, &call, &event);
  event = (struct nccl_event){.type = EVENT_COLLECTIVE, .parent = call, .collective = {0, "AllReduce", 0, 0, 8, 0, "ncclFloat32", 1}};
  v5->start_event(context, &operation, &event);
  event = (struct nccl_event){.type = EVENT_KERNEL_CHANNEL, .parent = operation, .kernel = {0, 1000}};
  v5->start_event(context, &kernel, &event);
  v5->record_state(kernel, STATE_KERNEL_CHANNEL_STOP, &end_ns);
  struct communicator *seen = communicator_find(ring, ring->header.communicators);
  assert(seen && !strcmp(seen->name, "orderly") && !seen->flags);
  assert(seen->settled_call == 1 && seen->timed == 1 && seen->bytes == 32 && seen->occupancy.busy_ns == 1000);
}

int main(int count, char **arguments) {
  assert(count == 3);
  pthread_t threads[THREADS];
  v4 = plugin_for(4), v5 = plugin_for(5), v6 = plugin_for(6), v7 = plugin_for(7);
  turns = atoi(arguments[2]);
  for (int i = 0; i < THREADS; i++)
    pthread_create(&threads[i], NULL, call_at_random, (void *)mix((uint64_t)atoi(arguments[1]), (uint64_t)i << 32));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  for (int i = 0; i < OPEN; i++) v5->finalize(opened[i]);
  check_an_orderly_collective(LOAD(the_ring));
  return 0;
}
