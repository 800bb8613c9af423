"""The settings with which FRePo (Zhou, Nezhadarya and Ba, 2022) prepares each of its datasets."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Preset:
    mean: tuple[float, ...]
    std: tuple[float, ...]
    preprocess: Literal["standard", "zca"] = "zca"
    resolution: int | None = None
    block_size: int | None = None
    """The size of the checkerboard blocks, which share one transform."""


@dataclass(frozen=True)
class Archive:
    url: str
    folder: str
    """The folder in it that holds the splits."""


PRESETS = {
    "mnist": Preset((0.1307,), (0.3081,), "standard"),
    "fashion_mnist": Preset((0.2861,), (0.3530,), "standard"),
    "cifar10": Preset((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar100": Preset((0.5071, 0.4866, 0.4409), (0.2673, 0.2564, 0.2762)),
    "tiny_imagenet": Preset((0.4759, 0.4481, 0.3926), (0.2763, 0.2687, 0.2813), resolution=64),
    "imagenet_resized/32x32": Preset((0.4811, 0.4575, 0.4079), (0.2604, 0.2532, 0.2682)),
    "imagenet_resized/64x64": Preset((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
    "caltech_birds2011": Preset((0.4810, 0.4964, 0.4245), (0.2129, 0.2084, 0.2468), resolution=32),
    "imagenette/160px-v2": Preset(
        (0.4626, 0.4588, 0.4251), (0.2790, 0.2745, 0.2973), resolution=128, block_size=64
    ),
    "imagewoof": Preset(
        (0.4917, 0.4613, 0.3931), (0.2513, 0.2442, 0.2530), resolution=128, block_size=64
    ),
}

# TFDS's own default for this name is the full size.
TFDS_NAMES = {"imagenette": "imagenette/160px-v2"}

ARCHIVES = {
    "tiny_imagenet": Archive(
        "https://cs231n.stanford.edu/tiny-imagenet-200.zip", "tiny-imagenet-200"
    ),
    "imagewoof": Archive(
        "https://s3.amazonaws.com/fast-ai-imageclas/imagewoof2-160.tgz", "imagewoof2-160"
    ),
}
