import io

import h5py
import numpy as np
import tensorflow as tf
from PIL import Image


def encoded_image(pixels, format="PNG"):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, format)
    return buffer.getvalue()


def write_rows(file, name, rows):
    dataset = file.create_dataset(name, (len(rows),), h5py.vlen_dtype(rows[0].dtype))
    for number, row in enumerate(rows):
        dataset[number] = row


def write_byte_rows(file, name, strings):
    write_rows(file, name, [np.frombuffer(each, np.uint8) for each in strings])


def feature(values):
    if values and isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
    return tf.train.Feature(int64_list=tf.train.Int64List(value=values) if values else None)


def write_examples(path, examples, compression=""):
    """With TensorFlow's own writer. A list of lists makes a feature list."""
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for example in examples:
            message = tf.train.SequenceExample()
            for name, values in example.items():
                if values and isinstance(values[0], list):
                    message.feature_lists.feature_list[name].feature.extend(map(feature, values))
                else:
                    message.context.feature[name].CopyFrom(feature(values))
            writer.write(message.SerializeToString())
    return path


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)


def damage_chunk(path, key, number):
    with h5py.File(path) as file:
        chunk = file[key].id.get_chunk_info(number)
    flip_byte(path, chunk.byte_offset + chunk.size // 2)


def pasted(text):
    """Run the program that `inspect` ends with. Gives its batches, and what it opened."""
    namespace = {"batches": []}
    program = text.split("\nTo load it\n")[1].removesuffix("...\n") + "batches.append(batch)"
    exec(program, namespace)
    return namespace["batches"], namespace.get("dataset", namespace.get("source"))


def opened_by(text):
    """Run that program without its loop, and give all samples of its source, in stored order."""
    namespace = {}
    exec(text.split("\nTo load it\n")[1].rpartition("\nfor batch in ")[0], namespace)
    return namespace["source"].read(slice(None))
