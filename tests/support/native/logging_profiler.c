/* Another vendor's profiler, of interface VERSION. It logs each event with its context and all its ancestors, which it
 * finds through its own pointers. LOGGED_MASKS holds the mask that it starts with, and the one for after its third call.
 * It gives no handle to an event of the types in LOGGED_DECLINES. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nccl_interface.h"

#define SYMBOL(version) SYMBOL_OF(version)
#define SYMBOL_OF(version) ncclProfiler_v##version

static int *mask, later_mask, declines, calls, contexts;
static FILE *output;

static int log_init(void **context, int *nccls_mask, int nodes, int size, int rank) {
  if (!output) {
    char path[64];
    snprintf(path, sizeof path, "events-%s", getenv("RANK"));
    output = fopen(path, "w");
    setlinebuf(output);
    if (getenv("LOGGED_MASKS")) sscanf(getenv("LOGGED_MASKS"), "%d,%d", nccls_mask, &later_mask);
    if (getenv("LOGGED_DECLINES")) declines = atoi(getenv("LOGGED_DECLINES"));
  }
  mask = nccls_mask;
  if (asprintf((char **)context, "context %d", ++contexts) < 0) abort();
  fprintf(output, "init %s of %s: rank %d of %d on %d\n", (char *)*context, NAME, rank, size, nodes);
  return getenv("LOGGED_FAILS") != NULL;
}

#if VERSION < 5
static int init(void **context, int *nccls_mask, const char *name, uint64_t id, int nodes, int size, int rank, void *logger) {
#else
static int init(void **context, uint64_t id, int *nccls_mask, const char *name, int nodes, int size, int rank, void *logger) {
#endif
  (void)name, (void)id, (void)logger;
  return log_init(context, nccls_mask, nodes, size, rank);
}

static const char *or_none(const void *handle) { return handle ? handle : "none"; }

static int start(void *context, void **handle, struct nccl_event *event) {
  int type = VERSION < 5 ? event->type_v4 : (int)event->type;
  const char *parent = type == EVENT_PROXY_OPERATION && event->proxy.pid != getpid() ? "foreign" : or_none(event->parent);
  char fields[512] = "";
  if (type == EVENT_COLLECTIVE)
    snprintf(fields, sizeof fields, "%s %zu in {%s}", event->collective.function, event->collective.count,
             VERSION < 5 ? "" : or_none(event->collective.group));
  if (type == EVENT_P2P)
    snprintf(fields, sizeof fields, "%s %d in {%s}", event->p2p.function, event->p2p.peer, VERSION < 5 ? "" : or_none(event->p2p.group));
  if (type == EVENT_COLLECTIVE_CALL) snprintf(fields, sizeof fields, "%zu", event->collective_call.count);
  if (type == EVENT_PROXY_OPERATION)
    snprintf(fields, sizeof fields, "%d %d %d", event->proxy.channel, event->proxy.peer, event->proxy.sending);
  if (type == EVENT_PROXY_STEP) snprintf(fields, sizeof fields, "%d", event->proxy.pid); /* where a step has its number */
  if (type == EVENT_KERNEL_CHANNEL) snprintf(fields, sizeof fields, "%d", event->kernel.channel);
  if (asprintf((char **)handle, "type %d (%s) of %s under [%s]", type, fields, (char *)context, parent) < 0) abort();
  fprintf(output, "start %s\n", (char *)*handle);
  if (type & declines) *handle = NULL;
  return 0;
}

static int stop(void *handle) {
  char outermost[16];
  snprintf(outermost, sizeof outermost, "type %d ", VERSION < 5 ? EVENT_GROUP : EVENT_GROUP_CALL);
  fprintf(output, "stop %s\n", (char *)handle);
  if (!strncmp(handle, outermost, strlen(outermost)) && ++calls == 3) __atomic_store_n(mask, later_mask, __ATOMIC_RELAXED);
  return 0;
}

static int record_state(void *handle, int state, const uint64_t *argument) {
  fprintf(output, "state %d %zu %s\n", state, state == STATE_SEND_WAIT ? (size_t)*argument : 0, (char *)handle);
  return 0;
}

static int finalize(void *context) {
  fprintf(output, "finalize %s\n", (char *)context);
  return 0;
}

const struct nccl_profiler SYMBOL(VERSION) = {NAME, {(nccl_init_v4 *)(void (*)(void))init}, start, stop, record_state, finalize};
