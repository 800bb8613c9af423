"""`open_image_folder` against Pillow in torch's DataLoader, on shuffled folders of classes."""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import crossfeed as cf
from benchmarks.harness import CPUS, Process, data_folder, print_machine, print_table
from benchmarks.sources import ORDER

TURNS, CLASSES = 3, 10


class Workload(NamedTuple):
    count: int
    shape: tuple[int, int]
    suffix: str
    batch_size: int
    size: int | None = None
    """With one, every third photo is stored on its side."""


WORKLOADS = {
    "JPEG, 375 × 500, to 224 × 224": Workload(1024, (375, 500), "jpg", 64, 224),
    "JPEG, 256 × 256": Workload(2048, (256, 256), "jpg", 64),
    "JPEG, 64 × 64": Workload(8192, (64, 64), "jpg", 256),
    "PNG, 32 × 32": Workload(8192, (32, 32), "png", 256),
}


def _photo(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Has detail at every scale, with the 1/f spectrum of photographs, and mild colours."""
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(rng.standard_normal((4, height, width))) / (frequency + 1 / width)
    planes = np.fft.irfft2(spectrum, (height, width))
    colours = np.moveaxis(planes[0] + 0.3 * planes[1:], 0, -1)
    return (128 + 50 * colours / colours.std()).clip(0, 255).astype(np.uint8)


def folder_of(workload: Workload) -> Path:
    height, width = workload.shape
    folder = data_folder(f"images-{workload.count}-{height}x{width}-{workload.suffix}")
    if not (done := folder / ".complete").exists():
        rng = np.random.default_rng(0)
        photos = itertools.cycle([_photo(rng, height, width) for _ in range(64)])
        for number, photo in zip(range(workload.count), photos, strict=False):
            pixels = np.roll(photo, number // 64, axis=1)
            if workload.size and number % 3 == 0:
                pixels = pixels.swapaxes(0, 1)
            path = folder / f"class{number % CLASSES}" / f"{number:05d}.{workload.suffix}"
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(path, quality=90)
        done.touch()
    return folder


class PillowFolder:
    """Reads as torchvision's `ImageFolder` does, less its needless copies, and with `draft`."""

    def __init__(self, workload: Workload) -> None:
        classes = sorted(folder_of(workload).glob("class*"))
        self.files = [(str(f), n) for n, each in enumerate(classes) for f in sorted(each.iterdir())]
        self.size = workload.size and (workload.size, workload.size)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.files[index]
        with Image.open(path) as opened:
            if self.size:
                opened.draft("RGB", self.size)
            image = opened if opened.mode == "RGB" else opened.convert("RGB")
            if self.size:
                image = image.resize(self.size, Image.Resampling.BILINEAR)
            return np.asarray(image), label


def _collated(samples: list[Any]) -> Any:
    """Stacks straight into shared memory, which is quicker than torch's own way for arrays."""
    import torch

    images, labels = zip(*samples, strict=True)
    shape = len(images), *images[0].shape
    storage = torch.UntypedStorage._new_shared(int(np.prod(shape)))
    batch = torch.empty(0, dtype=torch.uint8).set_(storage).view(shape)
    np.stack(images, out=batch.numpy())
    return batch, np.array(labels)


def _ours(workload: Workload, _: int) -> Any:
    source = cf.open_image_folder(folder_of(workload), size=workload.size)
    return cf.Batches(source, "torch", batch_size=workload.batch_size, **ORDER)


def _torch(workload: Workload, workers: int) -> Any:
    from torch.utils.data import DataLoader

    options = {"num_workers": workers, "persistent_workers": bool(workers), "collate_fn": _collated}
    return DataLoader(PillowFolder(workload), workload.batch_size, shuffle=True, **options)


LOADERS: dict[str, tuple[Callable[[Workload, int], Any], list[int]]] = {
    "crossfeed": (_ours, [0]),
    "Pillow in torch's DataLoader": (_torch, [0, CPUS, CPUS + 1]),
}
_loaders: dict[tuple[str, str, int], Any] = {}


def check(name: str) -> None:
    """Raises unless both deliver the same pixels and labels. It also warms the page cache."""
    workload = WORKLOADS[name]
    ours = cf.open_image_folder(folder_of(workload), size=workload.size)
    for own, theirs in zip(ours, PillowFolder(workload), strict=True):
        if not (np.array_equal(own[0], theirs[0]) and own[1] == theirs[1]):
            raise RuntimeError(f"The samples of {name!r} differ.")


def take_turn(name: str, loader: str, workers: int) -> float:
    if (name, loader, workers) not in _loaders:
        _loaders[name, loader, workers] = made = LOADERS[loader][0](WORKLOADS[name], workers)
        for _ in made:  # Workers start, and are then kept.
            pass
    # A whole epoch leaves no worker reading ahead during the other side's turn.
    start = time.perf_counter()
    samples = sum(len(labels) for _, labels in _loaders[name, loader, workers])
    return samples / (time.perf_counter() - start)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine("pillow", "torch")
    rows = []
    with Process() as ours, Process() as theirs:
        for name in WORKLOADS:
            ours.call("image_folder", "check", name)
            (own, _), (peer, (_, settings)) = LOADERS.items()
            trials = {n: theirs.call("image_folder", "take_turn", name, peer, n) for n in settings}
            workers = max(trials, key=trials.__getitem__)
            turns = [
                (
                    ours.call("image_folder", "take_turn", name, own, 0),
                    theirs.call("image_folder", "take_turn", name, peer, workers),
                )
                for _ in range(TURNS)
            ]
            rates = np.median(turns, axis=0)
            cells = f"{rates[0]:,.0f}", f"{rates[1]:,.0f} ({workers})"
            rows.append([name, *cells, f"{rates[0] / rates[1]:.2f}"])
    print_table(["Samples/s (workers)", *LOADERS, "× the peer"], rows)


if __name__ == "__main__":
    main()
