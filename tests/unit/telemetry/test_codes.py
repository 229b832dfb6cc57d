"""The codes that the agent and the analyzer use are those that the probe's C library writes."""

import re

from ccld_proto import codes
from support.paths import ROOT

HEADER = (ROOT / "probe/ccld_probe/native/ring_format.h").read_text()


def enum(name):
    body = re.search(rf"enum {name} {{(.*?)}};", re.sub(r"/\*.*?\*/", "", HEADER, flags=re.DOTALL), re.DOTALL)[1]
    return re.findall(r"(\w+)(?: = (\d+))?", body)


def test_functions_and_data_types_are_in_the_order_of_the_c_header():
    assert [name.removeprefix("DTYPE_").lower() for name, _ in enum("dtype")] == list(codes.DTYPE_NAMES)
    functions = [name.removeprefix("FUNCTION_") for name, _ in enum("function")]
    assert [name.lower() for name in functions[1:]] == list(codes.FUNCTION_NAMES[1:])
    assert [getattr(codes, name) for name in ("FUNCTION_OTHER", *functions[1:])] == list(range(len(functions)))


def test_flags_have_the_values_of_the_c_header():
    flags = enum("operation_flag") + enum("communicator_flag")
    assert flags and all(getattr(codes, name.removeprefix("OPERATION_")) == int(value) for name, value in flags)
