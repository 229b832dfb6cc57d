"""A ring's records in words."""

from ccld_analyzer.state.operations import dtype_name, function_name
from ccld_probe.agent.ring import layout
from ccld_probe.agent.ring.reader import Ring


def finished(lab, rank):
    """The rank's finished operations, in the order in which they were submitted."""
    (path,) = lab.rings.glob(f"{rank.pid}-*.ring")
    ring = Ring(path)
    records = ring.new_records(ring.header(), last_time=True)
    ring.close()
    records = records[records["kind"] == layout.RECORD_FINISH]
    return records[records["submitted_ns"].argsort(kind="stable")]


def spelled(records):
    return [(function_name(r["function"]), dtype_name(r["dtype"]), int(r["bytes"]), int(r["peer"])) for r in records]
