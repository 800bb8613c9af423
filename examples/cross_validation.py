"""Cross-validate on scans, with each patient in one fold, balanced classes and augmentation.

python examples/cross_validation.py FOLDER [--folds K] [--epochs N]

Kill it at any moment and run it again: it goes on from its last checkpoint, and ends with the
weights that an unbroken run gives. The scans are synthetic, and are written on the first run.
"""

import argparse
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import crossfeed as cf

CHECKPOINT_STEPS = 5


def write_scans(path: Path) -> None:
    """Writes a group for each of 24 patients. One scan in eight shows a bright spot."""
    rng, draft = np.random.default_rng(0), path.with_suffix(".draft")
    with h5py.File(draft, "w") as file:
        for patient in range(24):
            labels = (rng.random(rng.integers(20, 60)) < 1 / 8).astype(np.int64)
            scans = rng.normal(rng.uniform(900, 1100), 50, (len(labels), 1, 16, 16))
            for index in np.flatnonzero(labels):
                row, column = rng.integers(1, 12, 2)
                scans[index, 0, row : row + 3, column : column + 3] += 400
            file[f"{patient}/scans"], file[f"{patient}/labels"] = scans.astype(np.uint16), labels
    draft.rename(path)


def augment(sample: tuple, rng: np.random.Generator) -> tuple:
    scan, label = sample
    scan = np.rot90(scan, rng.integers(4), axes=(1, 2))
    return scan + 0.2 * rng.standard_normal(scan.shape, np.float32), label


def train(source: cf.Source, checkpoint: Path, epochs: int) -> nn.Module:
    drawn = source.balanced(labels=1).map(augment, random=True)
    batches = cf.Batches(drawn, "torch", batch_size=32, seed=0)
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    network = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)

    parts, step = {"network": network, "optimizer": optimizer, "batches": batches}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        print(f"{checkpoint.stem} goes on from step {step}")

    last = epochs * len(batches)
    while step < last:
        for scans, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(scans), labels).backward()
            optimizer.step()
            step += 1
            if step % CHECKPOINT_STEPS == 0 or step == last:
                saved = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**saved, "step": step}, draft := checkpoint.with_suffix(".draft"))
                draft.rename(checkpoint)
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    if not (path := options.folder / "scans.h5").exists():
        write_scans(path)

    source = cf.open_hdf5(path, ("*/scans", "*/labels"))
    for fold, (training, held_out) in enumerate(
        source.folds(options.folds, by="group", stratify=1)
    ):
        statistics = training.statistics()  # The held-out patients play no part in it.
        checkpoint = options.folder / f"fold-{fold}.pt"
        network = train(training.standardize(statistics), checkpoint, options.epochs)
        with torch.no_grad():
            batches = cf.Batches(held_out.standardize(statistics), "torch", batch_size=256)
            found = torch.cat([network(scans).argmax(1) for scans, _ in batches]).numpy()
        labels = held_out.values(1)
        recalls = [(found[labels == label] == label).mean() for label in (0, 1)]
        print(f"Fold {fold}: balanced accuracy {np.mean(recalls):.1%}")


if __name__ == "__main__":
    main()
