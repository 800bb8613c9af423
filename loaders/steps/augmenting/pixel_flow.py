"""Follows pixels through a traced function, to tell how it moves them and to strip all else."""

import graphlib
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from crossfeed.loaders.steps.augmenting import batch_axis
from crossfeed.loaders.tfdata.analysis import graphs
from crossfeed.loaders.tfdata.analysis.operations import unversioned


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SHAPES = _names("OnesLike Rank Shape ShapeN Size ZerosLike")
_STATISTICS = _names("All Any Equal Greater GreaterEqual Less LessEqual Max Mean Min NotEqual Sum")
_RECOLOURS = _names(
    "Abs Add AdjustContrastv2 AdjustHue AdjustSaturation Ceil ClipByValue DivNoNan Exp Floor "
    "FloorDiv HSVToRGB Log Log1p Maximum Minimum Mul Neg Pow RGBToHSV RealDiv Relu Rint Round "
    "Sigmoid Sqrt Square Sub Tanh DecodeJpeg EncodeJpeg EncodeJpegVariableQuality"
)
_KEEPS = _names("Cast CheckNumerics EnsureShape Identity IdentityN StopGradient")
_RESHAPES = _names("BroadcastTo ExpandDims Pack Reshape Squeeze Transpose Unpack")
_MOVES = _names(
    "Concat Gather GatherNd MirrorPad Pad Reverse Roll Slice Split SplitV StridedSlice Tile"
)
_RESIZES = _names("ResizeArea ResizeBicubic ResizeBilinear ScaleAndTranslate")
_SAMPLERS = {
    "CropAndResize": ("method", b"nearest"),
    "ImageProjectiveTransform": ("interpolation", b"NEAREST"),
}
# How many inputs of each come before the arguments of its functions.
_CALLS = {"Case": 1, "If": 1, "PartitionedCall": 0, "StatefulPartitionedCall": 0}
_CALLS |= {"StatelessCase": 1, "StatelessIf": 1}
# The name scopes of the functions in `tf.image` that tell height and width by the rank.
_IMAGE_SCOPE = re.compile(
    r"(?:^|/)((?:stateless_)?(?:random_)?flip_(?:left_right|up_down)|rot90|transpose|resize"
    r"|central_crop|(?:crop|pad)_to_bounding_box|resize_image_with_(?:crop_or_)?pad"
    r"|adjust_contrast|per_image_standardization)(?:_\d+)?/"
)
_GREY_SCOPE = re.compile(r"(?:^|/)rgb_to_grayscale(?:_\d+)?/Tensordot")


@dataclass(frozen=True)
class Pixels:
    """Says what has happened to the pixels that a tensor holds."""

    tensor: str
    """Names the tensor that holds them in the same places, but with their first values."""
    shape: tf.TensorShape
    arguments: frozenset[int]
    """Which of the function's arguments they come from."""
    events: frozenset[str] = frozenset()
    """Any of "moved", "moved by hand" (outside `tf.image`), "moved between rows", "rearranged",
    "recoloured", and "lost" for an operation that cannot be followed."""
    scope: str = ""
    axis: int | None = 0
    """Where the arguments' first axis now lies, if that is known."""


@dataclass(frozen=True)
class ImageCall:
    """Records that a function of `tf.image` was given pixels of one of the arguments."""

    name: str
    rank: int | None
    argument: int


_Known = dict[tuple[str, int], Pixels | None]
"""The tensors that depend on pixels. None stands for a statistic, such as a mean."""


