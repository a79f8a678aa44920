import functools

import jax
import jax.numpy as jnp
import pytest

import tpu_moe

pytestmark = pytest.mark.models

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def granite():
    from examples import granite

    return granite


def test_greedy_tokens_are_those_of_transformers(granite):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(granite.MODEL)
    texts = (
        granite.CHAT.format("Why is the sky blue?"),
        "def quicksort(items):",
        "Es war einmal ein König, der",
    )
    prompts = [tokenizer.encode(text) for text in texts]
    config, weights = granite.load(granite.download(), jnp.float32)
    answers = [list(granite.generate(config, weights, prompt, 32)) for prompt in prompts]
    assert [len(answer) for answer in answers] == [32] * 3

    # Had any step a copy of even one of its layer's matrices, the workspace would hold it.
    step = granite.next_token.lower(
        config, weights, jnp.array([0]), 0, granite.empty_cache(config, 128, "float32")
    )
    one_matrix = weights["experts"].nbytes // config.num_hidden_layers // 3
    assert step.compile().memory_analysis().temp_size_in_bytes < one_matrix / 2
    del weights

    # If each token is transformers' likeliest after those before it, its greedy decoding gives the same.
    model = transformers.AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=torch.float32)
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, -32:]
        assert logits.argmax(-1).tolist() == answer


def test_quantised_experts_answer_from_the_command_line(granite, capsys, monkeypatch):
    seen = set()

    def record(layer, x, experts, routing):
        seen.update(leaf.dtype.name for leaf in jax.tree.leaves(experts))
        return layer(x, experts, routing)

    monkeypatch.setattr(tpu_moe, "fused_moe_gmm", functools.partial(record, tpu_moe.fused_moe_gmm))
    granite.main([QUESTION, "--quantize", "int8", "--tokens", "10"])
    assert "Paris" in capsys.readouterr().out
    assert "int8" in seen


def test_a_request_that_is_too_long_is_refused_before_the_weights_download(granite, capsys, monkeypatch):
    download, requests = granite.download, []
    monkeypatch.setattr(granite, "download", lambda *files: requests.append(files) or download(*files))
    with pytest.raises(SystemExit, match="2"):
        granite.main([QUESTION, "--tokens", "1000000000"])
    assert "use 131072 at most" in capsys.readouterr().err
    assert requests == [("config.json", "tokenizer.json")]
