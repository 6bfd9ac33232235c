"""Reads and alters checkpoints by docs/formats.md alone, with none of the trainer's code."""

import json
import struct
import zlib

import numpy as np

NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "I8": "i1"}


def checkpoint(out, step):
    return out / f"checkpoints/step_{step:08}"


def split_safetensors(data):
    """The parsed header, and the bytes after it."""
    end = 8 + struct.unpack_from("<Q", data)[0]
    return json.loads(data[8:end]), data[end:]


def join_safetensors(header, body):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def edit_header(path, change):
    """`change` alters the parsed header in place."""
    header, body = split_safetensors(path.read_bytes())
    change(header)
    path.write_bytes(join_safetensors(header, body))


def fill_elements(path, name, first, values):
    """Overwrites elements of an F32 tensor."""
    header, body = split_safetensors(path.read_bytes())
    start, new = header[name]["data_offsets"][0] + 4 * first, np.asarray(values, "<f4").tobytes()
    path.write_bytes(join_safetensors(header, body[:start] + new + body[start + len(new) :]))


def flat_tensors(path):
    """Each tensor of a safetensors file as flat fp32."""
    header, body = split_safetensors(path.read_bytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        values = np.frombuffer(body[slice(*entry["data_offsets"])], NUMPY_TYPES[entry["dtype"]])
        tensors[name] = (values.astype("<u4") << 16).view("<f4") if entry["dtype"] == "BF16" else values.astype("<f4")
    return tensors


def read_state(folder):
    """{"tensor/array": flat fp32}, with the low bits joined to their weights."""
    pieces = {}
    for path in folder.glob("rank_*.safetensors"):
        for name, values in flat_tensors(path).items():
            array, first = name.rsplit("/", 1)
            pieces.setdefault(array, {})[int(first)] = values
    state = {array: np.concatenate([parts[first] for first in sorted(parts)]) for array, parts in pieces.items()}
    for array in [array for array in state if array.endswith("/low_bits")]:
        weight = array.replace("/low_bits", "/weight")
        state[weight] = (state[weight].view("<i4") + 256 * state.pop(array).astype("<i4")).view("<f4")
    assert state, f"{folder} holds no tensors"
    return state


def assert_same_state(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if found[name].tobytes() != expected[name].tobytes()] == []


def seal(folder, change=lambda manifest: None):
    """Makes the sizes and checksums fit the files again. `change` alters the parsed manifest after that."""
    manifest = json.loads((folder / "checkpoint.json").read_text())
    files = [path.read_bytes() for path in sorted(folder.glob("rank_*.safetensors"))]
    manifest["files"] = [{"bytes": len(data), "checksum": zlib.crc32(data)} for data in files]
    del manifest["checksum"]
    change(manifest)
    rest = json.dumps(manifest)[1:].encode()
    (folder / "checkpoint.json").write_bytes(b'{"checksum": "%08x",\n' % zlib.crc32(rest) + rest)


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)
