"""How models are stored: versioned JSON, safetensors and Arrow. Nothing here can run code when it is read."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from towers.errors import InputError

if TYPE_CHECKING:  # settings and manifests are read by processes that load no PyTorch
    from torch import Tensor


def write_document(path: Path, kind: str, version: int, body: Mapping[str, Any]) -> None:
    """Write `body` as JSON, marked with its kind and format version. Makes the folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"format": kind, "version": version, **body}
    path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_document(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """What `write_document` wrote, with its `version`. Another kind, or a version above `newest`, is refused."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read the {kind}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(document, dict) or document.get("format") != kind or not isinstance(document.get("version"), int):
        raise InputError(f"{path} is not an adframe {kind}")
    if document["version"] > newest:
        raise InputError(
            f"{path} holds {kind} format {document['version']}, and this adframe reads up to {newest}: upgrade adframe"
        )
    return document


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"]) -> None:
    """Tied weights are written once under each of their names."""
    import safetensors.torch

    copies, seen = {}, set()
    for name, tensor in tensors.items():
        copy = tensor.detach().cpu().contiguous()
        address = copy.untyped_storage().data_ptr()
        copies[name] = copy.clone() if address in seen else copy
        seen.add(address)
    # Not `save_file`, whose files only their owner can read.
    path.write_bytes(safetensors.torch.save(copies))


def read_tensors(path: Path) -> dict[str, "Tensor"]:
    """The tensors are copies, so the file may be replaced or deleted while they are in use."""
    import safetensors.torch

    try:
        return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error


def write_arrow(path: Path, table: pa.Table) -> None:
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)


def read_arrow(path: Path) -> pa.Table:
    try:
        with pa.OSFile(str(path)) as source:
            table = pa.ipc.open_file(source).read_all()
        table.validate(full=True)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    return table


def digest(folder: Path) -> bytes:
    """Equal for folders whose files are equal."""
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            whole.update(hashlib.file_digest(file, "sha256").digest())
    return whole.digest()
