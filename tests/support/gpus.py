"""GPUs for an agent to find, through the real pynvml over the stand-in in nccl_rig/nvml.

gpus = Gpus(lab.folder, rig.library_dir, 4)
lab.agent(analyzer, **gpus.variables)
gpus.place(rank.pid, 2)
gpus.wait_until_watched()
gpus.xid(2, 79)
"""

from support.lab import wait_for

_HEALTHY = {"ecc": 0, "nvlinks": "1111", "sm_mhz": 1980, "max_sm_mhz": 1980, "throttle_reasons": 0, "recovery": 0}


class Gpus:
    """Numbered from 0. They start healthy, with four active NVLinks and no processes."""

    def __init__(self, folder, library_dir, count, *, name="gpus"):
        """Hosts that share a folder need different names."""
        self._state, self._calls = folder / name, folder / f"{name}.calls"
        self._name = name
        self._settings = [dict(_HEALTHY) for _ in range(count)]
        self._processes = [{} for _ in range(count)]
        self._driver = {}
        self.variables = {"LD_LIBRARY_PATH": str(library_dir), "NVML_STANDIN_STATE": str(self._state)}
        self._calls.write_text("")
        self._write()

    def uuid(self, gpu):
        return f"GPU-{self._name}-{gpu}"

    def pci(self, gpu):
        """As the agent spells it."""
        return f"0000:{0x3A + gpu:02x}:00.0"

    def place(self, pid, gpu, used_bytes=1 << 30):
        self._processes[gpu][pid] = used_bytes
        self._write()

    def evict(self, pid, gpu):
        del self._processes[gpu][pid]
        self._write()

    def xid(self, gpu, *xids):
        """As with NVML, only an agent that is already watching hears of them."""
        earlier = self._settings[gpu].get("xids")
        self.set(gpu, xids=",".join(map(str, [earlier, *xids] if earlier else xids)))

    def lose(self, gpu):
        self.set(gpu, lost=1)

    def block(self, gpu, function="all"):
        """Until `set(gpu, block=None)`."""
        self.set(gpu, block=function)

    def set(self, gpu, **settings):
        """Any of the settings in nccl_rig/nvml, such as `ecc=2` or `nvlinks="1101"`. None removes one."""
        self._settings[gpu].update(settings)
        self._write()

    def set_driver(self, **settings):
        """Such as `block="nvmlInit_v2"`, or `nvmlInit_v2=9` for that error code."""
        self._driver.update(settings)
        self._write()

    def calls(self, gpu, function):
        return self._calls.read_text().splitlines().count(f"{gpu} {function}")

    def wait_until_watched(self, *gpus):
        """Until an agent has seen these GPUs, or all, as they are, and so can date what happens next."""
        # The agent asks for the PCIe width after everything that can be a fault.
        signs = ("nvmlDeviceRegisterEvents", "nvmlDeviceGetCurrPcieLinkWidth")
        wait_for(lambda: all(self.calls(gpu, sign) for gpu in gpus or range(len(self._settings)) for sign in signs))

    def _write(self):
        lines = [["driver", *_words(self._driver)]]
        for gpu, (processes, settings) in enumerate(zip(self._processes, self._settings, strict=True)):
            uses = [f"{pid}/{used_bytes}" for pid, used_bytes in processes.items()]
            lines.append([self.uuid(gpu), f"0000{self.pci(gpu).upper()}", *uses, *_words(settings)])
        draft = self._state.with_name(f"{self._name}.draft")
        draft.write_text("".join(" ".join(line) + "\n" for line in lines))
        draft.replace(self._state)


def _words(settings):
    return [f"{name}={value}" for name, value in settings.items() if value is not None]
