"""Say which frames of a series anchor a window, and what a window holds past its ends."""

from dataclasses import dataclass
from typing import Any, Literal

from crossfeed.loaders import arguments
from crossfeed.loaders.core.fingerprint import Call

Edge = Literal["repeat", "fill"] | None
Edges = Edge | tuple[Edge, Edge]


@dataclass(frozen=True, kw_only=True)
class Windows:
    """Says where samples lie along the frame axis. Each field counts its offset from the anchor."""

    span: int
    """Frames that a window needs from its anchor on."""
    step: int
    lead: int = 0
    """Frames that a window needs before its anchor."""
    edges: tuple[Edge, Edge] | None = None
    skip: int = 0
    limit: int | None = None
    skip_short: bool = False

    def in_version_1(self) -> Call:
        """Spells the windows as version 1 of fingerprints did."""
        given = {"span": self.span, "step": self.step, "skip": self.skip or None}
        return Call("Windows", {**given, "limit": self.limit, "skip_short": self.skip_short})

    @property
    def sides(self) -> tuple[Edge, Edge]:
        return self.edges or (None, None)

    @property
    def fewest_frames(self) -> int:
        """How many usable frames give one window."""
        return self._first_anchor + (1 if self.sides[1] else self.span)

    def usable(self, frames: int) -> range:
        """Returns the frames of a series that `skip` and `limit` leave."""
        return range(frames)[self.skip :][: self.limit]

    def anchors(self, frames: range) -> range:
        """Returns the anchor of each window over these consecutive frames."""
        stop = frames.stop if self.sides[1] else frames.stop - self.span + 1
        return range(frames.start + self._first_anchor, stop, self.step)

    @property
    def _first_anchor(self) -> int:
        if self.edges is None:
            return self.lead
        # A side that is None only drops windows, so the others keep their anchors.
        return 0 if self.edges[0] else -(-self.lead // self.step) * self.step


def checked_edges(edges: Any) -> tuple[Edge, Edge] | None:
    if edges is None:
        return None
    sides = tuple(edges) if isinstance(edges, list | tuple) else (edges, edges)
    if len(sides) != 2:
        raise ValueError(f"edges must be 'repeat', 'fill' or a pair (before, after), got {edges!r}")
    before, after = (arguments.choice("edges", side, ("repeat", "fill", None)) for side in sides)
    return before, after
