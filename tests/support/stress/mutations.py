"""Small random changes to bytes, text, protobuf messages and the records of saved files."""

import copy
import re

import numpy as np
import onnx
from onnx import numpy_helper

from support.stress.corpus import pick

INTEGERS = [
    0,
    0,
    1,
    1,
    -1,
    -1,
    2,
    -2,
    3,
    7,
    64,
    255,
    1000,
    65536,
    2**31 - 1,
    -(2**31),
    2**40,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1e-30, 1e9, 3e38, np.inf, -np.inf, np.nan]
TEXTS = ["", "é\x1b[2J\n", '"); //*/', "../x", "a" * 300]
OPS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})


def mutated_bytes(rng, data, start=0):
    data = bytearray(data)
    place, count = int(rng.integers(start, max(len(data), start + 1))), int(rng.integers(1, 9))
    match rng.integers(8):
        case 0:
            del data[place : place + count]
        case 1:
            data[place:place] = rng.bytes(count)
        case 2 | 3:
            data[place : place + 1] = bytes([pick(rng, [0, 1, 0x7F, 0x80, 0xFF])])
        case _:
            data[place : place + 1] = bytes(x ^ 1 << rng.integers(8) for x in data[place : place + 1])
    return bytes(data)


def mutated_text(rng, text):
    words = re.findall(r"\w+|\W", text)
    for place in rng.integers(len(words), size=rng.integers(1, 3)):
        alike = [word for word in words if word.isalnum() == words[place].isalnum()]
        words[place] = pick(
            rng, [pick(rng, alike), pick(rng, alike), str(pick(rng, INTEGERS)), "", "'x'", "()"]
        )
    return "".join(words)


def mutate_model(rng, model):
    """Changes one thing in place: a tensor's elements or type, an op, an attribute, or any field."""
    messages = list(_messages(model))
    tensors = [x for x in messages if isinstance(x, onnx.TensorProto)]
    nodes = [x for x in messages if isinstance(x, onnx.NodeProto)]
    attributes = [x for x in messages if isinstance(x, onnx.AttributeProto)]
    kind = rng.random()
    if kind < 0.3 and tensors:
        _mutate_tensor(
            rng, pick(rng, [x for x in tensors if x.data_type == x.INT64 and kind < 0.15] or tensors)
        )
    elif kind < 0.4 and nodes:
        node = pick(rng, nodes)
        node.op_type = pick(rng, OPS)
        del node.attribute[:]
        _set_attribute(rng, node)
    elif kind < 0.62 and nodes:
        _set_attribute(rng, pick(rng, nodes))
    elif kind < 0.74 and model.graph.input:
        _mutate_type(rng, pick(rng, model.graph.input).type.tensor_type)
    else:
        words = [x for node in nodes for x in (*node.input, *node.output) if isinstance(x, str)]
        among = (attributes if kind < 0.8 else nodes if kind < 0.9 else None) or messages
        _mutate_field(rng, pick(rng, among), words + TEXTS)


def mutate_record(rng, record):
    """Changes one entry in place, somewhere in nested dicts and lists."""
    places = list(_places(record))
    holder, key = pick(rng, places)
    value = holder[key]
    alike = [other[place] for other, place in places if type(other[place]) is type(value)]
    kind = rng.random()
    if kind < 0.15:
        del holder[key]
    elif kind < 0.25 and isinstance(holder, list):
        holder.insert(key, value)
    elif isinstance(value, bool):
        holder[key] = not value
    elif isinstance(value, int | float):
        holder[key] = _number(rng, value)
    elif isinstance(value, str):
        holder[key] = pick(
            rng, alike if kind < 0.8 else [*TEXTS, "int64", "bool", "object", "int4", "complex64"]
        )
    elif not isinstance(value, memoryview):
        holder[key] = copy.deepcopy(pick(rng, alike)) if isinstance(holder, list) else type(value)()


def _places(holder):
    for key in range(len(holder)) if isinstance(holder, list) else holder:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _number(rng, value):
    if isinstance(value, float):
        return pick(rng, FLOATS)
    return value + int(pick(rng, [-1, 1])) if rng.random() < 0.3 else pick(rng, INTEGERS)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _messages(inner)


def _mutate_tensor(rng, tensor):
    """It stays well formed, so that the change reaches the op that reads it."""
    try:
        array = numpy_helper.to_array(tensor).copy()
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError):
        return
    if array.dtype.kind not in "biuf":
        return
    with np.errstate(all="ignore"):
        match rng.integers(8) if array.size else 0:
            case 0:
                array = array.astype(
                    pick(rng, ["float32", "float64", "float16", "int64", "int32", "uint8", "bool"])
                )
            case 1:
                array = pick(
                    rng, [array[None], array.ravel()[:0], array.ravel()[0], array.T, np.append(array, array)]
                )
            case 2:
                array = np.resize(array, [max(0, n + rng.integers(-1, 2)) for n in array.shape])
            case _:
                place = rng.integers(array.size)
                number = _number(rng, array.flat[place].item())
                array.flat[place] = np.array(
                    number if array.dtype.kind == "f" else number % 2**64, None
                ).astype(array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))


def _mutate_type(rng, type):
    dims = type.shape.dim
    match rng.integers(4) if dims else rng.integers(2):
        case 0:
            type.elem_type = rng.integers(1, 24)
        case 1:
            dims.add(dim_value=pick(rng, [0, 1, 2]))
        case 2:
            del dims[rng.integers(len(dims))]
        case 3:
            pick(rng, dims).dim_value = pick(rng, [0, 0, 1, 1, 2, 3])


def _set_attribute(rng, node):
    """One that the op has, in its own type."""
    known = onnx.defs.get_schema(node.op_type).attributes if node.op_type in OPS else {}
    for name in [pick(rng, sorted(known)), *(x for x in known if known[x].required)] if known else ():
        attribute = next((x for x in node.attribute if x.name == name), None)
        if attribute is None:
            attribute = node.attribute.add(
                name=name, type=int(known[name].type), s=known[name].default_value.s
            )
            attribute.ints.extend([1] * pick(rng, [0, 1, 2, 2, 4]))
            attribute.floats.extend([1] * rng.integers(4))
        elif known[name].required and rng.random() < 0.5:
            continue
        attribute.i, attribute.f = pick(rng, INTEGERS), pick(rng, FLOATS)
        for values, options in ((attribute.ints, INTEGERS), (attribute.floats, FLOATS)):
            if values:
                values[rng.integers(len(values))] = pick(rng, options)


def _mutate_field(rng, message, words):
    present = [field for field, _ in message.ListFields()]
    field = pick(rng, present if present and rng.random() < 0.85 else list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    is_list = hasattr(value, "append")
    place = int(rng.integers(len(value))) if is_list and value else None
    kind = rng.random()
    if kind < 0.1 or (field.message_type is not None and place is None):
        message.ClearField(field.name)
    elif place is not None and kind < 0.3:
        del value[place]
    elif place is not None and (kind < 0.45 or field.message_type is not None):
        value.append(value[place])
    elif not is_list or place is not None:
        old = value[place] if is_list else value
        if field.type == field.TYPE_BYTES:
            new = mutated_bytes(rng, old)
        else:
            new = pick(rng, words) if isinstance(old, str | bytes) else _number(rng, old)
        try:
            value.__setitem__(place, new) if is_list else setattr(message, field.name, new)
        except ValueError:  # The field is too narrow for it.
            message.ClearField(field.name)