class PixelFlow:
    """Rewrites `graph` in place so that it only moves pixels, and records what it did before.

    Changes of value are bypassed, and interpolation takes the nearest pixel.
    """

    def __init__(self, graph: Any, inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]):
        self._library = graph.library
        self.image_calls: set[ImageCall] = set()
        self.casts: set[tf.DType] = set()
        known: _Known = {
            _key(tensor.name): Pixels(tensor.name, tensor.shape, frozenset([place]))
            for place, tensor in enumerate(inputs)
        }
        self._follow(graph.node, known, "")
        self.results = [known.get(_key(tensor.name)) for tensor in outputs]
        self.events = frozenset().union(*(r.events if r else {"lost"} for r in self.results))

    def _follow(self, nodes: Sequence[Any], known: _Known, outer_scope: str) -> None:
        by_name = {node.name: node for node in nodes}
        before = {node.name: [_key(name)[0] for name in node.input] for node in nodes}
        for name in graphlib.TopologicalSorter(before).static_order():
            node = by_name.get(name)
            if node is None or node.op in _SHAPES:
                continue
            keys = [_key(name) for name in node.input if not name.startswith("^")]
            given = {place: known[key] for place, key in enumerate(keys) if key in known}
            if not given:
                continue
            match = _IMAGE_SCOPE.search(node.name)
            scope = outer_scope or (match[1] if match else "")
            for place, pixels in given.items():
                if pixels is None:
                    continue
                if node.op != "DecodeJpeg":  # It is bypassed, but must still be given text.
                    node.input[place] = pixels.tensor
                if scope and not pixels.scope and "rearranged" not in pixels.events:
                    rank = pixels.shape.rank
                    self.image_calls |= {ImageCall(scope, rank, a) for a in pixels.arguments}
            if node.op in _CALLS:
                results = self._call(node, given, scope)
            else:
                results = self._operation(node, given, scope, by_name)
            for index, result in results.items():
                known[node.name, index] = result and replace(
                    result,
                    tensor=result.tensor or _reference(nodes, node.name, index),
                    shape=_shape(node, index),
                    scope=scope,
                )

    def _operation(
        self, node: Any, given: dict[int, Pixels | None], scope: str, by_name: dict[str, Any]
    ) -> dict[int, Pixels | None]:
        op, pixels = unversioned(node.op), [each for each in given.values() if each]
        shapes = node.attr.get("_output_shapes")
        outputs = range(len(shapes.list.shape) if shapes else 1)
        if not pixels or op in _STATISTICS:
            return dict.fromkeys(outputs)
        by_value = len(pixels) < len(given)
        moved = {"moved"} if scope else {"moved", "moved by hand"}
        if "random_flip" in scope and op in ("Add", "Mul"):
            events = moved  # It chooses between a batch and its mirror image by arithmetic.
        elif _GREY_SCOPE.search(node.name):
            if op == "MatMul":
                _take_first_channel(node, by_name)
            return {0: _merged(pixels, {"recoloured"})}
        elif op in _RECOLOURS or (op == "Select" and by_value):
            if len({each.tensor for each in pixels}) == 1:
                return {0: replace(_merged(pixels, {"recoloured"}), tensor=pixels[0].tensor)}
            events = {"lost"}
        elif by_value:
            events = {"lost"}
        elif op in _KEEPS or op == "Select":
            events = set()
            if op == "Cast":
                self.casts.add(tf.as_dtype(node.attr["DstT"].type))
        elif op in _RESHAPES:
            events = {"rearranged", *(moved if op == "Transpose" else ())}
        elif op in _MOVES or op == "ResizeNearestNeighbor":
            events = moved
            if batch_axis.moves_along(node, by_name, pixels[0].axis, pixels[0].shape):
                events = {"moved between rows", *moved}
        elif op in _RESIZES or op in _SAMPLERS:
            events = {"moved", "recoloured"}
            _take_nearest(node)
        else:
            events = {"lost"}
        if batch_axis.filters_along(node, pixels[0].axis):
            events = {"moved between rows", *moved, *events}
        if scope:  # What `tf.image` rearranges is still an image.
            events = events - {"rearranged"}
        merged = _merged(pixels, events)
        axis = batch_axis.axis_after(node, by_name, merged.axis, pixels[0].shape, _shape(node, 0))
        return dict.fromkeys(outputs, replace(merged, axis=axis))

    def _call(
        self, node: Any, given: dict[int, Pixels | None], scope: str
    ) -> dict[int, Pixels | None]:
        """Follows pixels through copies of the functions that a call or a conditional runs."""
        skipped = _CALLS[node.op]
        branches: dict[int, list[Pixels | None]] = {}
        for callee in graphs.callees(node):
            original = next(f for f in self._library.function if f.signature.name == callee.name)
            copy = self._library.function.add()
            copy.CopyFrom(original)
            copy.signature.name = callee.name = f"{callee.name}_{uuid.uuid4().hex}"
            known: _Known = {}
            for place, argument in enumerate(copy.signature.input_arg, skipped):
                if place in given:
                    pixels = given[place]
                    known[argument.name, 0] = pixels and replace(
                        pixels, tensor=argument.name, scope=scope
                    )
            self._follow([*copy.node_def, _returns(copy)], known, scope)
            for index, output in enumerate(copy.signature.output_arg):
                if (key := _key(copy.ret[output.name])) in known:
                    branches.setdefault(index, []).append(result := known[key])
                    if result:
                        copy.ret[output.name] = result.tensor
        results: dict[int, Pixels | None] = {}
        for index, values in branches.items():
            found = [each for each in values if each]
            # The mask's values would choose another branch than the image's do.
            lost = min(given) < skipped and any("moved" in each.events for each in found)
            results[index] = _merged(found, {"lost"} if lost else set()) if found else None
        return results


def _returns(function: Any) -> Any:
    """Returns a node that only refers to a function's results, so that their names are found."""
    return tf.compat.v1.NodeDef(name="", op="ShapeN", input=list(function.ret.values()))


def _merged(pixels: list[Pixels], events: set[str]) -> Pixels:
    arguments = frozenset().union(*(each.arguments for each in pixels))
    all_events = frozenset(events).union(*(each.events for each in pixels))
    axes = [each.axis for each in pixels if each.axis is not None]
    axis = max(axes) if len(axes) == len(pixels) else None  # One branch that turns it is enough.
    return Pixels("", tf.TensorShape(None), arguments, all_events, axis=axis)


def _key(tensor: str) -> tuple[str, int]:
    name, *rest = tensor.removeprefix("^").split(":")
    return name, int(rest[-1]) if rest else 0


def _reference(nodes: Sequence[Any], name: str, index: int) -> str:
    """Returns how other nodes name an output, which differs between graphs and functions."""
    uses = (text for node in nodes for text in node.input if text.startswith(name))
    return next((text for text in uses if _key(text) == (name, index)), f"{name}:{index}")


def _shape(node: Any, index: int) -> tf.TensorShape:
    shapes = node.attr.get("_output_shapes")
    return tf.TensorShape(shapes.list.shape[index] if shapes else None)


def _take_first_channel(product: Any, by_name: dict[str, Any]) -> None:
    weights = by_name[_key(product.input[1])[0]]
    while weights.op != "Const":
        weights = by_name[_key(weights.input[0])[0]]
    old = weights.attr["value"].tensor
    old.CopyFrom(tf.make_tensor_proto([1, 0, 0], old.dtype, tf.TensorShape(old.tensor_shape)))


def _take_nearest(node: Any) -> None:
    if sampler := _SAMPLERS.get(unversioned(node.op)):
        node.attr[sampler[0]].s = sampler[1]
        return
    if "half_pixel_centers" not in node.attr:
        node.attr["half_pixel_centers"].b = True
    node.op = "ResizeNearestNeighbor"
    del node.input[2:]
    for name in ("antialias", "kernel_type"):
        node.attr.pop(name, None)
