/* Functions of CUDA's driver that programs find in libcuda.so.1 by name. Each shares its state with the runtime's twin. */
#include "capture.h"

EXPORTED int cuThreadExchangeStreamCaptureMode(enum capture_mode *mode) {
    *mode = capture_exchange_mode(*mode);
    return SUCCESS;
}
