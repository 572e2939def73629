"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("divid_requests", "Responses that have begun.", ["path", "status"], registry=registry)
        self.in_hand = Gauge("divid_requests_in_hand", "Requests that run or wait.", registry=registry)
        self.batch = Gauge("divid_batch_size", "Answers that are being decoded.", registry=registry)
        self.tokens = Counter("divid_tokens", "Prompt, cached and completion tokens.", ["kind"], registry=registry)
        self.first_token = Histogram(
            "divid_first_token_seconds", "Time to the first token.", buckets=_SECONDS, registry=registry
        )
        self.videos = Counter("divid_videos", "Videos asked about: in memory, or opened.", ["found"], registry=registry)
        self.video_bytes = Gauge("divid_video_bytes", "Memory that encoded videos take.", registry=registry)
