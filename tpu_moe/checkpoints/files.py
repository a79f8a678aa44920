"""A checkpoint's files, in a folder or on the Hugging Face Hub. Each is fetched when it is first needed."""

import functools
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError

from tpu_moe import shapes
from tpu_moe.checkpoints.fields import REQUIRED, Fields

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_config.json"
SMALL_TENSOR_BYTES = 2**16

DTYPES = {
    "F32": jnp.float32,
    "F16": jnp.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "I64": np.int64,
    "I32": jnp.int32,
    "I8": jnp.int8,
    "U8": jnp.uint8,
}


class Tensor(NamedTuple):
    """Where a tensor lies. safetensors' own NumPy reader has no fp8, so the bytes are viewed here."""

    path: Path
    offset: int
    end: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.end - self.offset

    def view(self) -> np.ndarray:
        """A memory map: only the pages that are used are read, and they are freed with the array."""
        raw = np.memmap(self.path, np.uint8, "r", self.offset, (self.nbytes,))
        return np.asarray(raw).view(DTYPES[self.dtype]).reshape(self.shape)


def read_stacked(tensors: Sequence[Tensor]) -> np.ndarray:
    """Tensors of one dtype and shape, with a new leading axis. Mapping small ones costs more than reading."""
    first, size = tensors[0], tensors[0].nbytes
    if len(tensors) == 1 and size > SMALL_TENSOR_BYTES:
        return first.view()[None]
    raw = np.empty((len(tensors), size), np.uint8)
    for path, run in itertools.groupby(zip(tensors, raw, strict=True), lambda pair: pair[0].path):
        with path.open("rb", buffering=0) as file:
            for tensor, row in run:
                file.seek(tensor.offset)
                if file.readinto(row) != size:
                    raise ValueError(f"{path} was cut off while it was read; download it again")
    return raw.view(DTYPES[first.dtype]).reshape(len(tensors), *first.shape)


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
        self._unlisted: dict[str, list[str]] = {}  # by shard, its tensors that the index does not put there

        config = self._path("config.json", "pass a model's folder, or its id on the Hub")
        if self._on_hub:
            # The cache names the folder after its commit. A push during the load then cannot mix versions.
            self._revision = config.parent.name
        self.config = shapes.read_config(config)

    def tensor(self, name: str, block: tuple[str, ...]) -> Tensor:
        """A tensor of the block whose names start with one of `block`."""
        file = self.names[name]
        if name not in (header := self._header(file)):
            raise ValueError(f"the index puts {name} in {file}, which lacks it; download {self.source} again")
        if file not in self._unlisted:
            self._unlisted[file] = [other for other in header if self.names.get(other) != file]
        # transformers loads all that a shard holds, whatever the index says.
        for other in self._unlisted[file]:
            if other.startswith(block):
                raise ValueError(
                    f"{file} holds {other}, but the index does not put it there; "
                    f"remove the stale tensor, or download {self.source} again"
                )
        return header[name]

    def side_config(self, file: str) -> Fields | None:
        """A JSON file beside config.json, if there is one."""
        try:
            return Fields(shapes.read_config(self._path(file, "")), file)
        except FileNotFoundError:
            return None

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """The file that holds each tensor. Of several sets of weights, it is the one transformers picks."""
        if self.side_config(ADAPTER) is not None:
            raise ValueError(
                f"{self.source} has an {ADAPTER}, whose adapter transformers would add to these weights; "
                "merge it into them, or load a folder without it"
            )
        if (file := Fields(self.config).text("transformers_weights", None)) is not None:
            _check_file_name("the config's transformers_weights", file.removesuffix(".index.json"))
            return self._names_in(file, "the config's transformers_weights names it")
        try:
            return self._names_in(SINGLE_FILE, "")
        except FileNotFoundError:
            return self._names_in(
                INDEX,
                f"nor has it {SINGLE_FILE}. Pickled weights (.bin, .pt) are never opened: "
                "save the model as safetensors",
            )

    def _names_in(self, file: str, fix: str) -> dict[str, str]:
        """From one file of weights, or from an index of shards."""
        if file.endswith(".safetensors"):
            return dict.fromkeys(self._header(file, fix), file)
        index = self._path(file, fix)
        try:
            weight_map = Fields(shapes.read_config(index)).child("weight_map", REQUIRED)
            file_of = {name: weight_map.text(name) for name in weight_map}
        except ValueError as error:
            raise ValueError(
                f"{index} holds no weight_map from tensors' names to files; download it again"
            ) from error
        for shard in set(file_of.values()):
            _check_file_name(str(index), shard)
        return file_of

    def _header(self, file: str, fix: str = "the index lists it, so download it") -> dict[str, Tensor]:
        if file not in self._headers:
            self._headers[file] = _read_header(self._path(file, fix))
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
        except FileNotFoundError as error:  # huggingface_hub raises this when it is offline
            raise FileNotFoundError(
                f"{file} of {self.source} is not in the cache, and the Hub cannot be reached; "
                "check the connection and HF_HUB_OFFLINE, or pass a folder"
            ) from error
        except EntryNotFoundError as error:
            raise missing from error


def _check_file_name(source: str, file: str) -> None:
    # The name is checked, not the resolved path, because files in the Hub's cache are symbolic links.
    path = PureWindowsPath(file)  # which splits at both kinds of slash
    if path.anchor or ".." in path.parts:
        raise ValueError(f"{source} points to {file}, outside its folder; keep the weights beside it")
    if not file.endswith(".safetensors"):
        raise ValueError(f"{source} points to {file}; only .safetensors files are opened")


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
    tensors = {}
    for name, entry in entries.items():
        offset, end = entry["data_offsets"]
        tensors[name] = Tensor(path, start + offset, start + end, entry["dtype"], tuple(entry["shape"]))
    return tensors
