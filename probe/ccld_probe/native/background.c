/* Marks the communicators that background threads call. hook/_roles.py says which threads those are. */
#include <pthread.h>

#include "probe.h"

/* The background thread that is inside a call which the plugin records, or 0. Of two at once, one counts as the step's. */
static _Atomic pthread_t background_thread;

void communicator_set_background(struct communicator *communicator, bool background) {
  if (!(LOAD(communicator->flags) & COMMUNICATOR_BACKGROUND) == !background) return;
  if (!background) atomic_fetch_and(&communicator->flags, ~(uint32_t)COMMUNICATOR_BACKGROUND);
  /* An operation of the step that is still running keeps its communicator in the step. */
  else if (!occupancy_running(&communicator->occupancy)) atomic_fetch_or(&communicator->flags, COMMUNICATOR_BACKGROUND);
}

void communicator_take_role(struct communicator *communicator) {
  pthread_t thread = background_thread;
  communicator_set_background(communicator, thread && pthread_equal(thread, pthread_self()));
}

EXPORT void ccld_background(uint32_t number, int background) {
  struct communicator *communicator = communicator_find(LOAD(the_ring), number);
  if (communicator) communicator_set_background(communicator, background);
}

EXPORT void ccld_calling_in_background(int entering) {
  pthread_t self = pthread_self();
  if (entering) background_thread = self;
  else atomic_compare_exchange_strong(&background_thread, &self, 0);
}
