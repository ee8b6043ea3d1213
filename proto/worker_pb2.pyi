from . import coordinator_pb2 as _coordinator_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerEvent(_message.Message):
    __slots__ = ("hello", "report", "result", "findings", "leaving", "number", "received")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FINDINGS_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    report: StageReport
    result: StepResult
    findings: Findings
    leaving: bool
    number: int
    received: int
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., report: _Optional[_Union[StageReport, _Mapping]] = ..., result: _Optional[_Union[StepResult, _Mapping]] = ..., findings: _Optional[_Union[Findings, _Mapping]] = ..., leaving: _Optional[bool] = ..., number: _Optional[int] = ..., received: _Optional[int] = ...) -> None: ...

class WorkerOrder(_message.Message):
    __slots__ = ("load", "unload", "step", "end_iterations", "survey", "relink", "release", "drained", "farewell", "revoked", "callback", "load_training", "optimizer_step", "number", "received")
    LOAD_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    END_ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    RELINK_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    FAREWELL_FIELD_NUMBER: _ClassVar[int]
    REVOKED_FIELD_NUMBER: _ClassVar[int]
    CALLBACK_FIELD_NUMBER: _ClassVar[int]
    LOAD_TRAINING_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_STEP_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    load: LoadStage
    unload: Unload
    step: Step
    end_iterations: EndIterations
    survey: Survey
    relink: Relink
    release: bool
    drained: bool
    farewell: bool
    revoked: Revoked
    callback: Callback
    load_training: LoadTraining
    optimizer_step: OptimizerStep
    number: int
    received: int
    def __init__(self, load: _Optional[_Union[LoadStage, _Mapping]] = ..., unload: _Optional[_Union[Unload, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., end_iterations: _Optional[_Union[EndIterations, _Mapping]] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ..., relink: _Optional[_Union[Relink, _Mapping]] = ..., release: _Optional[bool] = ..., drained: _Optional[bool] = ..., farewell: _Optional[bool] = ..., revoked: _Optional[_Union[Revoked, _Mapping]] = ..., callback: _Optional[_Union[Callback, _Mapping]] = ..., load_training: _Optional[_Union[LoadTraining, _Mapping]] = ..., optimizer_step: _Optional[_Union[OptimizerStep, _Mapping]] = ..., number: _Optional[int] = ..., received: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("name", "may_rename", "labels", "problem", "address", "machine", "devices", "passed_over", "gpu_layers", "overrides", "rule_id", "version", "instance", "resumes", "is_returning", "holdings", "is_drained", "host_memory", "other_addresses", "peer_id", "has_cpu_for_training")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    MAY_RENAME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PASSED_OVER_FIELD_NUMBER: _ClassVar[int]
    GPU_LAYERS_FIELD_NUMBER: _ClassVar[int]
    OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    RULE_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    RESUMES_FIELD_NUMBER: _ClassVar[int]
    IS_RETURNING_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    IS_DRAINED_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    OTHER_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    HAS_CPU_FOR_TRAINING_FIELD_NUMBER: _ClassVar[int]
    name: str
    may_rename: bool
    labels: _containers.ScalarMap[str, str]
    problem: str
    address: str
    machine: str
    devices: _containers.RepeatedCompositeFieldContainer[DeviceOffer]
    passed_over: _containers.RepeatedScalarFieldContainer[str]
    gpu_layers: int
    overrides: _containers.RepeatedCompositeFieldContainer[_coordinator_pb2.Override]
    rule_id: str
    version: str
    instance: str
    resumes: bool
    is_returning: bool
    holdings: _containers.RepeatedCompositeFieldContainer[Holding]
    is_drained: bool
    host_memory: int
    other_addresses: _containers.RepeatedScalarFieldContainer[str]
    peer_id: str
    has_cpu_for_training: bool
    def __init__(self, name: _Optional[str] = ..., may_rename: _Optional[bool] = ..., labels: _Optional[_Mapping[str, str]] = ..., problem: _Optional[str] = ..., address: _Optional[str] = ..., machine: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[DeviceOffer, _Mapping]]] = ..., passed_over: _Optional[_Iterable[str]] = ..., gpu_layers: _Optional[int] = ..., overrides: _Optional[_Iterable[_Union[_coordinator_pb2.Override, _Mapping]]] = ..., rule_id: _Optional[str] = ..., version: _Optional[str] = ..., instance: _Optional[str] = ..., resumes: _Optional[bool] = ..., is_returning: _Optional[bool] = ..., holdings: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ..., is_drained: _Optional[bool] = ..., host_memory: _Optional[int] = ..., other_addresses: _Optional[_Iterable[str]] = ..., peer_id: _Optional[str] = ..., has_cpu_for_training: _Optional[bool] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("file_identity", "epoch", "first_layer", "last_layer", "goal")
    FILE_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAST_LAYER_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    file_identity: str
    epoch: int
    first_layer: int
    last_layer: int
    goal: str
    def __init__(self, file_identity: _Optional[str] = ..., epoch: _Optional[int] = ..., first_layer: _Optional[int] = ..., last_layer: _Optional[int] = ..., goal: _Optional[str] = ...) -> None: ...

class Revoked(_message.Message):
    __slots__ = ("identities",)
    IDENTITIES_FIELD_NUMBER: _ClassVar[int]
    identities: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, identities: _Optional[_Iterable[str]] = ...) -> None: ...

class DeviceOffer(_message.Message):
    __slots__ = ("backend", "name", "memory_pool", "free_memory", "memory_limit", "nominal_speed", "max_rows", "trains")
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_POOL_FIELD_NUMBER: _ClassVar[int]
    FREE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    NOMINAL_SPEED_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    TRAINS_FIELD_NUMBER: _ClassVar[int]
    backend: str
    name: str
    memory_pool: str
    free_memory: int
    memory_limit: int
    nominal_speed: float
    max_rows: int
    trains: bool
    def __init__(self, backend: _Optional[str] = ..., name: _Optional[str] = ..., memory_pool: _Optional[str] = ..., free_memory: _Optional[int] = ..., memory_limit: _Optional[int] = ..., nominal_speed: _Optional[float] = ..., max_rows: _Optional[int] = ..., trains: _Optional[bool] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ("id", "model", "peers", "fetch_layers")
    class PeersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Routes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Routes, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    FETCH_LAYERS_FIELD_NUMBER: _ClassVar[int]
    id: int
    model: Model
    peers: _containers.MessageMap[str, Routes]
    fetch_layers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., peers: _Optional[_Mapping[str, Routes]] = ..., fetch_layers: _Optional[_Iterable[int]] = ...) -> None: ...

class Route(_message.Message):
    __slots__ = ("worker", "identity", "peer_id", "way", "address")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    WAY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    worker: str
    identity: str
    peer_id: str
    way: str
    address: str
    def __init__(self, worker: _Optional[str] = ..., identity: _Optional[str] = ..., peer_id: _Optional[str] = ..., way: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class Routes(_message.Message):
    __slots__ = ("routes",)
    ROUTES_FIELD_NUMBER: _ClassVar[int]
    routes: _containers.RepeatedCompositeFieldContainer[Route]
    def __init__(self, routes: _Optional[_Iterable[_Union[Route, _Mapping]]] = ...) -> None: ...

class ReverseRequest(_message.Message):
    __slots__ = ("route", "ticket")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    route: Route
    ticket: str
    def __init__(self, route: _Optional[_Union[Route, _Mapping]] = ..., ticket: _Optional[str] = ...) -> None: ...

class Callback(_message.Message):
    __slots__ = ("ticket", "identity", "address")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    identity: str
    address: str
    def __init__(self, ticket: _Optional[str] = ..., identity: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class Findings(_message.Message):
    __slots__ = ("id", "problem", "speeds", "links", "stored_layers", "declined_layers")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SPEEDS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    STORED_LAYERS_FIELD_NUMBER: _ClassVar[int]
    DECLINED_LAYERS_FIELD_NUMBER: _ClassVar[int]
    id: int
    problem: str
    speeds: _containers.RepeatedCompositeFieldContainer[Speed]
    links: _containers.RepeatedCompositeFieldContainer[_coordinator_pb2.LinkStatus]
    stored_layers: _containers.RepeatedScalarFieldContainer[int]
    declined_layers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[int] = ..., problem: _Optional[str] = ..., speeds: _Optional[_Iterable[_Union[Speed, _Mapping]]] = ..., links: _Optional[_Iterable[_Union[_coordinator_pb2.LinkStatus, _Mapping]]] = ..., stored_layers: _Optional[_Iterable[int]] = ..., declined_layers: _Optional[_Iterable[int]] = ...) -> None: ...

class Speed(_message.Message):
    __slots__ = ("single", "batched", "products", "attention", "streamed")
    SINGLE_FIELD_NUMBER: _ClassVar[int]
    BATCHED_FIELD_NUMBER: _ClassVar[int]
    PRODUCTS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    STREAMED_FIELD_NUMBER: _ClassVar[int]
    single: float
    batched: float
    products: float
    attention: float
    streamed: float
    def __init__(self, single: _Optional[float] = ..., batched: _Optional[float] = ..., products: _Optional[float] = ..., attention: _Optional[float] = ..., streamed: _Optional[float] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ("padding",)
    PADDING_FIELD_NUMBER: _ClassVar[int]
    padding: bytes
    def __init__(self, padding: _Optional[bytes] = ...) -> None: ...

class Pong(_message.Message):
    __slots__ = ("peer_id",)
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    peer_id: str
    def __init__(self, peer_id: _Optional[str] = ...) -> None: ...

class StageAddress(_message.Message):
    __slots__ = ("pipeline", "epoch", "stage")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    epoch: int
    stage: int
    def __init__(self, pipeline: _Optional[str] = ..., epoch: _Optional[int] = ..., stage: _Optional[int] = ...) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ("name", "type", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., type: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("key", "name", "metadata_json", "tensors", "file_identity", "additions", "features")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    METADATA_JSON_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    FILE_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ADDITIONS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    key: str
    name: str
    metadata_json: str
    tensors: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    file_identity: str
    additions: str
    features: Features
    def __init__(self, key: _Optional[str] = ..., name: _Optional[str] = ..., metadata_json: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ..., file_identity: _Optional[str] = ..., additions: _Optional[str] = ..., features: _Optional[_Union[Features, _Mapping]] = ...) -> None: ...

class Features(_message.Message):
    __slots__ = ("kv_quant", "cache_types", "attention", "expert_cache", "takes_images", "image_tokens")
    class CacheTypesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    KV_QUANT_FIELD_NUMBER: _ClassVar[int]
    CACHE_TYPES_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    EXPERT_CACHE_FIELD_NUMBER: _ClassVar[int]
    TAKES_IMAGES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    kv_quant: str
    cache_types: _containers.ScalarMap[int, str]
    attention: str
    expert_cache: int
    takes_images: bool
    image_tokens: int
    def __init__(self, kv_quant: _Optional[str] = ..., cache_types: _Optional[_Mapping[int, str]] = ..., attention: _Optional[str] = ..., expert_cache: _Optional[int] = ..., takes_images: _Optional[bool] = ..., image_tokens: _Optional[int] = ...) -> None: ...

class LoadStage(_message.Message):
    __slots__ = ("address", "model", "device_index", "first_layer", "last_layer", "limits", "next", "previous_identity", "allows_larger", "goal", "ram_layers", "streams_experts", "with_draft_head")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    DEVICE_INDEX_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_IDENTITY_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_LARGER_FIELD_NUMBER: _ClassVar[int]
    GOAL_FIELD_NUMBER: _ClassVar[int]
    RAM_LAYERS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    WITH_DRAFT_HEAD_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    model: Model
    device_index: int
    first_layer: int
    last_layer: int
    limits: Limits
    next: Route
    previous_identity: str
    allows_larger: bool
    goal: str
    ram_layers: _containers.RepeatedScalarFieldContainer[int]
    streams_experts: bool
    with_draft_head: bool
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., device_index: _Optional[int] = ..., first_layer: _Optional[int] = ..., last_layer: _Optional[int] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., next: _Optional[_Union[Route, _Mapping]] = ..., previous_identity: _Optional[str] = ..., allows_larger: _Optional[bool] = ..., goal: _Optional[str] = ..., ram_layers: _Optional[_Iterable[int]] = ..., streams_experts: _Optional[bool] = ..., with_draft_head: _Optional[bool] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("pages", "context", "rows", "sequences", "states", "host_pages", "window_pages", "host_window_pages")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    HOST_PAGES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_PAGES_FIELD_NUMBER: _ClassVar[int]
    HOST_WINDOW_PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: int
    context: int
    rows: int
    sequences: int
    states: int
    host_pages: int
    window_pages: int
    host_window_pages: int
    def __init__(self, pages: _Optional[int] = ..., context: _Optional[int] = ..., rows: _Optional[int] = ..., sequences: _Optional[int] = ..., states: _Optional[int] = ..., host_pages: _Optional[int] = ..., window_pages: _Optional[int] = ..., host_window_pages: _Optional[int] = ...) -> None: ...

class Relink(_message.Message):
    __slots__ = ("address", "next")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NEXT_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    next: Route
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., next: _Optional[_Union[Route, _Mapping]] = ...) -> None: ...

class Unload(_message.Message):
    __slots__ = ("pipeline", "epoch", "keep")
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    pipeline: str
    epoch: int
    keep: bool
    def __init__(self, pipeline: _Optional[str] = ..., epoch: _Optional[int] = ..., keep: _Optional[bool] = ...) -> None: ...

class EndIterations(_message.Message):
    __slots__ = ("address", "step")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    step: int
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., step: _Optional[int] = ...) -> None: ...

class StageReport(_message.Message):
    __slots__ = ("address", "progress", "loaded", "failure", "link_problem", "training", "blames_link", "step", "sequences")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LOADED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    LINK_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    BLAMES_LINK_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    progress: str
    loaded: Loaded
    failure: str
    link_problem: str
    training: TrainingReport
    blames_link: bool
    step: int
    sequences: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., progress: _Optional[str] = ..., loaded: _Optional[_Union[Loaded, _Mapping]] = ..., failure: _Optional[str] = ..., link_problem: _Optional[str] = ..., training: _Optional[_Union[TrainingReport, _Mapping]] = ..., blames_link: _Optional[bool] = ..., step: _Optional[int] = ..., sequences: _Optional[_Iterable[int]] = ...) -> None: ...

class Loaded(_message.Message):
    __slots__ = ("on_cpu", "has_draft_head", "backend", "device")
    ON_CPU_FIELD_NUMBER: _ClassVar[int]
    HAS_DRAFT_HEAD_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    on_cpu: str
    has_draft_head: bool
    backend: str
    device: str
    def __init__(self, on_cpu: _Optional[str] = ..., has_draft_head: _Optional[bool] = ..., backend: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("address", "id", "batch", "hidden", "part_of", "iterations", "begin_sampling", "end_sampling", "busy_seconds", "number", "oldest_in_flight", "image", "head_drafts", "is_ping", "micro_batch")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    PART_OF_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    BEGIN_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    END_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OLDEST_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    HEAD_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    IS_PING_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    id: int
    batch: bytes
    hidden: bytes
    part_of: int
    iterations: int
    begin_sampling: _containers.RepeatedCompositeFieldContainer[SamplerSetup]
    end_sampling: _containers.RepeatedScalarFieldContainer[int]
    busy_seconds: _containers.RepeatedScalarFieldContainer[float]
    number: int
    oldest_in_flight: int
    image: ImagePart
    head_drafts: int
    is_ping: bool
    micro_batch: MicroBatch
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., id: _Optional[int] = ..., batch: _Optional[bytes] = ..., hidden: _Optional[bytes] = ..., part_of: _Optional[int] = ..., iterations: _Optional[int] = ..., begin_sampling: _Optional[_Iterable[_Union[SamplerSetup, _Mapping]]] = ..., end_sampling: _Optional[_Iterable[int]] = ..., busy_seconds: _Optional[_Iterable[float]] = ..., number: _Optional[int] = ..., oldest_in_flight: _Optional[int] = ..., image: _Optional[_Union[ImagePart, _Mapping]] = ..., head_drafts: _Optional[int] = ..., is_ping: _Optional[bool] = ..., micro_batch: _Optional[_Union[MicroBatch, _Mapping]] = ...) -> None: ...

class LoadTraining(_message.Message):
    __slots__ = ("forward", "backward", "rank", "alpha", "targets", "tokens", "longest", "slots")
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LONGEST_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    forward: LoadStage
    backward: LoadStage
    rank: int
    alpha: float
    targets: str
    tokens: int
    longest: int
    slots: int
    def __init__(self, forward: _Optional[_Union[LoadStage, _Mapping]] = ..., backward: _Optional[_Union[LoadStage, _Mapping]] = ..., rank: _Optional[int] = ..., alpha: _Optional[float] = ..., targets: _Optional[str] = ..., tokens: _Optional[int] = ..., longest: _Optional[int] = ..., slots: _Optional[int] = ...) -> None: ...

class MicroBatch(_message.Message):
    __slots__ = ("tokens", "targets", "counts", "trains", "ends_step", "has_more")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TRAINS_FIELD_NUMBER: _ClassVar[int]
    ENDS_STEP_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    tokens: bytes
    targets: bytes
    counts: bytes
    trains: bool
    ends_step: bool
    has_more: bool
    def __init__(self, tokens: _Optional[bytes] = ..., targets: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., trains: _Optional[bool] = ..., ends_step: _Optional[bool] = ..., has_more: _Optional[bool] = ...) -> None: ...

class TrainingReport(_message.Message):
    __slots__ = ("losses", "is_through", "ends_step", "sums_of_squares")
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    IS_THROUGH_FIELD_NUMBER: _ClassVar[int]
    ENDS_STEP_FIELD_NUMBER: _ClassVar[int]
    SUMS_OF_SQUARES_FIELD_NUMBER: _ClassVar[int]
    losses: bytes
    is_through: bool
    ends_step: bool
    sums_of_squares: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, losses: _Optional[bytes] = ..., is_through: _Optional[bool] = ..., ends_step: _Optional[bool] = ..., sums_of_squares: _Optional[_Iterable[float]] = ...) -> None: ...

