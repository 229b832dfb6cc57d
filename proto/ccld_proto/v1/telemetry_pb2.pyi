from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Liveness(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LIVENESS_UNSPECIFIED: _ClassVar[Liveness]
    LIVENESS_ALIVE: _ClassVar[Liveness]
    LIVENESS_STOPPED: _ClassVar[Liveness]
    LIVENESS_DEAD: _ClassVar[Liveness]

class Ending(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENDING_UNSPECIFIED: _ClassVar[Ending]
    ENDING_EXIT: _ClassVar[Ending]
    ENDING_EXCEPTION: _ClassVar[Ending]
    ENDING_SIGNAL: _ClassVar[Ending]
    ENDING_EXIT_WITH_HANDLER: _ClassVar[Ending]
LIVENESS_UNSPECIFIED: Liveness
LIVENESS_ALIVE: Liveness
LIVENESS_STOPPED: Liveness
LIVENESS_DEAD: Liveness
ENDING_UNSPECIFIED: Ending
ENDING_EXIT: Ending
ENDING_EXCEPTION: Ending
ENDING_SIGNAL: Ending
ENDING_EXIT_WITH_HANDLER: Ending

class Batch(_message.Message):
    __slots__ = ("host", "ranks", "positions", "timings", "marks")
    HOST_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    host: str
    ranks: _containers.RepeatedCompositeFieldContainer[RankUpdate]
    positions: Positions
    timings: Timings
    marks: Marks
    def __init__(self, host: _Optional[str] = ..., ranks: _Optional[_Iterable[_Union[RankUpdate, _Mapping]]] = ..., positions: _Optional[_Union[Positions, _Mapping]] = ..., timings: _Optional[_Union[Timings, _Mapping]] = ..., marks: _Optional[_Union[Marks, _Mapping]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("run", "stop_on_hang", "once")
    RUN_FIELD_NUMBER: _ClassVar[int]
    STOP_ON_HANG_FIELD_NUMBER: _ClassVar[int]
    ONCE_FIELD_NUMBER: _ClassVar[int]
    run: str
    stop_on_hang: bool
    once: bool
    def __init__(self, run: _Optional[str] = ..., stop_on_hang: _Optional[bool] = ..., once: _Optional[bool] = ...) -> None: ...

class Verdicts(_message.Message):
    __slots__ = ("report", "stop", "ranks_elsewhere")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    RANKS_ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    report: str
    stop: bool
    ranks_elsewhere: int
    def __init__(self, report: _Optional[str] = ..., stop: _Optional[bool] = ..., ranks_elsewhere: _Optional[int] = ...) -> None: ...

class RankUpdate(_message.Message):
    __slots__ = ("process", "identity", "liveness", "progress", "quiet_ns", "operations", "reading", "steps", "collections", "collection_ns", "joins", "joining", "calling", "incomplete", "ending", "exception", "liveness_ns", "memberships", "forgotten", "standstill", "peers", "withdrawn")
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    LIVENESS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    QUIET_NS_FIELD_NUMBER: _ClassVar[int]
    OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    READING_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIONS_FIELD_NUMBER: _ClassVar[int]
    COLLECTION_NS_FIELD_NUMBER: _ClassVar[int]
    JOINS_FIELD_NUMBER: _ClassVar[int]
    JOINING_FIELD_NUMBER: _ClassVar[int]
    CALLING_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    EXCEPTION_FIELD_NUMBER: _ClassVar[int]
    LIVENESS_NS_FIELD_NUMBER: _ClassVar[int]
    MEMBERSHIPS_FIELD_NUMBER: _ClassVar[int]
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    STANDSTILL_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    process: int
    identity: Identity
    liveness: Liveness
    progress: int
    quiet_ns: int
    operations: int
    reading: Reading
    steps: int
    collections: int
    collection_ns: int
    joins: int
    joining: bool
    calling: bool
    incomplete: bool
    ending: Ending
    exception: str
    liveness_ns: int
    memberships: _containers.RepeatedCompositeFieldContainer[Membership]
    forgotten: _containers.RepeatedScalarFieldContainer[int]
    standstill: Standstill
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    withdrawn: bool
    def __init__(self, process: _Optional[int] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., liveness: _Optional[_Union[Liveness, str]] = ..., progress: _Optional[int] = ..., quiet_ns: _Optional[int] = ..., operations: _Optional[int] = ..., reading: _Optional[_Union[Reading, _Mapping]] = ..., steps: _Optional[int] = ..., collections: _Optional[int] = ..., collection_ns: _Optional[int] = ..., joins: _Optional[int] = ..., joining: _Optional[bool] = ..., calling: _Optional[bool] = ..., incomplete: _Optional[bool] = ..., ending: _Optional[_Union[Ending, str]] = ..., exception: _Optional[str] = ..., liveness_ns: _Optional[int] = ..., memberships: _Optional[_Iterable[_Union[Membership, _Mapping]]] = ..., forgotten: _Optional[_Iterable[int]] = ..., standstill: _Optional[_Union[Standstill, _Mapping]] = ..., peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., withdrawn: _Optional[bool] = ...) -> None: ...

class Reading(_message.Message):
    __slots__ = ("first", "end", "dropped")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    first: int
    end: int
    dropped: int
    def __init__(self, first: _Optional[int] = ..., end: _Optional[int] = ..., dropped: _Optional[int] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ("job", "launch", "name", "user", "run", "rank", "world_size", "pid", "hang_after_s", "age_ns", "gpu", "local_world_size")
    JOB_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    HANG_AFTER_S_FIELD_NUMBER: _ClassVar[int]
    AGE_NS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    LOCAL_WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    job: str
    launch: str
    name: str
    user: str
    run: str
    rank: int
    world_size: int
    pid: int
    hang_after_s: float
    age_ns: int
    gpu: Gpu
    local_world_size: int
    def __init__(self, job: _Optional[str] = ..., launch: _Optional[str] = ..., name: _Optional[str] = ..., user: _Optional[str] = ..., run: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., pid: _Optional[int] = ..., hang_after_s: _Optional[float] = ..., age_ns: _Optional[int] = ..., gpu: _Optional[_Union[Gpu, _Mapping]] = ..., local_world_size: _Optional[int] = ...) -> None: ...

class Gpu(_message.Message):
    __slots__ = ("uuid", "index", "pci")
    UUID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PCI_FIELD_NUMBER: _ClassVar[int]
    uuid: str
    index: int
    pci: str
    def __init__(self, uuid: _Optional[str] = ..., index: _Optional[int] = ..., pci: _Optional[str] = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("number", "id", "local_rank", "size", "name", "gpu_clock")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LOCAL_RANK_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GPU_CLOCK_FIELD_NUMBER: _ClassVar[int]
    number: int
    id: int
    local_rank: int
    size: int
    name: str
    gpu_clock: bool
    def __init__(self, number: _Optional[int] = ..., id: _Optional[int] = ..., local_rank: _Optional[int] = ..., size: _Optional[int] = ..., name: _Optional[str] = ..., gpu_clock: _Optional[bool] = ...) -> None: ...

class Positions(_message.Message):
    __slots__ = ("rank", "communicator", "flags", "calls", "settled_call", "submitted", "started", "completed", "timed", "untimed")
    RANK_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATOR_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SETTLED_CALL_FIELD_NUMBER: _ClassVar[int]
    SUBMITTED_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    COMPLETED_FIELD_NUMBER: _ClassVar[int]
    TIMED_FIELD_NUMBER: _ClassVar[int]
    UNTIMED_FIELD_NUMBER: _ClassVar[int]
    rank: _containers.RepeatedScalarFieldContainer[int]
    communicator: _containers.RepeatedScalarFieldContainer[int]
    flags: _containers.RepeatedScalarFieldContainer[int]
    calls: _containers.RepeatedScalarFieldContainer[int]
    settled_call: _containers.RepeatedScalarFieldContainer[int]
    submitted: _containers.RepeatedScalarFieldContainer[int]
    started: _containers.RepeatedScalarFieldContainer[int]
    completed: _containers.RepeatedScalarFieldContainer[int]
    timed: _containers.RepeatedScalarFieldContainer[int]
    untimed: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rank: _Optional[_Iterable[int]] = ..., communicator: _Optional[_Iterable[int]] = ..., flags: _Optional[_Iterable[int]] = ..., calls: _Optional[_Iterable[int]] = ..., settled_call: _Optional[_Iterable[int]] = ..., submitted: _Optional[_Iterable[int]] = ..., started: _Optional[_Iterable[int]] = ..., completed: _Optional[_Iterable[int]] = ..., timed: _Optional[_Iterable[int]] = ..., untimed: _Optional[_Iterable[int]] = ...) -> None: ...

class Timings(_message.Message):
    __slots__ = ("rank", "communicator", "sequence", "clock_ns", "busy_ns", "idle_ns", "bytes", "step")
    RANK_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATOR_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    CLOCK_NS_FIELD_NUMBER: _ClassVar[int]
    BUSY_NS_FIELD_NUMBER: _ClassVar[int]
    IDLE_NS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    rank: _containers.RepeatedScalarFieldContainer[int]
    communicator: _containers.RepeatedScalarFieldContainer[int]
    sequence: _containers.RepeatedScalarFieldContainer[int]
    clock_ns: _containers.RepeatedScalarFieldContainer[int]
    busy_ns: _containers.RepeatedScalarFieldContainer[int]
    idle_ns: _containers.RepeatedScalarFieldContainer[int]
    bytes: _containers.RepeatedScalarFieldContainer[int]
    step: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rank: _Optional[_Iterable[int]] = ..., communicator: _Optional[_Iterable[int]] = ..., sequence: _Optional[_Iterable[int]] = ..., clock_ns: _Optional[_Iterable[int]] = ..., busy_ns: _Optional[_Iterable[int]] = ..., idle_ns: _Optional[_Iterable[int]] = ..., bytes: _Optional[_Iterable[int]] = ..., step: _Optional[_Iterable[int]] = ...) -> None: ...

class Marks(_message.Message):
    __slots__ = ("rank", "communicator", "call", "hash")
    RANK_FIELD_NUMBER: _ClassVar[int]
    COMMUNICATOR_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    HASH_FIELD_NUMBER: _ClassVar[int]
    rank: _containers.RepeatedScalarFieldContainer[int]
    communicator: _containers.RepeatedScalarFieldContainer[int]
    call: _containers.RepeatedScalarFieldContainer[int]
    hash: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rank: _Optional[_Iterable[int]] = ..., communicator: _Optional[_Iterable[int]] = ..., call: _Optional[_Iterable[int]] = ..., hash: _Optional[_Iterable[int]] = ...) -> None: ...

class Standstill(_message.Message):
    __slots__ = ("pending", "calls", "unconfirmed")
    PENDING_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    pending: _containers.RepeatedCompositeFieldContainer[Operation]
    calls: _containers.RepeatedCompositeFieldContainer[Operation]
    unconfirmed: bool
    def __init__(self, pending: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., calls: _Optional[_Iterable[_Union[Operation, _Mapping]]] = ..., unconfirmed: _Optional[bool] = ...) -> None: ...

class Operation(_message.Message):
    __slots__ = ("communicator", "function", "dtype", "flags", "peer", "bytes", "call", "sequence", "started")
    COMMUNICATOR_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    communicator: int
    function: int
    dtype: int
    flags: int
    peer: int
    bytes: int
    call: int
    sequence: int
    started: bool
    def __init__(self, communicator: _Optional[int] = ..., function: _Optional[int] = ..., dtype: _Optional[int] = ..., flags: _Optional[int] = ..., peer: _Optional[int] = ..., bytes: _Optional[int] = ..., call: _Optional[int] = ..., sequence: _Optional[int] = ..., started: _Optional[bool] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("communicator", "peer", "sends", "receives", "sends_started", "receives_started")
    COMMUNICATOR_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    SENDS_FIELD_NUMBER: _ClassVar[int]
    RECEIVES_FIELD_NUMBER: _ClassVar[int]
    SENDS_STARTED_FIELD_NUMBER: _ClassVar[int]
    RECEIVES_STARTED_FIELD_NUMBER: _ClassVar[int]
    communicator: int
    peer: int
    sends: int
    receives: int
    sends_started: int
    receives_started: int
    def __init__(self, communicator: _Optional[int] = ..., peer: _Optional[int] = ..., sends: _Optional[int] = ..., receives: _Optional[int] = ..., sends_started: _Optional[int] = ..., receives_started: _Optional[int] = ...) -> None: ...
