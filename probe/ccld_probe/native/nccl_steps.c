/* NCCL's network steps, as counters. One proxy thread owns a link, and it drives the NIC, so these use plain stores
 * and read the clock only when the wire turns busy or free. */
#include "nccl_interface.h"
#include "probe.h"

void link_step_changed(struct link *link, int state, uint64_t bytes) {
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

void link_step_stopped(struct link *link) {
  BUMP(link->done, 1);
  uint64_t since_ns = LOAD(link->wire_since_ns);
  if (!since_ns || LOAD(link->done) < LOAD(link->moved)) return;
  BUMP(link->wire_ns, host_ns() - since_ns);
  STORE(link->wire_since_ns, 0);
}
