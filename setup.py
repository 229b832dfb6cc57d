"""Builds the probe's C library. It is loaded by NCCL and ctypes, never imported, so it suits every Python."""

from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildPlainLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "ccld_probe.hook.libccld",
            sources=sorted(glob("probe/ccld_probe/native/*.c")),
            depends=sorted(glob("probe/ccld_probe/native/*.h")),
            define_macros=[("_GNU_SOURCE", None)],
            extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"],
            # NCCL unloads the plugin with its last communicator, while the ring and the fork handler live on.
            # The soname lets NCCL 2.27.3, which takes no path, find the library that the hook has loaded.
            extra_link_args=["-pthread", "-Wl,-z,nodelete", "-Wl,-z,now", "-Wl,-z,defs", "-Wl,-soname,libccld.so"],
        )
    ],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
