"""Mixup and CutMix."""

from typing import Any

import tensorflow as tf

from crossfeed.loaders import arguments
from crossfeed.loaders.steps import base
from crossfeed.loaders.tfdata.stateless_random import Stream, draw_key, fractions

_PARTNERS, _METHOD, _GAMMAS, _POWERS, _BOXES = range(5)
# Beyond these, float32 overflows, and the shares are 0, 1 or a half anyway.
_MIN_ALPHA, _MAX_ALPHA = 1e-20, 1e20


@base.step
def mix(
    ds: tf.data.Dataset,
    *,
    mixup_alpha: float = 0,
    cutmix_alpha: float = 0,
    seed: int | None = None,
    num_classes: int | None = None,
) -> tf.data.Dataset:
    """Mixes each sample in a batch of `(images, labels)` with another one, chosen at random.

    Each sample draws its own share from Beta(alpha, alpha). Under CutMix, the labels are weighted
    by the area that was pasted. Integer images and labels become float32. Channels come last.
    CutMix refuses labels that are shaped like the images.

        ds = mix(batches, mixup_alpha=0.2, cutmix_alpha=1.0, num_classes=1000)

    Args:
        mixup_alpha, cutmix_alpha: 0 turns the method off. With both on, each batch gets one, with
            equal chances. With both off, only the dtypes and the labels' encoding change, which
            suits evaluation.
        seed: Makes the draws reproducible. All ranks pass the same one.
        num_classes: Needed for integer labels, which are one-hot encoded.
    """
    mixup = base.number_between("mixup_alpha", mixup_alpha, 0, _MAX_ALPHA)
    cutmix = base.number_between("cutmix_alpha", cutmix_alpha, 0, _MAX_ALPHA)
    classes = arguments.optional_integer("num_classes", num_classes, 1)
    arguments.seed(seed)
    _check(ds.element_spec, classes, bool(cutmix))

    def converted(batch: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return _floating(batch[0]), _encoded(batch[1], classes)

    def mixed(batch: Any, number: tf.Tensor) -> Any:
        images, labels = converted(batch)
        partners = _partners(tf.shape(images)[0], draw_key(number, _PARTNERS))

        def blend() -> tuple[tf.Tensor, tf.Tensor]:
            shares = _beta(mixup, tf.size(partners), number)
            return _blended(images, partners, shares), shares

        def paste() -> tuple[tf.Tensor, tf.Tensor]:
            return _pasted(images, partners, _beta(cutmix, tf.size(partners), number), number)

        if mixup and cutmix:
            coin = fractions([], draw_key(number, _METHOD))
            result, shares = tf.cond(coin < 0.5, blend, paste)
        else:
            result, shares = blend() if mixup else paste()
        return (
            tf.ensure_shape(result, images.shape),
            tf.ensure_shape(_blended(labels, partners, shares), labels.shape),
        )

    if not (mixup or cutmix):
        return base.map_elements(ds, converted, own_code=True)
    return base.map_with_draws(ds, mixed, seed, Stream.MIX, own_code=True)


def _check(spec: Any, classes: int | None, cutmix: bool) -> None:
    if not (
        isinstance(spec, tuple)
        and len(spec) == 2
        and all(isinstance(part, tf.TensorSpec) and part.shape.rank for part in spec)
        and spec[0].shape[:1].is_compatible_with(spec[1].shape[:1])
    ):
        raise ValueError(f"mix needs batches of (images, labels), got {spec}. Batch first.")
    images, labels = spec
    if cutmix and images.shape.rank not in (3, 4):
        raise ValueError(f"CutMix needs (batch, height, width[, channels]), got {images.shape}")
    if cutmix and labels.shape.rank > 2 and labels.shape[1:3].is_compatible_with(images.shape[1:3]):
        raise ValueError(
            f"Labels of shape {labels.shape} look like masks, which CutMix would blend and not "
            "paste. Join them to the images as further channels, and split them after."
        )
    if _are_class_numbers(labels):
        if classes is None:
            raise ValueError(f"Labels of {labels.dtype.name} cannot be blended: pass num_classes.")
    elif not labels.dtype.is_floating and (classes is None or labels.shape.rank != 2):
        raise ValueError(
            f"Labels of {labels.dtype.name} and shape {labels.shape} cannot be blended. If they "
            "are one-hot, pass num_classes; otherwise encode them as floats."
        )
    elif classes is not None and labels.shape[1:].as_list() not in ([classes], [None]):
        raise ValueError(
            f"num_classes={classes} does not fit {labels.dtype.name} labels of shape "
            f"{labels.shape}. Class numbers must be integers, one per sample."
        )


def _are_class_numbers(labels: Any) -> bool:
    discrete = labels.dtype.is_integer or labels.dtype.is_bool
    return bool(discrete) and labels.shape[1:].as_list() in ([], [1])


def _encoded(labels: tf.Tensor, classes: int | None) -> tf.Tensor:
    if not _are_class_numbers(labels):
        return _floating(labels)
    numbers = tf.cast(labels if labels.shape.rank == 1 else labels[:, 0], tf.int64)
    least, most = tf.reduce_min(numbers), tf.reduce_max(numbers)
    # `one_hot` would turn a stray label into zeros.
    message = f"With num_classes={classes}, labels must be below that and not negative. Got"
    known = (least >= 0) & (most < classes)
    return tf.one_hot(base.checked(numbers, known, message, least, "to", most), classes)


def _floating(values: tf.Tensor) -> tf.Tensor:
    return values if values.dtype.is_floating else tf.cast(values, tf.float32)


def _partners(count: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Pairs each sample with its successor in one random cycle, so none is its own partner."""
    order = tf.argsort(fractions([count], key))
    return tf.gather(tf.roll(order, 1, 0), tf.math.invert_permutation(order))


def _beta(alpha: float, count: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    """Draws X / (X + Y), where X and Y are Gamma(alpha), as Gamma(alpha + 1) * U ** (1 / alpha).

    That allows logarithms. With a small alpha both draws would underflow, and blend evenly.
    """
    gammas = tf.random.stateless_gamma([2, count], draw_key(number, _GAMMAS), alpha + 1)
    uniforms = 1 - fractions([2, count], draw_key(number, _POWERS))
    logs = tf.math.log(gammas) + tf.math.log(uniforms) / max(alpha, _MIN_ALPHA)
    return tf.sigmoid(logs[0] - logs[1])


def _blended(values: tf.Tensor, partners: tf.Tensor, shares: tf.Tensor) -> tf.Tensor:
    weights = tf.reshape(tf.cast(shares, values.dtype), [-1] + [1] * (values.shape.rank - 1))
    return values + weights * (tf.gather(values, partners) - values)


def _pasted(
    images: tf.Tensor, partners: tf.Tensor, shares: tf.Tensor, number: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Pastes in a box of each partner. Also returns the share that it covers within the edges."""
    count, height, width, *channels = base.sizes(images)
    centres = fractions([2, count, 1], draw_key(number, _BOXES))
    half = tf.sqrt(shares)[:, None] / 2

    def covered(size: Any, centre: tf.Tensor) -> tf.Tensor:
        pixels = (tf.cast(tf.range(size), tf.float32) + 0.5) / tf.cast(size, tf.float32)
        return tf.abs(pixels - centre) < half

    rows, columns = covered(height, centres[0]), covered(width, centres[1])
    tall, wide = (tf.reduce_mean(tf.cast(side, tf.float32), 1) for side in (rows, columns))
    # Broadcasting over a short channel axis is slow, so channels are folded into the width.
    if channels:
        columns = tf.repeat(columns, channels[0], axis=1)
    flat = tf.reshape(images, [count, height, tf.shape(columns)[1]])
    result = tf.where(rows[:, :, None] & columns[:, None], tf.gather(flat, partners), flat)
    return tf.reshape(result, tf.shape(images)), tall * wide
