"""What the model benchmark times, and what it finds."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class SpeedTest(NamedTuple):
    """A prompt or a generation, after `depth` tokens of context. One of the first two counts is 0."""

    prompt: int
    generated: int
    depth: int

    @property
    def name(self) -> str:
        work = f"pp{self.prompt}" if self.prompt else f"tg{self.generated}"
        return f"{work} @ d{self.depth}" if self.depth else work


@dataclass
class Speed:
    """Tokens per second, once for each repetition."""

    samples: list[float] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.samples)

    @property
    def deviation(self) -> float:
        return statistics.stdev(self.samples) if len(self.samples) > 1 else 0.0


class Setting(NamedTuple):
    """One way to run a peer."""

    program: Path
    model: Path
    flags: tuple[str, ...]


@dataclass
class Result:
    model: Path
    target: str
    repack: bool
    threads: int
    test: SpeedTest
    ours: Speed = field(default_factory=Speed)
    read_shares: list[float] = field(default_factory=list)  # of the bandwidth, that the weights took
    peers: dict[Setting, Speed] = field(default_factory=dict)

    @property
    def read_share(self) -> float | None:
        return statistics.median(self.read_shares) if self.read_shares else None

    @property
    def best_peer(self) -> Setting | None:
        return max(self.peers, key=lambda setting: self.peers[setting].mean, default=None)

    @property
    def ratio(self) -> float | None:
        """Our speed over that of the fastest setting."""
        return self.ours.mean / self.peers[self.best_peer].mean if self.best_peer else None
