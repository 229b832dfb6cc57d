"""Cgroups that can be frozen. Each is a child of the caller's own, made and removed in private namespaces."""

import contextlib
import functools
import subprocess
import tempfile

# By version: how to mount the hierarchy, the file that freezes, and what freezes and thaws.
_HIERARCHIES = {
    1: ("-t cgroup -o freezer", "freezer.state", "FROZEN", "THAWED"),
    2: ("-t cgroup2", "cgroup.freeze", "1", "0"),
}
# It writes each line of its input to a file of the cgroup. At the end of its input it lets the processes go.
_KEEPER = """
mount {options} none "$1" && cd "$1" && group=$(mktemp -d -p . ccld-test-XXXXXX) && chmod 755 $group || exit
echo made
while read -r name value; do echo $value > $group/$name && echo done || echo failed; done
echo {thawed} > $group/{switch}
for _ in $(seq 100); do
    for pid in $(cat $group/cgroup.procs); do echo $pid > cgroup.procs; done
    rmdir $group && exit
    sleep 0.1
done
"""


class Freezer(contextlib.AbstractContextManager):
    def __init__(self, version):
        options, self._switch, self._frozen, self._thawed = _HIERARCHIES[version]
        self._place = tempfile.TemporaryDirectory()
        script = _KEEPER.format(options=options, switch=self._switch, thawed=self._thawed)
        command = ["unshare", "--cgroup", "--mount", "sh", "-c", script, "keeper", self._place.name]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self.works = self._keeper.stdout.readline() == "made\n"

    def __exit__(self, *_):
        self._keeper.communicate()
        self._place.cleanup()

    def add(self, pids):
        for pid in pids:
            self._write("cgroup.procs", pid)

    def freeze(self):
        self._write(self._switch, self._frozen)

    def thaw(self):
        self._write(self._switch, self._thawed)

    def _write(self, name, value):
        print(name, value, file=self._keeper.stdin)
        assert self._keeper.stdout.readline() == "done\n"


@functools.cache
def versions():
    """Lists the versions that this user can use, of those that the machine has mounted."""
    with open("/proc/self/mounts") as file:
        mounts = [line.split()[2:4] for line in file]
    mounted = {1 for kind, options in mounts if kind == "cgroup" and "freezer" in options.split(",")}
    mounted |= {2 for kind, _ in mounts if kind == "cgroup2"}
    usable = []
    for version in sorted(mounted):
        with Freezer(version) as freezer:
            usable += [version] * freezer.works
    return usable
