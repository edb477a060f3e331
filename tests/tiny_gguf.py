"""Write small GGUF files for tests, with no code of the product and no checks."""

import struct

import numpy as np

STRING, ARRAY = 8, 9
TYPE_IDS = {
    "uint8": 0, "int8": 1, "uint16": 2, "int16": 3, "uint32": 4, "int32": 5, "float32": 6, "bool": 7,
    "uint64": 10, "int64": 11, "float64": 12,
}  # fmt: skip
DTYPES = {bool: np.bool_, int: np.uint32, float: np.float32}


def write_gguf(path, metadata=None, tensors=None):
    """Write a file and return its path.

    A metadata value is a str, bytes, bool, int (u32), float (f32), list (i32 for ints), or a NumPy scalar
    or array. A tensor is a float32 or float16 array, or (type id, shape with the columns first, bytes).
    """
    metadata, tensors = metadata or {}, tensors or {}
    alignment = int(metadata.get("general.alignment", 32)) or 32
    header = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += _string(key) + _value(value)
    data = bytearray()
    for name, tensor in tensors.items():
        if isinstance(tensor, np.ndarray):
            tensor = ({"float32": 0, "float16": 1}[tensor.dtype.name], tensor.shape[::-1], tensor.tobytes())
        type_id, shape, content = tensor
        header += _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type_id, len(data))
        data += bytes(content)
        data += bytes(-len(data) % alignment)
    path.write_bytes(header + bytes(-len(header) % alignment) + data)
    return path


def mutate(content, header_size, generator):
    """Damage one to three places of a header with a flipped bit or an awkward number."""
    damaged = bytearray(content)
    for _ in range(generator.randint(1, 3)):
        place, width = generator.randrange(header_size - 8), generator.choice([1, 4, 8])
        top = 1 << 8 * width
        flipped = int.from_bytes(damaged[place : place + width], "little") ^ 1 << generator.randrange(8)
        value = generator.choice([flipped, flipped, 0, 1, top // 2, top - 1, generator.randrange(top)])
        damaged[place : place + width] = value.to_bytes(width, "little")
    return damaged


def _string(text):
    encoded = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(encoded)) + encoded


def _value(value):
    if isinstance(value, str | bytes):
        return struct.pack("<I", STRING) + _string(value)
    if isinstance(value, list):
        if not value or isinstance(value[0], str | bytes):
            return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_string, value))
        value = np.array(value, {**DTYPES, int: np.int32}[type(value[0])])
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, TYPE_IDS[value.dtype.name], value.size) + value.tobytes()
    scalar = DTYPES.get(type(value), type(value))(value)
    return struct.pack("<I", TYPE_IDS[scalar.dtype.name]) + scalar.tobytes()
