"""ZCA straight from its definition, in float64, with slices for blocks and an SVD."""

import numpy as np


def block_slices(shape, size, checkerboard):
    if size is None:
        return [np.s_[:]]
    down, across = shape[0] // size, shape[1] // size
    if checkerboard:
        return [np.s_[:, i::down, j::across] for i in range(down) for j in range(across)]
    corners = [(i * size, j * size) for i in range(down) for j in range(across)]
    return [np.s_[:, top : top + size, left : left + size] for top, left in corners]


def whitened(
    train, images, regularization=0.1, block_size=None, checkerboard=False, shared_block=False
):
    train, count = np.asarray(train, np.float64), len(train)
    centred, result = train - train.mean(axis=0), images - train.mean(axis=0)
    blocks = block_slices(train.shape[1:], block_size, checkerboard)
    flat = [centred[block].reshape(count, -1) for block in blocks]
    covariances = [rows.T @ rows / count for rows in flat]
    if shared_block:
        covariances = [np.mean(covariances, axis=0)] * len(blocks)
    for block, covariance in zip(blocks, covariances, strict=True):
        ridge = regularization * np.trace(covariance) / len(covariance)
        u, s, _ = np.linalg.svd(covariance + ridge * np.eye(len(covariance)), hermitian=True)
        s[count:] = 1
        rows = result[block].reshape(len(result), -1) @ (u * s**-0.5) @ u.T
        result[block] = rows.reshape(result[block].shape)
    return result


def whitened_by_gram(train, regularization=0.1):
    """`whitened(train, train)` without a d x d matrix, since X f(X'X) = f(XX') X."""
    rows = (train - train.mean(axis=0, dtype=np.float64)).reshape(len(train), -1)
    gram = rows @ rows.T / len(rows)
    s, u = np.linalg.eigh(gram + regularization * rows.var(axis=0).mean() * np.eye(len(gram)))
    return ((u * s**-0.5) @ u.T @ rows).reshape(train.shape)


def correlated(count, *shape, seed=0, dtype=np.float32):
    noise = np.random.RandomState(seed).standard_normal((count, *shape))
    return (noise.cumsum(axis=1) + noise.mean(axis=-1, keepdims=True) + 2).astype(dtype)
