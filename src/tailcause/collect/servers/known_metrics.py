"""The metrics of vLLM, SGLang, TGI, Triton and llama.cpp. Counters are named without `_total`."""

from dataclasses import dataclass

from tailcause.model.servers import BETWEEN_TOKENS, FIRST_TOKEN
from tailcause.model.signals import Signal
from tailcause.model.tables import MS, SECOND


@dataclass(frozen=True)
class Latency:
    """The metrics whose growth gives a mean latency, and the mean queue time within it."""

    name: str
    total: str
    count: str
    queue_total: str = ""
    queue_count: str = ""
    size_total: str = ""  # over the same count
    unit_ns: int = SECOND
    digits: int = 17  # to which the server rounds what it prints
    least_step: float = 0  # of its totals, however small they are

    @property
    def metrics(self) -> tuple[str, ...]:
        names = self.total, self.count, self.queue_total, self.queue_count, self.size_total
        return tuple(filter(None, names))


def histogram(name: str, metric: str, queue: str = "", size: str = "") -> Latency:
    return Latency(
        name,
        f"{metric}_sum",
        f"{metric}_count",
        queue and f"{queue}_sum",
        queue and f"{queue}_count",
        size and f"{size}_sum",
        MS if metric.endswith(("_ms", "_milliseconds")) else SECOND,
    )


LLAMA_CPP = Latency(
    BETWEEN_TOKENS,
    "llamacpp:tokens_predicted_seconds",
    "llamacpp:tokens_predicted",
    digits=6,
    least_step=0.001,
)
LATENCIES = (
    histogram(
        "request",
        "vllm:e2e_request_latency_seconds",
        "vllm:request_queue_time_seconds",
        "vllm:request_generation_tokens",
    ),
    histogram(FIRST_TOKEN, "vllm:time_to_first_token_seconds"),
    histogram(BETWEEN_TOKENS, "vllm:inter_token_latency_seconds"),
    histogram(
        "request", "sglang:e2e_request_latency_seconds", size="sglang:generation_tokens_histogram"
    ),
    # SGLang counts a queue time as the wait ends, when the request's own end is still far off.
    histogram(FIRST_TOKEN, "sglang:time_to_first_token_seconds", "sglang:queue_time_seconds"),
    histogram(BETWEEN_TOKENS, "sglang:inter_token_latency_seconds"),
    histogram(
        "request",
        "tgi_request_duration",
        "tgi_request_queue_duration",
        "tgi_request_generated_tokens",
    ),
    Latency(
        "request",
        "nv_inference_request_duration_us",
        "nv_inference_request_success",
        "nv_inference_queue_duration_us",
        "nv_inference_request_success",
        unit_ns=1000,
    ),
    LLAMA_CPP,
)
GAUGES = {
    "vllm:num_requests_waiting": Signal.REQUESTS_WAITING,
    "sglang:num_queue_reqs": Signal.REQUESTS_WAITING,
    "tgi_queue_size": Signal.REQUESTS_WAITING,
    "nv_inference_pending_request_count": Signal.REQUESTS_WAITING,
    "llamacpp:requests_deferred": Signal.REQUESTS_WAITING,
    "vllm:num_requests_running": Signal.REQUESTS_RUNNING,
    "sglang:num_running_reqs": Signal.REQUESTS_RUNNING,
    "tgi_batch_current_size": Signal.REQUESTS_RUNNING,
    "llamacpp:requests_processing": Signal.REQUESTS_RUNNING,
    "vllm:kv_cache_usage_perc": Signal.KV_CACHE_USED,
    "vllm:gpu_cache_usage_perc": Signal.KV_CACHE_USED,
    "sglang:token_usage": Signal.KV_CACHE_USED,
}
PREEMPTIONS = ("vllm:num_preemptions", "sglang:num_retracted_requests")

# The ranks that serve a request together each report it.
COPY_LABELS = frozenset({"tp_rank", "pp_rank", "moe_ep_rank"})
# Triton's models differ too much to share a baseline.
BY_MODEL = ("nv_inference_request_", "nv_inference_queue_")
