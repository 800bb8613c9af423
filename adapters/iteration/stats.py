"""Measure how long a training loop waits for its data."""

from dataclasses import dataclass


@dataclass
class Stats:
    """Holds the timings of one pass, as the loop that consumes it sees them."""

    batches: int = 0
    first_batch_seconds: float = 0.0
    """The time from asking for the first batch to having it."""
    waiting_seconds: float = 0.0
    """The time spent asking for the later batches."""
    elapsed_seconds: float = 0.0
    """The time from having the first batch to having the latest."""

    @property
    def waiting_share(self) -> float:
        """Returns about 0 when the step is the bottleneck, and about 1 when the input is."""
        return self.waiting_seconds / self.elapsed_seconds if self.elapsed_seconds else 0.0

    def __str__(self) -> str:
        return f"{self.batches} batches, {self.waiting_share:.1%} of the time waiting for data"