class OptimizerStep(_message.Message):
    __slots__ = ("address", "update")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    update: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., update: _Optional[_Iterable[float]] = ...) -> None: ...

class GradientPiece(_message.Message):
    __slots__ = ("address", "number", "data")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    number: int
    data: bytes
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., number: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class ImagePart(_message.Message):
    __slots__ = ("first_row", "pixels", "width")
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    first_row: int
    pixels: bytes
    width: int
    def __init__(self, first_row: _Optional[int] = ..., pixels: _Optional[bytes] = ..., width: _Optional[int] = ...) -> None: ...

class SamplerSetup(_message.Message):
    __slots__ = ("sequence", "sampling", "history", "prompt_length", "pause_tokens", "grammar", "biased_tokens", "biases", "thinking")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PAUSE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    BIASED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    THINKING_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    sampling: _coordinator_pb2.Sampling
    history: bytes
    prompt_length: int
    pause_tokens: _containers.RepeatedScalarFieldContainer[int]
    grammar: str
    biased_tokens: bytes
    biases: bytes
    thinking: ThinkingBudget
    def __init__(self, sequence: _Optional[int] = ..., sampling: _Optional[_Union[_coordinator_pb2.Sampling, _Mapping]] = ..., history: _Optional[bytes] = ..., prompt_length: _Optional[int] = ..., pause_tokens: _Optional[_Iterable[int]] = ..., grammar: _Optional[str] = ..., biased_tokens: _Optional[bytes] = ..., biases: _Optional[bytes] = ..., thinking: _Optional[_Union[ThinkingBudget, _Mapping]] = ...) -> None: ...

