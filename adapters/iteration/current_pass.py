"""Decides which of a loader's passes a state describes, where several overlap."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from crossfeed.adapters.iteration.pass_record import PassRecord
from crossfeed.loaders.core.ordering.seeking import Link


class Current(NamedTuple):
    """The pass that a state describes, or None if the state is that of the next one's start."""

    record: PassRecord | None
    link: Link | None = None
    rival: PassRecord | None = None
    """Another live pass, which could be the training loop just as well."""


@dataclass(eq=False)
class _Entry:
    record: PassRecord
    link: Link | None
    paused_at: int | None = None
    """The pass is out of the question while its count of consumed batches stays at this."""
    paused_by: "weakref.ref[Any] | None" = None
    """The new iterator that caused the pause, which ends when that is read or dropped."""

    @property
    def is_paused(self) -> bool:
        if self.paused_at != self.record.progress().batches:
            return False
        return self.paused_by is None or self.paused_by() is not None or not self.record.is_live

    @property
    def was_a_look(self) -> bool:
        batches, finished, live = self.record.progress()
        is_whole = finished and self.link is not None and self.link.whole
        return not (is_whole or live) and batches <= self.record.peek_batches


class RecentPasses:
    """Holds, for each stage of a pipeline, the live passes over it and the last that ended."""

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[Any, list[_Entry]] = weakref.WeakKeyDictionary()

    def add(self, record: PassRecord, links: Mapping[Any, Link | None]) -> None:
        for stage, link in links.items():
            earlier = self._latest_first(stage)
            ended = [each for each in earlier if not (each.record.is_live or each.was_a_look)]
            kept = [each for each in earlier if each.record.is_live] + ended[:1]
            for entry in kept:
                if entry.paused_by is not None:
                    entry.paused_at = entry.paused_by = None
            self._entries[stage] = [*kept, _Entry(record, link)]

    def pause(self, stages: Iterable[Any] | None = None, iterator: object = None) -> None:
        """Sets the passes over these stages, or over all, aside until they are read again."""
        for stage in list(self._entries) if stages is None else stages:
            for entry in self._entries.get(stage, ()):
                if entry.record.is_training and stages is not None:
                    continue  # A trainer's place is not changed by anyone's new iterator.
                if iterator is None or entry.paused_by is not None or not entry.is_paused:
                    entry.paused_at = entry.record.progress().batches
                    entry.paused_by = None if iterator is None else weakref.ref(iterator)

    def outdate(self) -> None:
        """Forgets every pass, because a state was loaded."""
        for entries in list(self._entries.values()):
            for entry in entries:
                entry.record.outdate()
        self._entries.clear()

    def current(self, stage: Any) -> Current:
        """Returns the pass that was read last, unless that was a side trip from a live one."""
        entries = [entry for entry in self._latest_first(stage) if not entry.is_paused]
        if not entries:
            return Current(None)
        live = [entry for entry in entries if entry.record.is_live]
        for entry in live:
            if entry.record.is_training:
                return Current(entry.record, entry.link)
        latest, count = entries[0], entries[0].record.progress().batches
        other = next((entry for entry in live if entry is not latest), None)
        if other is None:
            return Current(latest.record, latest.link)
        others_count = other.record.progress().batches
        if latest.was_a_look and other is entries[1] and count <= others_count:
            return Current(other.record, other.link)
        rivals = others_count > other.record.peek_batches and (
            others_count > count or latest not in live
        )
        return Current(latest.record, latest.link, other.record if rivals else None)

    def _latest_first(self, stage: Any) -> list[_Entry]:
        entries = self._entries.get(stage, ())
        return sorted(entries, key=lambda entry: entry.record.read_at, reverse=True)
