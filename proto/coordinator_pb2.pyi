from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Done(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerName(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ModelName(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class AddModelRequest(_message.Message):
    __slots__ = ("source", "name")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    source: str
    name: str
    def __init__(self, source: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class AddModelEvent(_message.Message):
    __slots__ = ("task", "done", "total", "name")
    TASK_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    task: str
    done: int
    total: int
    name: str
    def __init__(self, task: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., name: _Optional[str] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("name", "force")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    force: bool
    def __init__(self, name: _Optional[str] = ..., force: _Optional[bool] = ...) -> None: ...

class TokenRequest(_message.Message):
    __slots__ = ("rotate",)
    ROTATE_FIELD_NUMBER: _ClassVar[int]
    rotate: bool
    def __init__(self, rotate: _Optional[bool] = ...) -> None: ...

class JoinToken(_message.Message):
    __slots__ = ("token", "address")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    token: str
    address: str
    def __init__(self, token: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class KeysRequest(_message.Message):
    __slots__ = ("add", "remove", "change", "models", "max_requests", "sees_usage")
    ADD_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    SEES_USAGE_FIELD_NUMBER: _ClassVar[int]
    add: str
    remove: str
    change: str
    models: ModelNames
    max_requests: int
    sees_usage: bool
    def __init__(self, add: _Optional[str] = ..., remove: _Optional[str] = ..., change: _Optional[str] = ..., models: _Optional[_Union[ModelNames, _Mapping]] = ..., max_requests: _Optional[int] = ..., sees_usage: _Optional[bool] = ...) -> None: ...

class ModelNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class ApiKeys(_message.Message):
    __slots__ = ("names", "new_key", "keys")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    NEW_KEY_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    new_key: str
    keys: _containers.RepeatedCompositeFieldContainer[KeyStatus]
    def __init__(self, names: _Optional[_Iterable[str]] = ..., new_key: _Optional[str] = ..., keys: _Optional[_Iterable[_Union[KeyStatus, _Mapping]]] = ...) -> None: ...

class KeyStatus(_message.Message):
    __slots__ = ("name", "requests", "prompt_tokens", "generated_tokens", "last_used", "active_requests", "models", "max_requests", "sees_usage")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LAST_USED_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    MAX_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    SEES_USAGE_FIELD_NUMBER: _ClassVar[int]
    name: str
    requests: int
    prompt_tokens: int
    generated_tokens: int
    last_used: float
    active_requests: int
    models: _containers.RepeatedScalarFieldContainer[str]
    max_requests: int
    sees_usage: bool
    def __init__(self, name: _Optional[str] = ..., requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., last_used: _Optional[float] = ..., active_requests: _Optional[int] = ..., models: _Optional[_Iterable[str]] = ..., max_requests: _Optional[int] = ..., sees_usage: _Optional[bool] = ...) -> None: ...

class RequestStatus(_message.Message):
    __slots__ = ("id", "key", "model", "state", "seconds", "prompt_tokens", "generated_tokens")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    id: str
    key: str
    model: str
    state: str
    seconds: float
    prompt_tokens: int
    generated_tokens: int
    def __init__(self, id: _Optional[str] = ..., key: _Optional[str] = ..., model: _Optional[str] = ..., state: _Optional[str] = ..., seconds: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ...) -> None: ...

class RequestList(_message.Message):
    __slots__ = ("requests",)
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[RequestStatus]
    def __init__(self, requests: _Optional[_Iterable[_Union[RequestStatus, _Mapping]]] = ...) -> None: ...

class CancelRequest(_message.Message):
    __slots__ = ("id", "key")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    id: str
    key: str
    def __init__(self, id: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_window", "seed", "presence_penalty", "frequency_penalty", "logit_bias", "logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPEAT_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPEAT_WINDOW_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_window: int
    seed: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., repeat_penalty: _Optional[float] = ..., repeat_window: _Optional[int] = ..., seed: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ...) -> None: ...

class ChatMessage(_message.Message):
    __slots__ = ("role", "content", "more_json", "images")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    MORE_JSON_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    more_json: str
    images: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., more_json: _Optional[str] = ..., images: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Chat(_message.Message):
    __slots__ = ("messages", "tools_json", "tool_choice_json", "single_tool_call", "template_kwargs_json", "reasoning_effort", "thinking_budget", "continue_final_message", "truncate")
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TOOLS_JSON_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_JSON_FIELD_NUMBER: _ClassVar[int]
    SINGLE_TOOL_CALL_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_KWARGS_JSON_FIELD_NUMBER: _ClassVar[int]
    REASONING_EFFORT_FIELD_NUMBER: _ClassVar[int]
    THINKING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[ChatMessage]
    tools_json: str
    tool_choice_json: str
    single_tool_call: bool
    template_kwargs_json: str
    reasoning_effort: str
    thinking_budget: int
    continue_final_message: bool
    truncate: bool
    def __init__(self, messages: _Optional[_Iterable[_Union[ChatMessage, _Mapping]]] = ..., tools_json: _Optional[str] = ..., tool_choice_json: _Optional[str] = ..., single_tool_call: _Optional[bool] = ..., template_kwargs_json: _Optional[str] = ..., reasoning_effort: _Optional[str] = ..., thinking_budget: _Optional[int] = ..., continue_final_message: _Optional[bool] = ..., truncate: _Optional[bool] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("model", "chat", "text", "tokens", "sampling", "max_tokens", "stop", "ignore_end", "grammar", "json_schema", "n", "resume")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    IGNORE_END_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    model: str
    chat: Chat
    text: str
    tokens: Tokens
    sampling: Sampling
    max_tokens: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    ignore_end: bool
    grammar: str
    json_schema: str
    n: int
    resume: Resume
    def __init__(self, model: _Optional[str] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ..., text: _Optional[str] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., ignore_end: _Optional[bool] = ..., grammar: _Optional[str] = ..., json_schema: _Optional[str] = ..., n: _Optional[int] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("checkpoint", "choices")
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    checkpoint: str
    choices: _containers.RepeatedCompositeFieldContainer[Received]
    def __init__(self, checkpoint: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[Received, _Mapping]]] = ...) -> None: ...

class Received(_message.Message):
    __slots__ = ("tokens", "written_bytes", "call_id", "is_finished")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    IS_FINISHED_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    written_bytes: int
    call_id: str
    is_finished: bool
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., written_bytes: _Optional[int] = ..., call_id: _Optional[str] = ..., is_finished: _Optional[bool] = ...) -> None: ...

class GenerateEvent(_message.Message):
    __slots__ = ("text", "tokens", "finish", "reasoning", "tool_calls", "logprobs", "index", "call_deltas", "checkpoint")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CALL_DELTAS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    text: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    finish: Finish
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    logprobs: _containers.RepeatedCompositeFieldContainer[Scores]
    index: int
    call_deltas: _containers.RepeatedCompositeFieldContainer[ToolCall]
    checkpoint: str
    def __init__(self, text: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., finish: _Optional[_Union[Finish, _Mapping]] = ..., reasoning: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., logprobs: _Optional[_Iterable[_Union[Scores, _Mapping]]] = ..., index: _Optional[int] = ..., call_deltas: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., checkpoint: _Optional[str] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "name", "arguments")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class Scores(_message.Message):
    __slots__ = ("logprob", "top_tokens", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("reason", "prompt_tokens", "prefill_tokens_per_s", "decode_tokens_per_s", "stages", "cached_tokens", "reasoning_tokens", "stop_string", "dropped_messages")
    REASON_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_STRING_FIELD_NUMBER: _ClassVar[int]
    DROPPED_MESSAGES_FIELD_NUMBER: _ClassVar[int]
    reason: str
    prompt_tokens: _containers.RepeatedScalarFieldContainer[int]
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    stages: _containers.RepeatedCompositeFieldContainer[StageStatus]
    cached_tokens: int
    reasoning_tokens: int
    stop_string: str
    dropped_messages: int
    def __init__(self, reason: _Optional[str] = ..., prompt_tokens: _Optional[_Iterable[int]] = ..., prefill_tokens_per_s: _Optional[float] = ..., decode_tokens_per_s: _Optional[float] = ..., stages: _Optional[_Iterable[_Union[StageStatus, _Mapping]]] = ..., cached_tokens: _Optional[int] = ..., reasoning_tokens: _Optional[int] = ..., stop_string: _Optional[str] = ..., dropped_messages: _Optional[int] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("text", "tokens")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    text: str
    tokens: Tokens
    def __init__(self, text: _Optional[str] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ...) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ("model", "texts", "dimensions", "truncate")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    model: str
    texts: _containers.RepeatedCompositeFieldContainer[Text]
    dimensions: int
    truncate: bool
    def __init__(self, model: _Optional[str] = ..., texts: _Optional[_Iterable[_Union[Text, _Mapping]]] = ..., dimensions: _Optional[int] = ..., truncate: _Optional[bool] = ...) -> None: ...

class EmbedEvent(_message.Message):
    __slots__ = ("values", "dimensions", "tokens")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    dimensions: int
    tokens: int
    def __init__(self, values: _Optional[bytes] = ..., dimensions: _Optional[int] = ..., tokens: _Optional[int] = ...) -> None: ...

class RerankRequest(_message.Message):
    __slots__ = ("model", "query", "documents", "truncate")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    QUERY_FIELD_NUMBER: _ClassVar[int]
    DOCUMENTS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_FIELD_NUMBER: _ClassVar[int]
    model: str
    query: str
    documents: _containers.RepeatedScalarFieldContainer[str]
    truncate: bool
    def __init__(self, model: _Optional[str] = ..., query: _Optional[str] = ..., documents: _Optional[_Iterable[str]] = ..., truncate: _Optional[bool] = ...) -> None: ...

class RerankReply(_message.Message):
    __slots__ = ("scores", "tokens")
    SCORES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    scores: _containers.RepeatedScalarFieldContainer[float]
    tokens: int
    def __init__(self, scores: _Optional[_Iterable[float]] = ..., tokens: _Optional[int] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FleetStatus(_message.Message):
    __slots__ = ("workers", "models", "links", "policy_problem", "version", "idle_rules", "training")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    POLICY_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    IDLE_RULES_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    models: _containers.RepeatedCompositeFieldContainer[ModelStatus]
    links: _containers.RepeatedCompositeFieldContainer[LinkStatus]
    policy_problem: str
    version: str
    idle_rules: _containers.RepeatedScalarFieldContainer[str]
    training: TrainingStatus
    def __init__(self, workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., models: _Optional[_Iterable[_Union[ModelStatus, _Mapping]]] = ..., links: _Optional[_Iterable[_Union[LinkStatus, _Mapping]]] = ..., policy_problem: _Optional[str] = ..., version: _Optional[str] = ..., idle_rules: _Optional[_Iterable[str]] = ..., training: _Optional[_Union[TrainingStatus, _Mapping]] = ...) -> None: ...

class TrainRequest(_message.Message):
    __slots__ = ("piece", "start", "stop")
    PIECE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    piece: FilePiece
    start: TrainStart
    stop: bool
    def __init__(self, piece: _Optional[_Union[FilePiece, _Mapping]] = ..., start: _Optional[_Union[TrainStart, _Mapping]] = ..., stop: _Optional[bool] = ...) -> None: ...

class FilePiece(_message.Message):
    __slots__ = ("name", "data", "is_last")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    name: str
    data: bytes
    is_last: bool
    def __init__(self, name: _Optional[str] = ..., data: _Optional[bytes] = ..., is_last: _Optional[bool] = ...) -> None: ...

class TrainStart(_message.Message):
    __slots__ = ("model", "settings", "data_name", "eval_name", "chat_template", "save_every", "writes_peft", "serve_as", "replaces")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    DATA_NAME_FIELD_NUMBER: _ClassVar[int]
    EVAL_NAME_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_FIELD_NUMBER: _ClassVar[int]
    SAVE_EVERY_FIELD_NUMBER: _ClassVar[int]
    WRITES_PEFT_FIELD_NUMBER: _ClassVar[int]
    SERVE_AS_FIELD_NUMBER: _ClassVar[int]
    REPLACES_FIELD_NUMBER: _ClassVar[int]
    model: str
    settings: TrainSettings
    data_name: str
    eval_name: str
    chat_template: str
    save_every: int
    writes_peft: bool
    serve_as: str
    replaces: bool
    def __init__(self, model: _Optional[str] = ..., settings: _Optional[_Union[TrainSettings, _Mapping]] = ..., data_name: _Optional[str] = ..., eval_name: _Optional[str] = ..., chat_template: _Optional[str] = ..., save_every: _Optional[int] = ..., writes_peft: _Optional[bool] = ..., serve_as: _Optional[str] = ..., replaces: _Optional[bool] = ...) -> None: ...

class TrainSettings(_message.Message):
    __slots__ = ("rank", "alpha", "targets", "lr", "epochs", "seq_len", "batch_size", "grad_accum", "warmup", "weight_decay", "max_grad_norm", "seed", "raw")
    RANK_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    GRAD_ACCUM_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAX_GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    rank: int
    alpha: float
    targets: str
    lr: float
    epochs: int
    seq_len: int
    batch_size: int
    grad_accum: int
    warmup: float
    weight_decay: float
    max_grad_norm: float
    seed: int
    raw: bool
    def __init__(self, rank: _Optional[int] = ..., alpha: _Optional[float] = ..., targets: _Optional[str] = ..., lr: _Optional[float] = ..., epochs: _Optional[int] = ..., seq_len: _Optional[int] = ..., batch_size: _Optional[int] = ..., grad_accum: _Optional[int] = ..., warmup: _Optional[float] = ..., weight_decay: _Optional[float] = ..., max_grad_norm: _Optional[float] = ..., seed: _Optional[int] = ..., raw: _Optional[bool] = ...) -> None: ...

class TrainEvent(_message.Message):
    __slots__ = ("note", "status", "piece")
    NOTE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    note: str
    status: TrainingStatus
    piece: FilePiece
    def __init__(self, note: _Optional[str] = ..., status: _Optional[_Union[TrainingStatus, _Mapping]] = ..., piece: _Optional[_Union[FilePiece, _Mapping]] = ...) -> None: ...

class TrainingStatus(_message.Message):
    __slots__ = ("model", "state", "detail", "step", "steps", "losses", "eval_losses", "tokens_per_s", "seconds_left", "stages", "recoveries", "parameters")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    EVAL_LOSSES_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    RECOVERIES_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    model: str
    state: str
    detail: str
    step: int
    steps: int
    losses: _containers.RepeatedCompositeFieldContainer[Loss]
    eval_losses: _containers.RepeatedCompositeFieldContainer[Loss]
    tokens_per_s: float
    seconds_left: float
    stages: _containers.RepeatedCompositeFieldContainer[TrainingStageStatus]
    recoveries: int
    parameters: int
    def __init__(self, model: _Optional[str] = ..., state: _Optional[str] = ..., detail: _Optional[str] = ..., step: _Optional[int] = ..., steps: _Optional[int] = ..., losses: _Optional[_Iterable[_Union[Loss, _Mapping]]] = ..., eval_losses: _Optional[_Iterable[_Union[Loss, _Mapping]]] = ..., tokens_per_s: _Optional[float] = ..., seconds_left: _Optional[float] = ..., stages: _Optional[_Iterable[_Union[TrainingStageStatus, _Mapping]]] = ..., recoveries: _Optional[int] = ..., parameters: _Optional[int] = ...) -> None: ...

class TrainingStageStatus(_message.Message):
    __slots__ = ("worker", "backend", "device", "layers", "planned_bytes", "note")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    PLANNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    worker: str
    backend: str
    device: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    planned_bytes: int
    note: str
    def __init__(self, worker: _Optional[str] = ..., backend: _Optional[str] = ..., device: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ..., planned_bytes: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class Loss(_message.Message):
    __slots__ = ("step", "loss")
    STEP_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    step: int
    loss: float
    def __init__(self, step: _Optional[int] = ..., loss: _Optional[float] = ...) -> None: ...

class LinkStatus(_message.Message):
    __slots__ = ("source", "target", "seconds", "speed", "problem", "way", "address")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    WAY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    source: str
    target: str
    seconds: float
    speed: float
    problem: str
    way: str
    address: str
    def __init__(self, source: _Optional[str] = ..., target: _Optional[str] = ..., seconds: _Optional[float] = ..., speed: _Optional[float] = ..., problem: _Optional[str] = ..., way: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class DeviceStatus(_message.Message):
    __slots__ = ("backend", "name", "memory", "speed", "batched_speed", "rows", "host_memory", "product_speed", "attention_speed", "streaming_speed")
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    SPEED_FIELD_NUMBER: _ClassVar[int]
    BATCHED_SPEED_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    PRODUCT_SPEED_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_SPEED_FIELD_NUMBER: _ClassVar[int]
    STREAMING_SPEED_FIELD_NUMBER: _ClassVar[int]
    backend: str
    name: str
    memory: int
    speed: float
    batched_speed: float
    rows: int
    host_memory: int
    product_speed: float
    attention_speed: float
    streaming_speed: float
    def __init__(self, backend: _Optional[str] = ..., name: _Optional[str] = ..., memory: _Optional[int] = ..., speed: _Optional[float] = ..., batched_speed: _Optional[float] = ..., rows: _Optional[int] = ..., host_memory: _Optional[int] = ..., product_speed: _Optional[float] = ..., attention_speed: _Optional[float] = ..., streaming_speed: _Optional[float] = ...) -> None: ...

class Override(_message.Message):
    __slots__ = ("pattern", "device")
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    pattern: str
    device: str
    def __init__(self, pattern: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("name", "backend", "state", "device", "memory", "address", "detail", "passed_over", "devices", "gpu_layers", "overrides", "host", "labels", "version", "other_addresses", "peer_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    PASSED_OVER_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    GPU_LAYERS_FIELD_NUMBER: _ClassVar[int]
    OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    OTHER_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    PEER_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    backend: str
    state: str
    device: str
    memory: int
    address: str
    detail: str
    passed_over: _containers.RepeatedScalarFieldContainer[str]
    devices: _containers.RepeatedCompositeFieldContainer[DeviceStatus]
    gpu_layers: int
    overrides: _containers.RepeatedCompositeFieldContainer[Override]
    host: str
    labels: _containers.RepeatedScalarFieldContainer[str]
    version: str
    other_addresses: _containers.RepeatedScalarFieldContainer[str]
    peer_id: str
    def __init__(self, name: _Optional[str] = ..., backend: _Optional[str] = ..., state: _Optional[str] = ..., device: _Optional[str] = ..., memory: _Optional[int] = ..., address: _Optional[str] = ..., detail: _Optional[str] = ..., passed_over: _Optional[_Iterable[str]] = ..., devices: _Optional[_Iterable[_Union[DeviceStatus, _Mapping]]] = ..., gpu_layers: _Optional[int] = ..., overrides: _Optional[_Iterable[_Union[Override, _Mapping]]] = ..., host: _Optional[str] = ..., labels: _Optional[_Iterable[str]] = ..., version: _Optional[str] = ..., other_addresses: _Optional[_Iterable[str]] = ..., peer_id: _Optional[str] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ("name", "ready", "stages", "active_requests", "state", "detail", "context", "cache_tokens", "pages_in_use", "predicted_tokens_per_s", "predicted_total_tokens_per_s", "adapters", "sampling_seconds", "scheduling_seconds", "guessed_tokens", "accepted_guesses", "computed_tokens", "queued_requests", "recoveries", "layer_count", "kv_quant", "attention", "capabilities", "context_note", "pinned", "expires_in_seconds", "is_default", "origin", "size", "max_running", "decode_groups")
    NAME_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGES_IN_USE_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    PREDICTED_TOTAL_TOKENS_PER_S_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCHEDULING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GUESSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_GUESSES_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    RECOVERIES_FIELD_NUMBER: _ClassVar[int]
    LAYER_COUNT_FIELD_NUMBER: _ClassVar[int]
    KV_QUANT_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_FIELD_NUMBER: _ClassVar[int]
    CAPABILITIES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_NOTE_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_IN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_DEFAULT_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    DECODE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    ready: bool
    stages: _containers.RepeatedCompositeFieldContainer[StageStatus]
    active_requests: int
    state: str
    detail: str
    context: int
    cache_tokens: int
    pages_in_use: int
    predicted_tokens_per_s: float
    predicted_total_tokens_per_s: float
    adapters: _containers.RepeatedScalarFieldContainer[str]
    sampling_seconds: float
    scheduling_seconds: float
    guessed_tokens: int
    accepted_guesses: int
    computed_tokens: int
    queued_requests: int
    recoveries: int
    layer_count: int
    kv_quant: str
    attention: str
    capabilities: _containers.RepeatedScalarFieldContainer[str]
    context_note: str
    pinned: bool
    expires_in_seconds: float
    is_default: bool
    origin: str
    size: int
    max_running: int
    decode_groups: int
    def __init__(self, name: _Optional[str] = ..., ready: _Optional[bool] = ..., stages: _Optional[_Iterable[_Union[StageStatus, _Mapping]]] = ..., active_requests: _Optional[int] = ..., state: _Optional[str] = ..., detail: _Optional[str] = ..., context: _Optional[int] = ..., cache_tokens: _Optional[int] = ..., pages_in_use: _Optional[int] = ..., predicted_tokens_per_s: _Optional[float] = ..., predicted_total_tokens_per_s: _Optional[float] = ..., adapters: _Optional[_Iterable[str]] = ..., sampling_seconds: _Optional[float] = ..., scheduling_seconds: _Optional[float] = ..., guessed_tokens: _Optional[int] = ..., accepted_guesses: _Optional[int] = ..., computed_tokens: _Optional[int] = ..., queued_requests: _Optional[int] = ..., recoveries: _Optional[int] = ..., layer_count: _Optional[int] = ..., kv_quant: _Optional[str] = ..., attention: _Optional[str] = ..., capabilities: _Optional[_Iterable[str]] = ..., context_note: _Optional[str] = ..., pinned: _Optional[bool] = ..., expires_in_seconds: _Optional[float] = ..., is_default: _Optional[bool] = ..., origin: _Optional[str] = ..., size: _Optional[int] = ..., max_running: _Optional[int] = ..., decode_groups: _Optional[int] = ...) -> None: ...

class StageStatus(_message.Message):
    __slots__ = ("worker", "backend", "device", "first_layer", "last_layer", "busy_seconds", "replica", "weight_bytes", "cache_bytes", "scratch_bytes", "memory", "progress", "link_problem", "on_cpu", "ram_layers", "host_bytes")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAST_LAYER_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCRATCH_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LINK_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ON_CPU_FIELD_NUMBER: _ClassVar[int]
    RAM_LAYERS_FIELD_NUMBER: _ClassVar[int]
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    worker: str
    backend: str
    device: str
    first_layer: int
    last_layer: int
    busy_seconds: float
    replica: int
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    memory: int
    progress: str
    link_problem: str
    on_cpu: str
    ram_layers: _containers.RepeatedScalarFieldContainer[int]
    host_bytes: int
    def __init__(self, worker: _Optional[str] = ..., backend: _Optional[str] = ..., device: _Optional[str] = ..., first_layer: _Optional[int] = ..., last_layer: _Optional[int] = ..., busy_seconds: _Optional[float] = ..., replica: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., scratch_bytes: _Optional[int] = ..., memory: _Optional[int] = ..., progress: _Optional[str] = ..., link_problem: _Optional[str] = ..., on_cpu: _Optional[str] = ..., ram_layers: _Optional[_Iterable[int]] = ..., host_bytes: _Optional[int] = ...) -> None: ...

class EnrolRequest(_message.Message):
    __slots__ = ("name", "labels", "oldest_protocol", "newest_protocol", "instance", "signing_request", "unix_time")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    NEWEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    SIGNING_REQUEST_FIELD_NUMBER: _ClassVar[int]
    UNIX_TIME_FIELD_NUMBER: _ClassVar[int]
    name: str
    labels: _containers.ScalarMap[str, str]
    oldest_protocol: int
    newest_protocol: int
    instance: str
    signing_request: bytes
    unix_time: float
    def __init__(self, name: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ..., oldest_protocol: _Optional[int] = ..., newest_protocol: _Optional[int] = ..., instance: _Optional[str] = ..., signing_request: _Optional[bytes] = ..., unix_time: _Optional[float] = ...) -> None: ...

class Enrolment(_message.Message):
    __slots__ = ("protocol", "control_port", "backend", "prefer", "forbid", "device", "threads", "memory", "gpu_layers", "overrides", "rule_id", "may_resume", "silence_seconds", "certificate", "renew_after_seconds", "worker_key", "revoked", "is_loopback_only")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CONTROL_PORT_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    PREFER_FIELD_NUMBER: _ClassVar[int]
    FORBID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    GPU_LAYERS_FIELD_NUMBER: _ClassVar[int]
    OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    RULE_ID_FIELD_NUMBER: _ClassVar[int]
    MAY_RESUME_FIELD_NUMBER: _ClassVar[int]
    SILENCE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    RENEW_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORKER_KEY_FIELD_NUMBER: _ClassVar[int]
    REVOKED_FIELD_NUMBER: _ClassVar[int]
    IS_LOOPBACK_ONLY_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    control_port: int
    backend: str
    prefer: _containers.RepeatedScalarFieldContainer[str]
    forbid: _containers.RepeatedScalarFieldContainer[str]
    device: int
    threads: int
    memory: int
    gpu_layers: int
    overrides: _containers.RepeatedCompositeFieldContainer[Override]
    rule_id: str
    may_resume: bool
    silence_seconds: float
    certificate: bytes
    renew_after_seconds: float
    worker_key: str
    revoked: _containers.RepeatedScalarFieldContainer[str]
    is_loopback_only: bool
    def __init__(self, protocol: _Optional[int] = ..., control_port: _Optional[int] = ..., backend: _Optional[str] = ..., prefer: _Optional[_Iterable[str]] = ..., forbid: _Optional[_Iterable[str]] = ..., device: _Optional[int] = ..., threads: _Optional[int] = ..., memory: _Optional[int] = ..., gpu_layers: _Optional[int] = ..., overrides: _Optional[_Iterable[_Union[Override, _Mapping]]] = ..., rule_id: _Optional[str] = ..., may_resume: _Optional[bool] = ..., silence_seconds: _Optional[float] = ..., certificate: _Optional[bytes] = ..., renew_after_seconds: _Optional[float] = ..., worker_key: _Optional[str] = ..., revoked: _Optional[_Iterable[str]] = ..., is_loopback_only: _Optional[bool] = ...) -> None: ...
