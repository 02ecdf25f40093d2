"""llama.cpp: its gauges. It publishes no cache events."""

from moorage.gateway.engines.dialect import Dialect, Gauges

DIALECT = Dialect(
    "llama.cpp",
    Gauges(
        running="llamacpp:requests_processing",
        waiting="llamacpp:requests_deferred",
        cache_used="llamacpp:kv_cache_usage_ratio",
        tokens="llamacpp:tokens_predicted_total",
        seconds="llamacpp:tokens_predicted_seconds_total",
    ),
)
