"""One rank's execution. Its host and its compute stream go through the same program, the host in front."""

from .faults import HALTS, spoil
from .operations import ASYNCHRONOUS, DEFERRED, Kernel, Member
from .programs import STEP, SYNC, Launch, Wait


class Rank:
    def __init__(self, number, job, fault, arrive):
        self.number, self.layout, self.fault, self._arrive = number, job.layout, fault, arrive
        self.program = spoil(job.programs[number], fault) if fault else job.programs[number]
        roles = enumerate(job.roles[number].items(), 1)
        self.members = {role: Member(index, communicator, number) for index, (role, communicator) in roles}
        self.host_at = self.device_at = 0
        self.host_limit = fault.place if fault and fault.kind == "stalled" else len(self.program)
        self.struck = False  # its stall or halt has begun
        self.suspended = False
        self.progress = self.operations = self.steps = 0
        self.unfinished = []  # as its ring shows them, oldest first
        self.kernels = {}  # by place
        self._tagged = {}

    @property
    def halted(self):
        return self.struck and self.fault.kind in HALTS

    @property
    def running(self):
        """What it has started and may be waiting for."""
        return [op for op in self.unfinished if op.started and not op.meeting.done and not op.flags & DEFERRED]

    def move(self, host_steps, device_steps):
        """Goes on for so many instructions at most, and says whether anything happened."""
        before = self.progress, self.host_at, self.device_at, self.struck
        while host_steps and self._host_step():
            host_steps -= 1
        for member in self.members.values():
            if member.stream and not self.halted:
                self._run_stream(member)
        while device_steps and not self.struck and self._device_step():
            device_steps -= 1
        return before != (self.progress, self.host_at, self.device_at, self.struck)

    def _host_step(self):
        lead, gone = self.host_at - self.device_at, self.halted and self.fault.kind != "lost_gpu"
        # On gloo the host is the device.
        if gone or not self.layout.gpu or lead >= self.layout.lead or self.host_at == self.host_limit:
            return False
        if self.program[self.host_at] == SYNC and lead:
            return False
        self._issue()
        return True

    def _issue(self):
        instruction = self.program[self.host_at]
        if isinstance(instruction, Launch):
            member = self.members[instruction.role]
            kernel = Kernel([member.submit(call) for call in instruction.calls], instruction.side_stream)
            self.kernels[self.host_at] = kernel
            self.unfinished += kernel.operations
            self.operations += len(kernel.operations)
            self.progress += 1
            if self.layout.gpu or instruction.calls[0].collective:
                member.stream.append(kernel)
            if not self.layout.gpu:
                for operation in kernel.operations:
                    blocking = 0 if instruction.tag is None else ASYNCHRONOUS
                    operation.flags = blocking if operation.call.collective else DEFERRED
                    self._start(operation)
        elif instruction == STEP:
            self.steps += 1
        self.host_at += 1

    def _device_step(self):
        fault = self.fault
        if fault and fault.place == self.device_at and fault.kind in ("stalled", "device_stalled", *HALTS):
            self._strike()
            return False
        if self.device_at == self.host_at:
            if self.layout.gpu or self.host_at == self.host_limit:
                return False
            self._issue()
        instruction = self.program[self.device_at]
        if isinstance(instruction, Launch):
            kernel = self._tagged[instruction.tag] = self.kernels[self.device_at]
            kernel.ready = True
            self._run_stream(self.members[instruction.role])
        elif isinstance(instruction, Wait) and not self._wait(self._tagged[instruction.tag]):
            return False
        self.device_at += 1
        return True

    def _strike(self):
        self.struck = True
        if self.halted and not self.fault.passes:
            for operation in self.unfinished:
                if operation.started and not operation.meeting.done:
                    operation.meeting.holders += (self.number,)

    def _wait(self, kernel):
        if self.layout.gpu or kernel.finished:
            return kernel.finished
        for operation in kernel.operations:
            if operation.flags == DEFERRED or (operation.flags and self.layout.waits_seen):
                operation.flags = 0
                self.progress += 1
            if operation.call.collective or not operation.meeting.done:
                return False
            self._finish(operation)  # gloo shows the end of a send or a receive only to the one who waits for it
        return True

    def _run_stream(self, member):
        while member.stream and (kernel := member.stream[0]).ready:
            for operation in kernel.operations:
                if not operation.started:
                    self._start(operation)
            done = [operation for operation in kernel.operations if operation.meeting.done]
            kernel.finished = len(done) == len(kernel.operations)
            if kernel.finished or not self.layout.fused:
                for operation in done:
                    self._finish(operation)
            if not kernel.finished:
                return
            member.stream.popleft()

    def _start(self, operation):
        operation.member.start(operation)
        self.progress += 1
        self._arrive(self.number, operation)

    def _finish(self, operation):
        if operation in self.unfinished:
            self.unfinished.remove(operation)
            operation.member.finish(operation)
            self.progress += 1
