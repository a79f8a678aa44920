"""Downloads, with the Hub's real client against a stand-in server on this machine."""

import functools
import hashlib
import http.server
import threading

import huggingface_hub
import pytest

import tpu_moe
from tests.checkpoints import tiny
from tpu_moe.reference import relative_error

COMMIT = "a" * 40
TENSORS = tiny.layer(0) | tiny.layer(1)


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, repository, _, revision, file = self.path.split("/")
        path = self.server.root / repository / file
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if content else 404)
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound" if path.parent.is_dir() else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.server.downloads[file] = revision
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.downloads = tmp_path, {}
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "cache",
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def shard_of(name):
    return f"{name.split('.')[2]}{'b' if 'experts.3' in name else 'a'}"


def test_only_the_files_of_the_layer_are_downloaded(hub, monkeypatch):
    tiny.save(hub.root / "model", TENSORS, shard_of=shard_of)
    x = tiny.tokens()
    block = tpu_moe.load_moe_block("org/model", 1, revision="v2")
    assert relative_error(block(x), tiny.expected_output(TENSORS, x, 1)) < 1e-5
    pinned = dict.fromkeys([tiny.INDEX, "1a.safetensors", "1b.safetensors"], COMMIT)
    assert hub.downloads == {"config.json": "v2"} | pinned

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert relative_error(tpu_moe.load_moe_block("org/model", 1, revision="v2")(x), block(x)) == 0
    with pytest.raises(FileNotFoundError, match=r"0a\.safetensors of org/model is not in the cache"):
        tpu_moe.load_moe_block("org/model", 0, revision="v2")


@pytest.mark.parametrize(
    "changes", [{"model_type": "llama"}, {"quantization_config": {"quant_method": "hqq"}}]
)
def test_a_model_that_cannot_load_costs_no_weights(hub, changes):
    tiny.save(hub.root / "model", TENSORS, tiny.CONFIG | changes)
    with pytest.raises(ValueError, match="an unknown"):
        tpu_moe.load_moe_block("org/model", 0)
    assert list(hub.downloads) == ["config.json"]


def test_missing_things_are_named(hub):
    (tiny.save(hub.root / "model", TENSORS, shard_of=shard_of) / "1b.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"org/model has no 1b\.safetensors"):
        tpu_moe.load_moe_block("org/model", 1)
    for name in "org/absent", "./no/such/folder":
        with pytest.raises(FileNotFoundError, match="neither a folder nor a model"):
            tpu_moe.load_moe_block(name, 0)
