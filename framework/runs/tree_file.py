"""Stores nested dicts and lists of arrays and plain values as one safetensors file. Nothing is pickled."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import Tensor

from noisyrl.framework.runs.files import replace_atomically

_ARRAY = "$array"


def serialise_tree(tree: Any) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """Returns the tensors and metadata of a safetensors file. Raises TypeError for a value that is not plain data."""
    arrays: dict[str, NDArray[Any]] = {}

    def extract_arrays(value: Any, key: str) -> Any:
        if isinstance(value, Tensor):
            value = value.numpy(force=True)
        if isinstance(value, np.ndarray):
            arrays[key] = np.asarray(value, order="C")
            return {_ARRAY: key}
        if isinstance(value, dict):
            return {name: extract_arrays(item, f"{key}/{name}".lstrip("/")) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [extract_arrays(item, f"{key}/{index}") for index, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    return arrays, {"tree": json.dumps(extract_arrays(tree, ""))}


def write_tree(path: Path, tree: Any) -> int:
    """Returns the file's checksum."""
    arrays, metadata = serialise_tree(tree)
    with replace_atomically(path) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode
        save_file(arrays, temporary_path, metadata)
        temporary_path.chmod(default_mode)  # safetensors restricts the file to its owner
    return compute_checksum(path)


def read_tree(path: Path) -> Any:
    # Torch's reader maps the file, so a large replay is not held in memory twice.
    with safe_open(path, framework="pt") as file:

        def restore_array(mapping: dict[str, Any]) -> Any:
            return file.get_tensor(mapping[_ARRAY]).numpy() if _ARRAY in mapping else mapping

        return json.loads(file.metadata()["tree"], object_hook=restore_array)


def compute_checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value
