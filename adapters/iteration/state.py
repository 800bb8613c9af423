"""Saves a loader's progress as a dict fit for JSON, and checks such a dict on the way back."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from crossfeed.adapters.iteration.pass_record import EpochProgress, Resume
from crossfeed.adapters.iteration.resume_planner import ResumePlanner, seek
from crossfeed.errors import DataWarning, listing, printable
from crossfeed.loaders import arguments
from crossfeed.loaders.core import fingerprint
from crossfeed.loaders.core.ordering.order import Resharding, Seed
from crossfeed.loaders.core.ordering.seeking import Seek

FORMAT_VERSION = 1

_ANYWAY = "To go on at the same batch number regardless, pass strict=False."
_LABELS = {
    "data": "the checksum of the data",
    "samples": "the number of samples",
    "arguments": "the loader's arguments",
    "steps": "the chained operations",
    "repeated": "what is repeated",
}


class States:
    """Saves and restores one loader."""

    def __init__(self, planner: ResumePlanner) -> None:
        self._pipeline, self._clock = planner.pipeline, planner.clock
        self._fingerprints: dict[int, dict[str, str]] = {}

    def _fingerprint(self, version: int) -> dict[str, str]:
        if version not in self._fingerprints:
            facts, seeds = self._pipeline.facts(version), self._pipeline.seeds()
            self._fingerprints[version] = fingerprint.summary(facts, seeds)
        return self._fingerprints[version]

    @functools.cached_property
    def _obstacles(self) -> str:
        reasons = self._pipeline.obstacles()
        return f"The pipeline {listing(reasons, '. It ')}." if reasons else ""

    @functools.cached_property
    def _unseeded(self) -> list[Seed]:
        return [seed for seed in self._pipeline.seeds() if seed.given is None]

    @functools.cached_property
    def _seek(self) -> Seek | None:
        return self._pipeline.seek(0)

    def save(self, place: EpochProgress) -> dict[str, Any]:
        if self._obstacles:
            message = f"This state cannot be restored exactly. {self._obstacles}"
            warnings.warn(message, DataWarning, stacklevel=3)
        step = None if self._seek is None or self._unseeded else self._seek.resharding(1)
        midway = bool(place.batches or place.reshardings)
        return {
            "version": FORMAT_VERSION,
            "deal": place.deal,
            "epoch": place.epoch,
            "batches": place.batches,
            "next_epoch": max(self._clock.next_epoch, place.epoch + midway),
            "handovers": [list(stage) for stage in place.reshardings],
            "step": step and list(step),
            "seeds": [self._clock.seeds.get(seed, seed.value) for seed in self._unseeded],
            "first_batch": place.first_batch,
            "pipeline": {
                "version": str(fingerprint.VERSION),
                **self._fingerprint(fingerprint.VERSION),
            },
        }

    def load(self, state: Mapping[str, Any], strict: bool) -> None:
        saved = _Saved(state)
        place, own = saved.place, self._fingerprint(saved.fingerprint_version)
        differing = [
            name for name in {**saved.pipeline, **own} if saved.says(name) != own.get(name)
        ]
        if strict and self._obstacles:
            raise ValueError(f"No exact resumption is possible. {self._obstacles} {_ANYWAY}")
        if strict and (other := [name for name in differing if name not in fingerprint.DIVISION]):
            raise ValueError(f"The state is from another pipeline. {self._listed(saved, other)}")
        if differing and (place.batches or place.reshardings):
            place = self._divided_anew(saved, differing, strict)
        if not strict:
            place = place._replace(first_batch=None)
        if place.reshardings and seek(self._pipeline, 0, place.reshardings) is None:
            raise ValueError("The state has changed its number of shards, and this cannot seek.")

        seeds = {**self._clock.seeds, **dict(zip(self._unseeded, saved.seeds, strict=False))}
        if place.batches or place.reshardings:
            later = max(saved.next_epoch, place.epoch + 1)
            self._clock.restore(place.deal, later, seeds, Resume(self._pipeline, place))
        else:
            self._clock.restore(place.deal, place.epoch, seeds, None)

    def _divided_anew(self, saved: "_Saved", differing: list[str], strict: bool) -> EpochProgress:
        """Returns where a rank starts if its index, the shards or the batches have changed."""
        place = saved.place._replace(first_batch=None)
        changed = [name for name in differing if name in fingerprint.DIVISION]
        if not changed or (changed == ["shard_index"] and not self._unseeded):
            return place
        if saved.step and self._seek and self._seek.resharding(0):
            stage = saved.step._replace(done=saved.step.done * place.batches)
            return place._replace(
                batches=0, reshardings=place.reshardings + (stage,) * bool(stage.done)
            )
        if not strict:
            return place
        raise ValueError(
            f"{self._listed(saved, changed)} In the middle of an epoch, only a seeded pipeline "
            "that can seek may change that: HDF5, plain records or another source, with no "
            "repeat, and only stateless maps and batching after them."
        )

    def _listed(self, saved: "_Saved", names: list[str]) -> str:
        absent, own = "absent", self._fingerprint(saved.fingerprint_version)
        return " ".join(
            f"It differs in {printable(_LABELS.get(name, name))}: "
            f"{printable(saved.says(name) or absent)} in the state, "
            f"and {own.get(name, absent)} here."
            for name in names
        )


class _Saved:
    """Holds the entries of a state, once they are checked."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from state_dict(), got {type(state).__name__}")
        try:
            if (version := _count(state["version"])) > FORMAT_VERSION:
                raise ValueError(f"its version is {version}, so it needs a newer crossfeed")
            numbers = (_count(state[name]) for name in ("deal", "epoch", "batches", "next_epoch"))
            deal, epoch, batches, self.next_epoch = numbers
            reshardings = tuple(map(_resharding, state["handovers"]))
            self.place = EpochProgress(deal, epoch, batches, reshardings, state["first_batch"])
            self.step = None if state["step"] is None else _resharding(state["step"])
            self.seeds = [_count(seed) for seed in state["seeds"]]
            self.pipeline = dict(state["pipeline"])
            self.fingerprint_version = int(self.pipeline.pop("version", 1))
            if not 1 <= self.fingerprint_version <= fingerprint.VERSION:
                raise ValueError("its fingerprint needs a newer crossfeed")
        except KeyError as error:
            raise ValueError(f"This is no state of a Loader: it lacks {error}.") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"The state cannot be read: {printable(error)}.") from None

    def says(self, name: str) -> Any:
        return self.pipeline.get(name)


def _count(value: Any) -> int:
    if (number := arguments.integer("each number", value, 0)) >= 2**63:
        raise ValueError(f"each number must be below 2**63, got {value!r}")
    return number


def _resharding(pair: Any) -> Resharding:
    num_shards, done = pair
    return Resharding(arguments.integer("num_shards", num_shards, 1), _count(done))