class ThinkingBudget(_message.Message):
    __slots__ = ("tokens", "opening", "closing", "closing_tokens", "may_reopen")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAY_REOPEN_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    opening: str
    closing: str
    closing_tokens: _containers.RepeatedScalarFieldContainer[int]
    may_reopen: bool
    def __init__(self, tokens: _Optional[int] = ..., opening: _Optional[str] = ..., closing: _Optional[str] = ..., closing_tokens: _Optional[_Iterable[int]] = ..., may_reopen: _Optional[bool] = ...) -> None: ...

class ScoredRows(_message.Message):
    __slots__ = ("rows",)
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedCompositeFieldContainer[_coordinator_pb2.Scores]
    def __init__(self, rows: _Optional[_Iterable[_Union[_coordinator_pb2.Scores, _Mapping]]] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("address", "step", "tokens", "is_final", "failures", "busy_seconds", "scores", "scored", "pooled", "sampling_seconds", "drafts", "draft_seconds")
    class FailuresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Failure
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _coordinator_pb2.Scores
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_coordinator_pb2.Scores, _Mapping]] = ...) -> None: ...
    class ScoredEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: ScoredRows
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[ScoredRows, _Mapping]] = ...) -> None: ...
    class DraftsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: HeadDrafts
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[HeadDrafts, _Mapping]] = ...) -> None: ...
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    address: StageAddress
    step: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    is_final: bool
    failures: _containers.MessageMap[int, Failure]
    busy_seconds: _containers.RepeatedScalarFieldContainer[float]
    scores: _containers.MessageMap[int, _coordinator_pb2.Scores]
    scored: _containers.MessageMap[int, ScoredRows]
    pooled: bytes
    sampling_seconds: float
    drafts: _containers.MessageMap[int, HeadDrafts]
    draft_seconds: float
    def __init__(self, address: _Optional[_Union[StageAddress, _Mapping]] = ..., step: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., is_final: _Optional[bool] = ..., failures: _Optional[_Mapping[int, Failure]] = ..., busy_seconds: _Optional[_Iterable[float]] = ..., scores: _Optional[_Mapping[int, _coordinator_pb2.Scores]] = ..., scored: _Optional[_Mapping[int, ScoredRows]] = ..., pooled: _Optional[bytes] = ..., sampling_seconds: _Optional[float] = ..., drafts: _Optional[_Mapping[int, HeadDrafts]] = ..., draft_seconds: _Optional[float] = ...) -> None: ...

class HeadDrafts(_message.Message):
    __slots__ = ("tokens", "confidences")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    confidences: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., confidences: _Optional[_Iterable[float]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "blames_request")
    REASON_FIELD_NUMBER: _ClassVar[int]
    BLAMES_REQUEST_FIELD_NUMBER: _ClassVar[int]
    reason: str
    blames_request: bool
    def __init__(self, reason: _Optional[str] = ..., blames_request: _Optional[bool] = ...) -> None: ...

class VocabularyRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("tokens", "end_tokens")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[bytes]
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[bytes]] = ..., end_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class ForwardEnd(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TensorNames(_message.Message):
    __slots__ = ("model", "names")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    model: str
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, model: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class TensorDigests(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, digests: _Optional[_Iterable[str]] = ...) -> None: ...

class TensorRequest(_message.Message):
    __slots__ = ("model", "name", "offset")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    offset: int
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class TensorPiece(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...
