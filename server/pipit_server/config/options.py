"""Every option of `pipit serve`. Each field is a flag, a variable and a key of the config file."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# Given several times as a flag, as a list in the config file, or with commas in a variable.
Several = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda v: [p.strip() for p in v.split(",")] if isinstance(v, str) else v),
]
Dtype = Literal["auto", "float32", "float16", "bfloat16", "int16", "int8", "int4"]
TARGET_TOKEN_SECONDS = 0.03


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ServerOptions(Options):
    host: str = Field(
        "127.0.0.1", min_length=1, description="address to listen on; beyond loopback, set a key"
    )
    port: int = Field(8000, ge=0, le=65535, description="REST port; 0 picks a free one")
    grpc_port: int = Field(50051, ge=0, le=65535, description="gRPC port; 0 picks a free one")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes a GPU if any")
    threads: int | None = Field(
        None, ge=1, le=256, description="CPU threads (default: the usable cores, up to 16)"
    )
    memory_gib: float | None = Field(
        None, gt=0, le=2**20, description="what all models may take (default: most of what is free)"
    )
    on_demand: bool = Field(False, description="load any downloaded model at its first request")
    idle_seconds: float = Field(300, ge=0, description="unload a model on demand after this long")
    grace_seconds: float = Field(25, ge=0, description="time to finish requests at shutdown")
    hang_seconds: float = Field(
        30, gt=0, description="restart an engine that does nothing for this long"
    )
    slow_client_seconds: float = Field(
        60, gt=0, description="how long a client may stall in sending or in reading"
    )
    target_token_seconds: float = Field(
        TARGET_TOKEN_SECONDS,
        gt=0,
        description="time between tokens past which the metrics call many streams too many",
    )
    api_key: Several = Field(
        (),
        repr=False,
        description="require this key; may be repeated; PIPIT_API_KEY hides it from ps",
    )
    api_key_file: str | None = Field(None, min_length=1, description="file of keys, one a line")
    no_auth: bool = Field(
        False, description="listen beyond loopback without a key; one that is set still applies"
    )
    admin_key: str | None = Field(
        None, repr=False, description="let this key load and unload models"
    )
    public_metrics: bool = Field(False, description="serve /metrics without a key")
    tls_cert: str | None = Field(
        None, min_length=1, description="PEM certificate chain, for REST and gRPC"
    )
    tls_key: str | None = Field(None, min_length=1, description="its PEM private key")
    tls_client_ca: str | None = Field(
        None, min_length=1, description="require client certificates signed by one in this file"
    )
    cors_origin: Several = Field(
        (), description="let web pages from this origin call, or * for all; may be repeated"
    )
    log_format: Literal["text", "json"] = Field("text", description="json is one object a line")
    log_requests: bool = Field(False, description="log one line for each request")
    otlp_endpoint: str | None = Field(
        None, pattern="^https?://", description="send traces to this OTLP/HTTP collector"
    )


class ModelOptions(Options):
    """These apply to each model, and a [models.NAME] table sets them for one."""

    dtype: Dtype = Field(
        "auto", description="precision of the weights; auto is int16, or 16-bit floats on a GPU"
    )
    max_running: int | None = Field(
        None, ge=1, le=4096, description="requests in one batch (default: 64, or 256 on a GPU)"
    )
    max_waiting: int = Field(1024, ge=0, description="requests queued beyond those, before a 429")
    kv_cache_tokens: int | None = Field(
        None, ge=2, description="size of the KV cache (default: from the limits and free memory)"
    )
    step_tokens: int | None = Field(
        None,
        ge=1,
        description="tokens in one step; fewer keeps streams smoother beside long prompts",
    )
    context_length: int | None = Field(
        None, ge=2, description="cap on prompt plus reply, or on a text (default: the model's own)"
    )
    truncate: bool = Field(
        False, description="cut a text that is too long for an encoder, unless its request says not"
    )
    speculation: Literal["auto", "off"] = Field(
        "auto", description="guess tokens ahead, on the CPU; replies stay the same"
    )
    draft: str | None = Field(
        None,
        min_length=1,
        description="hub id or folder of a smaller model with the same vocabulary, to guess with",
    )
    deterministic: bool = Field(
        False, description="refuse to load a transformer on kernels whose bits depend on the load"
    )
    no_weight_cache: bool = Field(
        False, description="pack the weights at every start, and keep no copy of them on disk"
    )
    base: str | None = Field(
        None, description="hub id or folder of an adapter's base, in place of the one that it names"
    )
    tokenizer: str | None = Field(None, description="hub id or folder to take the tokenizer from")
    chat_template: str | None = Field(None, description="Jinja file to use as the chat template")
    tool_syntax: Literal[
        "auto",
        "built-in",
        "hermes",
        "llama3",
        "mistral",
        "mistral-args",
        "phi",
        "granite3",
        "qwen-xml",
        "gemma4",
    ] = Field("auto", description="how the model writes tool calls; auto goes by its template")


OPTIONS = ServerOptions.model_fields | ModelOptions.model_fields
