import numpy as np
from PIL import Image


def noise(*shape, seed=0):
    return np.random.RandomState(seed).randint(0, 256, shape).astype(np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_folder(root, train=12, test=4, shape=(4, 4, 3), held_out="val"):
    """Two classes of PNG files. Returns each split's images in [0, 1], and its labels."""
    splits = []
    for seed, (name, count) in enumerate([("train", train), (held_out, test)]):
        images, labels = noise(count, *shape, seed=seed), np.arange(count) * 2 // max(count, 1)
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            save(root / name / ("cat", "dog")[label] / f"{number:03d}.png", image)
        splits.append((images / np.float32(255), labels))
    return splits
