"""Models from transformers train and generate with the backend as they do in eager."""

import pytest
import torch
from conftest import DEVICE, ROOT
from support.compiled import (
    Recorded,
    assert_near,
    compiled,
    strict,  # noqa: F401
)

import gemsgen


def test_a_model_and_its_layers_from_transformers(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "tools")
    import try_architectures
    import try_transformers

    found = try_architectures.check(("llama", "language", "CausalLM"))
    assert found.verdict == "same" and found.fused > 0.9 * found.total, found.detail
    for name in ("LlamaRMSNorm", "apply_rotary_pos_emb"):
        subject = try_transformers.Subject("transformers.models.llama.modeling_llama", name)
        assert try_transformers.check(subject).verdict == "accepted"


@pytest.fixture
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(DEVICE)


def test_a_model_from_transformers_trains_with_checkpointing(llama):
    llama.train().gradient_checkpointing_enable()
    tokens, compiler = torch.randint(50, (2, 8), device=DEVICE), Recorded()

    def step(run):
        loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
        return loss, torch.autograd.grad(loss, list(llama.parameters()))

    torch.testing.assert_close(step(torch.compile(llama, backend=compiler)), step(llama))
    assert "tag_activation_checkpoint" in compiler.calls and "rsqrt" not in compiler.calls


@pytest.mark.exhaustive
def test_a_model_from_transformers_generates(llama):
    """The first call takes the prompt, and each later one a single token and a longer cache."""
    tokens, compiler = torch.randint(3, 50, (2, 8), device=DEVICE), Recorded()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0, "do_sample": False}

    def logits():
        return llama.generate(tokens, output_logits=True, return_dict_in_generate=True, **options).logits

    expected = logits()
    llama.forward = torch.compile(llama.forward, backend=compiler)
    torch.testing.assert_close(logits(), expected)
    assert "linear" in compiler.calls and "rsqrt" not in compiler.calls


@pytest.mark.exhaustive
def test_lora_with_dropout_has_the_same_gradients_with_and_without_checkpointing(llama):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(r=4, lora_dropout=0.3, target_modules="all-linear", init_lora_weights=False)
    model, tokens = peft.get_peft_model(llama, adapters).train(), torch.randint(50, (2, 8), device=DEVICE)

    def gradients():
        torch.compiler.reset()
        torch.manual_seed(0)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = compiled(model)(input_ids=tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])

    without = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_near(gradients(), without, 0.05)


def test_generate_with_a_static_cache_takes_the_backend(llama):
    """Transformers then asks for CUDA graphs, and the cache is updated in place."""
    from transformers import CompileConfig

    settings = CompileConfig(backend=gemsgen.backend, fullgraph=True)
    settings._compile_all_devices = True
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0, "do_sample": False}
    for tokens in torch.randint(3, 50, (2, 2, 8), device=DEVICE):
        got = llama.eval().generate(tokens, cache_implementation="static", compile_config=settings, **options)
        assert torch.equal(got, llama.generate(tokens, **options))
    found = gemsgen.report()
    assert found.regions and bool(found.notes) == (DEVICE.type == "cpu")
