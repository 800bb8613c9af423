"""Message classes for the wire format of Example and SequenceExample, without TensorFlow.

One class reads both, since an Example is a SequenceExample without feature lists.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

BYTES, FLOATS, INTEGERS = KINDS = ("bytes_list", "float_list", "int64_list")

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"bytes": _Field.TYPE_BYTES, "float": _Field.TYPE_FLOAT, "int64": _Field.TYPE_INT64}


def _example_class(**changed: dict[str, str]) -> Any:
    # Fields are numbered from 1, and "*" repeats one. A map is a list of entries on the wire.
    messages = {
        "Bytes": {"value": "*bytes"},
        "Floats": {"value": "*float"},
        "Integers": {"value": "*int64"},
        "Feature": {BYTES: "Bytes", FLOATS: "Floats", INTEGERS: "Integers"},
        "FeatureEntry": {"key": "bytes", "value": "Feature"},
        "Features": {"entries": "*FeatureEntry"},
        "Steps": {"steps": "*Feature"},
        "ListEntry": {"key": "bytes", "value": "Steps"},
        "Lists": {"entries": "*ListEntry"},
        "Example": {"features": "Features", "lists": "Lists"},
    } | changed
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field_name, declared) in enumerate(fields.items(), 1):
            field = message.field.add(name=field_name, number=number)
            field.label = _Field.LABEL_REPEATED if "*" in declared else _Field.LABEL_OPTIONAL
            type_name = declared.lstrip("*")
            field.type = _SCALARS.get(type_name, _Field.TYPE_MESSAGE)
            if type_name not in _SCALARS:
                field.type_name = f".{type_name}"
        if name == "Feature" and name not in changed:
            message.oneof_decl.add(name="kind")
            for field in message.field:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()
PackedExample = _example_class(Floats={"value": "bytes"})
"""The class for writing. Its floats are little-endian bytes, which spares an object for each."""
_UnmergedExample = _example_class(Feature=dict.fromkeys(KINDS, "*Bytes"))
"""Keeps each list of a feature apart, and each packed run of numbers in a list."""


def parse_example(data: bytes) -> Any:
    """Returns the message, or None for any other payload and one that TensorFlow would misread."""
    try:
        example = _Example.FromString(data)
    except DecodeError:
        return None
    # Protobuf sets aside the fields that it does not know, so most messages parse as empty ones.
    example.DiscardUnknownFields()
    size = example.ByteSize()
    if size == len(data):
        return example
    is_known = size == _Example.FromString(data).ByteSize()
    return example if is_known and not _has_split_values(data) else None


def strings_of(data: bytes, name: str, in_lists: bool) -> list[bytes]:
    """Returns the strings of one feature or feature list, or none if this is no Example."""
    if (example := parse_example(data)) is None:
        return []
    entries = (example.lists if in_lists else example.features).entries
    named = [entry.value for entry in entries if entry.key == name.encode()][-1:]
    features = [step for each in named for step in each.steps] if in_lists else named
    return [value for feature in features for value in getattr(feature, BYTES).value]


def _has_split_values(data: bytes) -> bool:
    """Says whether a list comes in parts. Protobuf joins them; TensorFlow keeps only the first."""
    example = _UnmergedExample.FromString(data)
    features = [entry.value for entry in example.features.entries]
    features += [step for entry in example.lists.entries for step in entry.value.steps]
    for feature in features:
        numbers = [*feature.float_list, *feature.int64_list]
        if len(numbers) + len(feature.bytes_list) > 1:
            return True
        for each in numbers:
            if each.value and each.ByteSize() > type(each)(value=each.value[:1]).ByteSize():
                return True
    return False
