/* Linked into the tests' NVML stand-in with --wrap, so that parsing its state file is not taken for the agent's work.
 * Most of the agent's questions are about NVLinks, and those are answered from the state that the thread last read. */
#include <string.h>

#include "state.h"

int __real_enter_gpu(const char *function, handle device, struct gpu *gpu);

INTERNAL int __wrap_enter_gpu(const char *function, handle device, struct gpu *gpu) {
  static _Thread_local struct gpu known;
  static _Thread_local handle known_device;
  if (device != known_device || strcmp(function, "nvmlDeviceGetNvLinkState")) {
    int status = __real_enter_gpu(function, device, &known);
    known_device = status == SUCCESS ? device : 0;
    if (status != SUCCESS) return status;
  }
  *gpu = known;
  return SUCCESS;
}
