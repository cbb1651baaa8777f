"""Defines the Prometheus metrics that a process updates as it works. docs/reference/operations.md
lists every metric.
"""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics import disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

REGISTRY = CollectorRegistry()
SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 100, 300, 1800)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"forkgym_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(f"forkgym_{name}", meaning, labels, buckets=buckets, registry=REGISTRY)


EPISODES = _counter("episodes", "Episodes begun, by reset or by fork.", "env", "by")
EPISODE_FAILURES = _counter("episode_failures", "Episodes that the service failed.", "env", "kind")
STEP_SECONDS = _histogram(
    "step_seconds", "Seconds per step, including any scoring.", SECONDS, "env"
)
MODEL_SECONDS = _histogram("model_seconds", "Seconds per model reply, with queueing.", SECONDS)
TOKENS = _counter("tokens", "Tokens of the model's prompts and replies.", "kind")
SECOND_MODEL_TOKENS = _counter(
    "second_model_tokens", "Tokens of a second model's prompts and replies.", "model", "kind"
)
ROLLOUTS = _counter("rollouts", "Rollouts of runs, by how they ended.", "env", "stop_reason")
FAILURES = _counter("rollout_failures", "Failed attempts, even if retried.", "env", "kind")
STALENESS = _histogram(
    "staleness_versions", "Weight versions that a group lags on release.", (0, 1, 2, 4, 8, 16)
)
QUEUED = Gauge(
    "forkgym_queued", "Requests waiting for an episode or the model.", ["for"], registry=REGISTRY
)


def note_reply(seconds: float, prompt_tokens: int, sampled_tokens: int) -> None:
    MODEL_SECONDS.observe(seconds)
    _PROMPT.inc(prompt_tokens)
    _SAMPLED.inc(sampled_tokens)


_PROMPT, _SAMPLED = TOKENS.labels("prompt"), TOKENS.labels("sampled")
