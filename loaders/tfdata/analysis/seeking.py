"""Trace a position in a pipeline back to its sources, where its operations allow that."""

import tensorflow as tf

from crossfeed.loaders.core.ordering.order import Start
from crossfeed.loaders.core.ordering.seeking import Link, Seek
from crossfeed.loaders.tfdata import annotations, lineage
from crossfeed.loaders.tfdata.analysis import determinism
from crossfeed.loaders.tfdata.analysis.operations import Property, has


def links(dataset: tf.data.Dataset) -> dict[tf.data.Dataset, Link | None]:
    """Links the dataset to each of its stages. A link is None where positions are unrelated."""
    found: dict[tf.data.Dataset, Link | None] = {}
    last: _Linked = dataset, Link()
    for node, link in lineage.ancestors(last, _linked_inputs):
        found[node] = link if found.get(node, link) == link else None
    return found


_Linked = tuple[tf.data.Dataset, Link | None]


def _linked_inputs(linked: _Linked) -> list[_Linked]:
    node, link = linked
    if stated := lineage.annotation(node, annotations.StatedLength):
        return [(stated.source, link)]
    return [(earlier, link and _through(node, link)) for earlier in lineage.all_inputs(node)]


def _through(node: tf.data.Dataset, link: Link) -> Link | None:
    operation = lineage.operation(node)
    if has(node, Property.ONE_TO_ONE) or operation == "AssertCardinality":
        return link
    if operation == "Take":
        return link._replace(whole=False)
    size = lineage.batch_size(node) if has(node, Property.BATCHES) else None
    return link._replace(factor=link.factor * size) if size else None


def seek(dataset: tf.data.Dataset, position: int) -> Seek | None:
    """Returns the starts for a pass to begin at an element, or None if it must be replayed."""
    found = Seek()
    return found if _seek(found, dataset, Start(position), 1) else None


def _seek(found: Seek, node: tf.data.Dataset, start: Start, per: int) -> bool:
    """Adds the starts behind `node`. `start` counts its elements, `per` for each final element."""
    if planned := lineage.annotation(node, annotations.Planned):
        drawn = start._replace(position=start.position * planned.draws_per_element)
        return (
            planned.plan.can_seek
            and found.add_plan(planned.plan, planned.variables[-1], start, per)
            and all(found.add(variable, drawn) for variable in planned.variables[:-1])
        )
    if values := lineage.annotation(node, annotations.ByPosition):
        return found.add(values.variable, start)
    if (equal := lineage.annotation(node, annotations.EqualBatches)) and equal.filled:
        return False
    if stated := lineage.annotation(node, annotations.StatedLength):
        return not stated.checked and _seek(found, stated.source, start, per)

    operation, inputs = lineage.operation(node), lineage.inputs(node)
    if has(node, Property.BATCHES) and (size := lineage.batch_size(node)):
        start, per = start._replace(position=start.position * size), per * size
    elif operation == "Repeat":
        length, count = int(inputs[0].cardinality()), lineage.argument(node, "count")
        if length <= 0 or "Repeat" in map(lineage.operation, links(inputs[0])):
            return False
        done, position = divmod(start.position, length)
        start = Start(position, done, None if count < 0 else max(count - done, 0))
        found.repeats = True
    elif operation == "AssertCardinality":
        if node.cardinality() != tf.data.INFINITE_CARDINALITY:
            return False
    elif not (has(node, Property.ONE_TO_ONE) and determinism.is_stateless(node)):
        return False
    return all(_seek(found, earlier, start, per) for earlier in inputs)
