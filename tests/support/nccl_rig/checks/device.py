"""Checks one process's GPU against CUDA's documented behaviour, and its compute against the CPU's."""

import contextlib
import copy
import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from running import error_of, run_checks
from torch import nn
from torch.testing import assert_close

CUDA = ctypes.CDLL("libcuda.so.1")
INVALID_HANDLE, NOT_READY, UNJOINED, ISOLATION, WRONG_THREAD = 400, 600, 904, 905, 908
RELAXED = 2


def handle(thing):
    return ctypes.c_void_p(thing.cuda_event if isinstance(thing, torch.cuda.Event) else thing.cuda_stream)


def status_of(function, *arguments):
    status = function(*arguments)
    CUDA.cudaGetLastError()
    return status


@contextlib.contextmanager
def stream_held():
    """Keep the current stream from going on, with a host function that waits for a semaphore."""
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(32)
    libc.sem_init(semaphore, 0, 0)
    CUDA.cudaLaunchHostFunc(handle(torch.cuda.current_stream()), libc.sem_wait, semaphore)
    try:
        yield
    finally:
        libc.sem_post(semaphore)
        torch.cuda.synchronize()


def recorded(**options):
    event = torch.cuda.Event(**options)
    event.record()
    return event


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments).result()


def error_of_capture(inside, mode="global"):
    def capture():
        with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
            torch.cuda._sleep(1)
            inside()

    return error_of(capture)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)
        self.image = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2), nn.MaxPool2d(1))
        self.head = nn.Sequential(nn.RMSNorm(8), nn.SiLU(), nn.Linear(8, 11))

    def forward(self, tokens):
        hidden = self.image(self.attention(self.embedding(tokens)).unsqueeze(1)).mean(1)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), tokens.flatten())


def train(model, optimizer, tokens):
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def check_one_gpu():
    assert torch.cuda.is_available()
    assert torch.cuda.device_count() == 1
    assert torch.cuda.get_device_properties(0).clock_rate == 10**6


def check_training_runs_ahead_and_matches_the_cpu():
    tokens = torch.randint(11, (4, 6))
    for options in ({"foreach": True}, {"fused": True}):
        model = Mixed()
        twin = copy.deepcopy(model).cuda()
        pinned = tokens.pin_memory()
        CUDA.streams_limit_launches(10**6)
        with stream_held():
            losses = train(twin, torch.optim.AdamW(twin.parameters(), **options), pinned.cuda(non_blocking=True))
            assert not torch.cuda.current_stream().query()
        CUDA.streams_limit_launches(1024)
        assert_close(losses.cpu(), train(model, torch.optim.AdamW(model.parameters()), tokens), atol=1e-4, rtol=0)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cuda", dtype):
            loss = twin(tokens.cuda())
            twin.head(twin.embedding.weight).softmax(-1).sum().backward()
        loss.backward()
        assert_close(loss.cpu(), model(tokens), atol=0.1, rtol=0)


