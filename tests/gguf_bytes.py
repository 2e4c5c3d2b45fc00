"""GGUF files put together byte by byte, so that tests can make ones that no writer would."""

import struct

U32, STRING, ARRAY = 4, 8, 9


def string(text):
    raw = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(raw)) + raw


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def u32_key(name, number):
    return key(name, U32, struct.pack("<I", number))


def array(item_kind, count, payload=b""):
    return struct.pack("<IQ", item_kind, count) + payload


def padded(data, alignment=32):
    return data + bytes(-len(data) % alignment)


def gguf_file(keys=(), tensors=(), *, version=3, alignment=32, offsets=None):
    """Each tensor is (name, sizes in GGUF order, type id, data)."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join(keys)
    body = b""
    for index, (name, sizes, type_id, data) in enumerate(tensors):
        offset = offsets[index] if offsets else len(body)
        header += string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type_id, offset)
        body += padded(bytes(data), alignment)
    return padded(header, alignment) + body


def saved(folder, data, name="model.gguf"):
    path = folder / name
    path.write_bytes(data)
    return path
