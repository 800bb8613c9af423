"""Short recipes for what `crossfeed.steps` leaves to tf.data. They run under each Keras backend.

A comment that starts with an arrow shows what its line prints.
"""

import keras
import numpy as np
import tensorflow as tf

import crossfeed as cf

Dataset = tf.data.Dataset
sentences = Dataset.range(1, 5).map(lambda n: tf.range(1, n + 1))  # [1], [1, 2], ...


def first(ds):
    return next(iter(cf.Loader(ds, "numpy")))


# Ragged batches. Outside TensorFlow a ragged batch arrives as `cf.Ragged`: flat values, and where
# each row starts.
batch = first(sentences.ragged_batch(3))
print(batch.values, batch.row_splits)  # -> [1 1 2 1 2 3] [0 1 3 6]


# Teacher forcing. Shift before padding, so that the end token follows the last real one.
START, END = 8, 9
pairs = sentences.map(lambda ids: (tf.concat([[START], ids], 0), tf.concat([ids, [END]], 0)))
(inputs, targets), (_, mask) = first(cf.steps.batch_by_length(pairs, 2, report="mask"))
print(inputs[0], targets[0], mask[0])  # -> [8 1 0] [1 9 0] [ True  True False]


# Text vectorisation. Keras's text layers run inside tf.data under every backend.
texts = Dataset.from_tensor_slices({"text": ["The cat, the hat", "the cat"], "label": [0, 1]})
vectorise = keras.layers.TextVectorization(output_sequence_length=5)
vectorise.adapt(texts.map(lambda row: row["text"]).batch(64))
batch = first(cf.steps.map_fields(texts.batch(2), {"text": vectorise}))
print(batch["text"].tolist())  # -> [[2, 3, 2, 4, 0], [2, 3, 0, 0, 0]]


# Vocabulary lookup. Index 0 stands for any value outside the vocabulary.
rows = Dataset.from_tensor_slices({"colour": ["green", "pink", "red"]}).batch(3)
lookup = keras.layers.StringLookup(vocabulary=["red", "green"])
print(first(cf.steps.map_fields(rows, {"colour": lookup}))["colour"])  # -> [2 0 1]


# Naming and selecting columns.
table = Dataset.from_tensor_slices(np.float32([[31, 170, 1], [45, 182, 0]]))
named = table.map(lambda row: dict(zip(["age", "height", "smokes"], tf.unstack(row), strict=True)))
chosen = named.map(lambda row: ({name: row[name] for name in ["age"]}, row["smokes"]))
features, labels = first(chosen.batch(2))
print(list(features), features["age"], labels)  # -> ['age'] [31. 45.] [1. 0.]


# Grey to RGB.
grey = Dataset.from_tensors((np.full((28, 28), 7, "uint8"), 3))
rgb = cf.steps.map_fields(grey, {0: lambda image: tf.image.grayscale_to_rgb(image[..., None])})
print(rgb.element_spec[0].shape, first(rgb)[0][0, 0])  # -> (28, 28, 3) [7 7 7]


# Joining in- and out-of-distribution sets. Keep the fields that both have, and mark where each
# sample came from.
inside = Dataset.from_tensor_slices({"x": [1.0, 2.0], "label": [0, 1]})
outside = Dataset.from_tensor_slices({"x": [9.0], "source": ["web"]})
common = inside.element_spec.keys() & outside.element_spec.keys()


def marked(ds, is_inside):
    return ds.map(lambda row: {name: row[name] for name in common} | {"inside": is_inside})


batch = first(marked(inside, True).concatenate(marked(outside, False)).batch(3))
print(sorted(batch), batch["x"])  # -> ['inside', 'x'] [1. 2. 9.]
print(batch["inside"])  # -> [ True  True False]


# Dropping long sequences. A batch size of 0 drops a bucket. A filter does the same without buckets.
# Neither has a `len`.
bucketed = cf.steps.batch_by_length(sentences, [8, 0], boundaries=[2])
filtered = cf.steps.batch_by_length(sentences.filter(lambda ids: tf.size(ids) <= 2), 8)
print(first(bucketed).tolist(), first(filtered).tolist())  # -> [[1, 0], [1, 2]] [[1, 0], [1, 2]]


# Keypoints that follow a crop or a rescale. Transform both in one function. The points here are
# (row, column), with pixel centres at integers.
def crop(image, points):
    corner = tf.random.uniform([2], 0, 3, tf.int32)
    cropped = tf.slice(image, [corner[0], corner[1], 0], [6, 6, 1])
    return cropped, points - tf.cast(corner, "float32")


def enlarge(image, points):
    scale = 18 / tf.cast(tf.shape(image)[:2], "float32")
    return tf.image.resize(image, (18, 18)), (points + 0.5) * scale - 0.5


image = np.zeros((8, 8, 1), "float32")
image[3, 4] = 1
samples = Dataset.from_tensors((image, [[3.0, 4.0]]))
moved, points = first(cf.steps.augment(samples, crop, seed=0).map(enlarge))
row, column = points[0].round().astype(int)
print(moved[row, column].round(2))  # -> [1.]


# Stages active in one mode only. `prepare` switches its own stages. Use an ordinary `if` for
# others, since steps are functions.
def pipeline(training):
    ds = Dataset.from_tensors(np.arange(16).reshape(4, 4, 1)).repeat(64)
    ds = cf.steps.resize(ds, (2, 2), method="random_crop" if training else "center_crop", seed=0)
    return cf.steps.prepare(ds, batch_size=64, training=training)


print([len(np.unique(first(pipeline(mode)), axis=0)) for mode in (True, False)])  # -> [9, 1]


# Per-replica batch size and step counts. Shards can differ by one sample. Take the same number from
# each, so that no replica waits in a collective for another that has finished. `take` follows the
# shuffle, so the samples left out vary.
samples, replicas, global_batch = Dataset.range(103), 4, 8
step_count = len(samples) // global_batch
per_replica = global_batch // replicas
shards = [
    cf.steps.prepare(
        samples,
        batch_size=per_replica,
        training=True,
        num_shards=replicas,
        shard_index=rank,
        take=step_count * per_replica,
    )
    for rank in range(replicas)
]
print([len(shard) for shard in shards], first(shards[0]).shape)  # -> [12, 12, 12, 12] (2,)


# tf.data options for determinism and fusion. The steps keep their order whatever `deterministic`
# says. Setting it to `False` lets your own parallel maps reorder, which gives up the promise of
# equal batches.
options = tf.data.Options()
options.deterministic = True
options.experimental_optimization.map_fusion = True
options.experimental_optimization.map_and_batch_fusion = True
options.threading.private_threadpool_size = 4
ds = Dataset.range(4).map(tf.square, tf.data.AUTOTUNE).map(tf.negative, tf.data.AUTOTUNE).batch(4)
print(first(ds.with_options(options)))  # -> [ 0 -1 -4 -9]