def check_shapes_that_depend_on_values():
    values = torch.tensor([3, 0, 3, 1], device="cuda") * 2
    assert values[values > 0].tolist() == [6, 6, 2]
    assert values.unique().tolist() == [0, 2, 6]
    assert values.repeat_interleave(values // 2).numel() == 7
    assert torch.nonzero(values, out=values.new_empty(0)).flatten().tolist() == [0, 2, 3]
    assert [len(torch.arange(end, device="cuda")) for end in (2, 5)] == [2, 5]
    assert (6 // values[values > 0]).tolist() == [1, 1, 3]


def check_a_loader_that_forks_and_pins():
    loader = torch.utils.data.DataLoader(torch.arange(8.0), batch_size=2, num_workers=1, pin_memory=True)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in loader if batch.is_pinned()) == 28


def check_random_numbers_follow_the_cuda_seed():
    def draw():
        return nn.functional.dropout(torch.randn(64, device="cuda"))

    torch.manual_seed(1)
    on_host = torch.get_rng_state()
    first, second = draw(), draw()
    assert not first.equal(second)
    assert torch.get_rng_state().equal(on_host)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = draw()
    torch.cuda.manual_seed(1)
    for expected in (first, second):
        graph.replay()
        assert replayed.equal(expected)


def check_the_launch_queue_is_finite():
    launched = []

    def launch():
        for _ in range(2000):
            torch.cuda._sleep(1)
            launched.append(None)

    with stream_held():
        (thread := threading.Thread(target=launch)).start()
        while len(launched) < 1023:
            time.sleep(0.01)
        thread.join(0.1)
        assert len(launched) == 1023
    thread.join()


def check_event_times():
    def status(start, end):
        return status_of(CUDA.cudaEventElapsedTime, ctypes.byref(ctypes.c_float()), handle(start), handle(end))

    with stream_held():
        start = recorded(enable_timing=True)
        for _ in range(100):
            torch.cuda._sleep(10**6)
        end, untimed = recorded(enable_timing=True), recorded()
        assert not end.query()
        assert status(start, end) == NOT_READY
    assert start.elapsed_time(end) == 100
    assert status(start, untimed) == INVALID_HANDLE


def check_unsafe_calls_fail_the_captures_that_forbid_them():
    start, end = recorded(enable_timing=True), recorded(enable_timing=True)
    end.synchronize()
    calls = [
        (CUDA.cudaEventQuery, handle(end)),
        (CUDA.cudaEventSynchronize, handle(end)),
        (CUDA.cudaEventElapsedTime, ctypes.byref(ctypes.c_float()), handle(start), handle(end)),
        (CUDA.cudaStreamSynchronize, None),
        (CUDA.cudaMalloc, ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(8)),
    ]

    def relaxed(*call):
        CUDA.cudaThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED)))
        return status_of(*call)

    for call in calls:
        here, there = (lambda call=call: status_of(*call)), (lambda call=call: in_another_thread(status_of, *call))
        assert "previous error during capture" in error_of_capture(there)
        assert "previous error during capture" in error_of_capture(here, "thread_local")
        assert not error_of_capture(there, "thread_local")
        assert not error_of_capture(here, "relaxed")
        assert not error_of_capture(lambda call=call: in_another_thread(relaxed, *call))
    assert error_of_capture(lambda: in_another_thread(error_of, end.query))


def check_what_no_capture_allows():
    for inside in (
        torch.cuda.synchronize,
        lambda: torch.cuda.current_stream().synchronize(),
        lambda: recorded().query(),
    ):
        assert error_of_capture(lambda inside=inside: error_of(inside), "relaxed")

    origin, side, graph = torch.cuda.Stream(), torch.cuda.Stream(), ctypes.byref(ctypes.c_void_p())
    earlier = recorded()
    CUDA.cudaStreamBeginCapture(handle(origin), 0)
    assert status_of(CUDA.cudaStreamWaitEvent, handle(origin), handle(earlier), 0) == ISOLATION
    assert in_another_thread(CUDA.cudaStreamEndCapture, handle(origin), graph) == WRONG_THREAD

    CUDA.cudaStreamBeginCapture(handle(origin), 0)
    side.wait_stream(origin)
    with torch.cuda.stream(side):
        torch.cuda._sleep(1)
    assert status_of(CUDA.cudaStreamEndCapture, handle(origin), graph) == UNJOINED


def check_kernels_that_cannot_run_raise():
    """Run last: as on a GPU, a kernel's failure lasts."""
    values = torch.ones(2, device="cuda")
    assert "cannot run this kernel" in error_of(torch._fused_dropout, values, 0.5)
    assert "same device" in error_of(torch.add, values, torch.ones(2))
    assert "must match" in error_of(torch.add, values, torch.ones(3, device="cuda"))
    outside = torch.tensor([2], device="cuda")
    assert "device-side assert" in error_of(lambda: values[outside].tolist())


if __name__ == "__main__":
    run_checks(globals())
