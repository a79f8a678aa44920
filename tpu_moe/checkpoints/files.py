"""A checkpoint's files, in a folder or on the Hugging Face Hub. Each is fetched when it is first needed."""

import functools
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError

from tpu_moe import shapes

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

DTYPES = {
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "I32": jnp.int32,
    "I8": jnp.int8,
    "U8": jnp.uint8,
}


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. safetensors' own NumPy reader has no fp8, so the bytes are viewed here."""

    path: Path
    offset: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def view(self) -> np.ndarray:
        """Only the pages that are used get read, and they leave the process with the array."""
        dtype = np.dtype(DTYPES[self.dtype])
        size = math.prod(self.shape) * dtype.itemsize
        raw = np.memmap(self.path, np.uint8, "r", self.offset, (size,))
        return np.asarray(raw).view(dtype).reshape(self.shape)


class Checkpoint:
    """The config and the tensors of a model."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"folder_or_repo_id is {source!r}; pass a model's folder, or its id on the Hub")
        self.source = os.fspath(source)
        self._folder = Path(source).expanduser()
        self._on_hub = isinstance(source, str) and not self._folder.exists()
        if not self._on_hub and not self._folder.is_dir():
            raise FileNotFoundError(f"{self.source} is not a folder; pass the one that holds config.json")
        self._revision = revision
        self._headers: dict[str, dict[str, Tensor]] = {}

        config = self._path("config.json", "pass a model's folder, or its id on the Hub")
        if self._on_hub:
            # The cache names the folder after its commit. A push during the load then cannot mix versions.
            self._revision = config.parent.name
        self.config = shapes.read_config(config)

    def tensor(self, name: str) -> Tensor:
        file = self.names[name]
        if name not in (header := self._header(file)):
            raise ValueError(f"{INDEX} puts {name} in {file}, which lacks it; download {self.source} again")
        return header[name]

    @functools.cached_property
    def model_optimizer_settings(self) -> dict[str, Any] | None:
        """Model Optimizer's older exports describe their quantisation in a file of its own."""
        try:
            return shapes.read_config(self._path("hf_quant_config.json", "")).get("quantization")
        except FileNotFoundError:
            return None

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """The file that holds each tensor."""
        try:
            return dict.fromkeys(self._header(SINGLE_FILE), SINGLE_FILE)
        except FileNotFoundError:
            index = self._path(
                INDEX,
                f"nor has it {SINGLE_FILE}. Pickled weights (.bin, .pt) are never opened: "
                "save the model as safetensors",
            )
        try:
            file_of = dict(json.loads(index.read_bytes())["weight_map"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{index} holds no weight_map ({error!r}); download it again") from error
        for file in set(map(str, file_of.values())):
            # Judged by name, as the Hub's cache is made of links. Windows' rules know both separators.
            path = PureWindowsPath(file)
            if path.anchor or ".." in path.parts:
                raise ValueError(f"{index} points to {file}, outside its folder; keep the shards beside it")
            if path.suffix != ".safetensors":
                raise ValueError(f"{index} points to {file}; only .safetensors files are opened")
        return file_of

    def _header(self, file: str) -> dict[str, Tensor]:
        if file not in self._headers:
            self._headers[file] = _read_header(self._path(file, f"{INDEX} lists it, so download it"))
        return self._headers[file]

    def _path(self, file: str, fix: str) -> Path:
        missing = FileNotFoundError(f"{self.source} has no {file}; {fix}")
        if not self._on_hub:
            if not (self._folder / file).is_file():
                raise missing
            return self._folder / file
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, file, revision=self._revision))
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.source} is neither a folder nor a model that you may read on the Hub; "
                "check the name, and run `hf auth login` if the model is private or gated"
            ) from error
        except FileNotFoundError as error:  # the client's own, for a file that it could not ask about
            raise FileNotFoundError(
                f"{file} of {self.source} is not in the cache, and the Hub cannot be reached; "
                "check the connection and HF_HUB_OFFLINE, or pass a folder"
            ) from error
        except EntryNotFoundError as error:
            raise missing from error


def _read_header(path: Path) -> dict[str, Tensor]:
    try:
        # This checks every offset against the shapes and the file's length.
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut off or is no safetensors file ({error}); download it again, "
            "or run `git lfs pull` if it is a Git pointer"
        ) from error
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    entries.pop("__metadata__", None)
    return {
        name: Tensor(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
    }
