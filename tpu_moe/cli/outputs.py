"""Writes result files so that nothing is lost: no input, no other file, and no earlier result."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

MAX_RESULT_BYTES = 2**24  # a larger file is not ours


def check(option: str, path: Path, is_earlier_result: Callable[[bytes], bool]) -> None:
    """Raises unless `write` can write there, and would replace only an empty file or an earlier result."""
    if _is_stream(path):
        return
    file = _resolved(path)
    try:
        _scratch_beside(file).cleanup()
        with contextlib.suppress(FileNotFoundError), file.open("r+b") as existing:
            contents = existing.read(MAX_RESULT_BYTES)
            if contents and (existing.read(1) or not is_earlier_result(contents)):
                raise ValueError(
                    f"{option} would write over {path}, which is not an earlier result; pass another file "
                    "to write, and put any input before the options"
                )
    except OSError as error:
        raise ValueError(
            f"{option} is {path}, which cannot be written ({error.strerror}); pass a file that you may "
            "write, in a folder that exists"
        ) from error


def is_same_file(first: Path, second: Path) -> bool:
    """Also through symbolic and hard links, and for files that are yet to be written."""
    first, second = _resolved(first), _resolved(second)
    return first.samefile(second) if first.exists() and second.exists() else first == second


def holds_data(path: Path) -> bool:
    return (file := _resolved(path)).is_file() and file.stat().st_size > 0


def is_report(fields: Collection[str], contents: bytes) -> bool:
    """Whether `contents` is a JSON object with these fields."""
    try:
        report = json.loads(contents)
    except (ValueError, RecursionError):
        return False
    return isinstance(report, dict) and all(field in report for field in fields)


def write(path: Path, contents: bytes) -> None:
    """Replaces the file in one step, so that a full disk or an interruption leaves the earlier one."""
    if _is_stream(path):
        path.write_bytes(contents)
        return
    file = _resolved(path)
    with _scratch_beside(file) as folder:
        draft = Path(folder) / "draft"
        draft.write_bytes(contents)
        if file.exists():
            shutil.copymode(file, draft)
        draft.replace(file)


def _is_stream(path: Path) -> bool:
    """Such as /dev/null or a pipe, which holds nothing to lose and must not be replaced."""
    return path.is_char_device() or path.is_fifo()


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises RuntimeError for a loop of links


def _scratch_beside(file: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".tpu-moe-", dir=file.parent)
