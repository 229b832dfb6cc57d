"""Builds the probe's C library, and packs deploy/ into the wheel as ccld/deploy/files.

NCCL and ctypes load the library, and Python never imports it, so one wheel works with every Python version.
"""

import shutil
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py


class BuildPlainLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".so"


class BuildWithDeployFiles(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            packed = Path(self.build_lib, "ccld", "deploy", "files")
            shutil.rmtree(packed, ignore_errors=True)
            shutil.copytree("deploy", packed, ignore=shutil.ignore_patterns("__pycache__"))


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
            # Before glibc 2.34, dlopen is in libdl.
            extra_link_args=[
                *("-pthread", "-Wl,-z,nodelete", "-Wl,-z,now", "-Wl,-z,defs", "-Wl,-soname,libccld.so"),
                *("-Wl,--push-state,--no-as-needed", "-l:libdl.so.2", "-Wl,--pop-state"),
            ],
        )
    ],
    cmdclass={"build_ext": BuildPlainLibrary, "build_py": BuildWithDeployFiles, "bdist_wheel": WheelForAnyPython},
)
