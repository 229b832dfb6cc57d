"""Follows one job's diagnoses, and remembers every change."""

import time

from support.lab import verdict


def ranks(diagnoses, side):
    """Several culprits may come as one diagnosis or as several."""
    return sorted({named["rank"] for diagnosis in diagnoses for named in diagnosis[side]}, key=str)


class Watch:
    # Agents report once a second. Looking costs CPU, which parallel tests are short of.
    look_every_s = 0.2

    def __init__(self, read):
        self._read = read
        self.changes = [(time.monotonic(), [])]

    def __str__(self):
        lines = []
        for at, diagnoses in self.changes[1:]:
            for diagnosis in diagnoses:
                life = f"{diagnosis['id'][:6]} {diagnosis['severity']} {diagnosis['resolution'] or 'open'}"
                lines.append(f"{at - self.changes[0][0]:5.1f} s {life} {verdict(diagnosis)}: {diagnosis['summary']}")
        return "\n".join(lines) or "no diagnosis"

    @property
    def latest(self):
        return self.changes[-1][1]

    @property
    def ever(self):
        """Every version of every diagnosis."""
        return [diagnosis for _, diagnoses in self.changes for diagnosis in diagnoses]

    def look(self):
        if (diagnoses := self._read()) != self.latest:
            self.changes.append((time.monotonic(), diagnoses))
        return diagnoses

    def until(self, condition, patience_s):
        """Whether `condition(diagnoses)` came true in time."""
        deadline = time.monotonic() + patience_s
        while not condition(self.look()):
            if time.monotonic() > deadline:
                return False
            time.sleep(self.look_every_s)
        return True

    def keep_on(self, seconds):
        self.until(lambda _: False, seconds)

    def first(self, condition):
        return next((at for at, diagnoses in self.changes if condition(diagnoses)), None)
