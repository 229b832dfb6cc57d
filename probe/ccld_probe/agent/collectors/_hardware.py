"""The health of this node's GPUs and InfiniBand ports, as last seen."""

import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

from ccld_proto.v1 import telemetry_pb2 as wire

from ._infiniband import Infiniband
from ._nvml import Nvml
from ._utilisation import Use

# When every device fails in the same way, the first few say it all.
_MOST_TROUBLES = 4


class Hardware:
    """No method blocks: drivers are asked on daemon threads, because they hang on the very device that has failed."""

    def __init__(self) -> None:
        self.sysfs = sysfs = Path(os.environ.get("CCLD_SYSFS") or "/sys")
        self._closed = threading.Event()
        self._nvml = Nvml(sysfs, self._closed)
        self._infiniband = Infiniband(sysfs, self._closed)

    @property
    def gpus_by_pid(self) -> Mapping[int, wire.Gpu]:
        return self._nvml.gpus_by_pid()

    @property
    def gpus_in_use(self) -> list[int]:
        """The indices of those that have a compute process, or whose memory was in use at the first look."""
        return self._nvml.in_use()

    @property
    def looks(self) -> int:
        """How often the slowest device has been read."""
        return min(self._nvml.looks(), self._infiniband.looks())

    def follow_gpu_use(self, surveys: Mapping[int, float]) -> Mapping[int, Use]:
        """Samples the GPUs of these pids and no others, and returns the use of those that have a GPU to themselves.

        Each pid comes with the time at which its survey began.
        """
        return self._nvml.follow_use(surveys)

    def working(self) -> dict[str, bool]:
        nvml = {"nvml": not any(self._nvml.troubles())} if self._nvml.expected else {}
        return nvml | {"infiniband": not any(self._infiniband.troubles())}

    def snapshot(self) -> wire.Hardware:
        return wire.Hardware(
            gpus=self._nvml.gpus(),
            ports=self._infiniband.ports(),
            collectors=[
                _health("nvml", self._nvml.troubles()),
                _health("infiniband", self._infiniband.troubles()),
            ],
        )

    def close(self) -> None:
        """NVML is not shut down, since that could block, or free what a blocked call still uses."""
        self._closed.set()


def _health(name: str, troubles: Iterable[str]) -> wire.CollectorHealth:
    return wire.CollectorHealth(
        name=name, error="; ".join([trouble for trouble in troubles if trouble][:_MOST_TROUBLES])
    )
