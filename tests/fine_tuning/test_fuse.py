"""`gemsgen.fuse` gives eager's loss and gradients, whatever work it leaves out."""

import copy
import inspect
import io
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE
from support.compiled import strict  # noqa: F401
from support.language_models import (
    VOCABULARY,
    assert_trains_alike,
    notes,
    packed,
    padded,
    pair,
    step,
    tiny,
    transformers,
)
from torch import nn

import gemsgen
from gemsgen.fine_tuning import compiling

FLAT = "attends within each sequence of a flat row"


@pytest.fixture
def uncompiled():
    """For the tests of what is left out, which the compiler has no say in."""
    with patch.object(compiling.Compiler, "compiled", lambda self, function, *_, **__: function):
        yield


def rows_of(layer):
    """A list that gets the number of rows of each call of a linear layer that computes gradients."""
    seen, forward = [], layer.forward
    layer.forward = lambda x: (seen.extend([x.shape[:-1].numel()] * torch.is_grad_enabled()), forward(x))[1]
    return seen


def test_any_module_is_compiled_in_place():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.SiLU(), nn.Tanh()).to(DEVICE)
    eager, x = copy.deepcopy(model), torch.randn(4, 8, device=DEVICE)
    assert gemsgen.fuse(model) is model
    torch.testing.assert_close(model(x), eager(x))
    assert gemsgen.report().regions


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.relu, {}, "takes an nn.Module"),
        (nn.ReLU(), {"logit": True}, "unknown option logit"),
        (nn.ReLU(), {"logits": "yes"}, "True or False"),
        (nn.ReLU(), {"mode": "fast"}, "unknown mode fast"),
    ],
)
def test_a_bad_call_is_refused_at_once(model, options, message):
    with pytest.raises(gemsgen.GemsgenError, match=message):
        gemsgen.fuse(model, **options)


def test_new_lengths_compile_nothing_and_no_logits_are_saved():
    ours, eager = pair(tiny("gemma2", sliding_window=3, num_hidden_layers=2, final_logit_softcapping=2.0))
    assert_trains_alike(ours, eager, padded())
    saved = []
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(ours, eager, padded((9, 12, 4, 6), "left"))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.shape), t)[1], lambda t: t):
            ours(**padded((20, 11)))
    assert FLAT in notes() and all(shape[-1:] != (VOCABULARY,) for shape in saved)
    assert any(
        "F.linear" in each.spec["formula"] and "tanh" in each.spec["formula"]
        for each in gemsgen.report().regions
    )


def test_a_fused_model_can_be_scanned_and_then_runs_on_that_package_alone(package_of):
    model = tiny("llama")
    found = gemsgen.scan(gemsgen.fuse(copy.deepcopy(model)), **padded())
    assert any("F.linear" in each.spec["formula"] for each in found.regions) and not gemsgen.report().regions
    package = package_of(found.to_toml())
    assert_trains_alike(*pair(model, package=package.ops, strict=True), padded((9, 12, 4, 6), "left"))
    assert len(gemsgen.report().regions) == len(found.regions)


def test_lora_with_checkpointing_on_packed_rows():
    peft = pytest.importorskip("peft")

    def adapted(model):
        model.gradient_checkpointing_enable()
        torch.manual_seed(1)
        return peft.get_peft_model(
            model,
            peft.LoraConfig(
                r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", init_lora_weights=False
            ),
        )

    assert_trains_alike(*map(adapted, pair(tiny())), packed())
    assert FLAT in notes()


@pytest.mark.usefixtures("uncompiled")
class TestWhatIsLeftOut:
    def test_padding_and_ignored_labels_cost_no_matmul(self):
        ours, eager = pair(tiny())
        inner, head = rows_of(ours.model.layers[0].mlp.up_proj), rows_of(ours.lm_head)
        assert_trains_alike(ours, eager, padded((40, 5, 5, 5)) | {"num_items_in_batch": torch.tensor(70)})
        assert (inner, head) == ([56], [48])  # of 160, with 55 real tokens and 47 labels

    @pytest.mark.parametrize(
        "batch", [padded, lambda: padded(side="left"), lambda: packed() | {"use_cache": False}]
    )
    @pytest.mark.parametrize(
        ("kind", "settings"),
        [
            ("mistral", {"sliding_window": 3}),
            ("opt", {"ffn_dim": 8, "dropout": 0.0}),
            ("cohere", {}),
            ("mixtral", {}),
        ],
    )
    def test_windows_positions_scales_and_experts(self, kind, settings, batch):
        assert_trains_alike(*pair(tiny(kind, **settings)), given := batch())
        assert FLAT in notes() or (kind == "opt" and "position_ids" in given), notes()

    def test_with_a_cache_eager_attends_across_packed_examples(self):
        assert_trains_alike(*pair(tiny(use_cache=True)), packed())
        assert FLAT not in notes()

    def test_a_rotary_embedding_that_follows_the_highest_position(self):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        batch = {
            name: F.pad(each, (0, 30), value=-100 * (name == "labels")) for name, each in padded().items()
        }
        assert_trains_alike(*pair(tiny(rope_parameters=rope, max_position_embeddings=16)), batch)
        assert FLAT in notes()

    def test_labels_that_are_shifted_already(self):
        batch = padded()
        assert_trains_alike(
            *pair(tiny()), batch | {"shift_labels": batch["labels"].masked_fill(batch["labels"] == 5, 6)}
        )
        assert FLAT in notes()

    @pytest.mark.parametrize(
        ("kind", "settings", "reason"),
        [
            (
                "lfm2",
                {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
                "meet outside attention",
            ),
            ("mixtral", {"output_router_logits": True}, "also returns its router_logits"),
            (
                "llama4_text",
                {"attention_chunk_size": 64, "intermediate_size_mlp": 8},
                "neither causal nor a sliding",
            ),
            ("llama", {"attn_implementation": "eager"}, "its attention is 'eager'"),
        ],
    )
    def test_a_model_that_needs_its_padding(self, kind, settings, reason):
        assert_trains_alike(*pair(tiny(kind, **settings)), padded(side="left"))
        assert reason in notes() and FLAT not in notes()

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            (lambda b: {"labels": b["input_ids"]}, "a padded position has to predict a label"),
            (
                lambda b: {"attention_mask": b["attention_mask"] * (torch.arange(7, device=DEVICE) != 1)},
                "gaps",
            ),
            (lambda b: {"attention_mask": torch.ones(3, 1, 7, 7, device=DEVICE).bool()}, "custom mask"),
        ],
    )
    def test_a_batch_that_needs_its_padding(self, change, reason):
        batch = padded()
        assert_trains_alike(*pair(tiny()), batch | change(batch))
        assert reason in notes() and FLAT not in notes()

    def test_left_padding_has_to_predict_the_first_token_if_that_has_a_label(self):
        batch = padded(side="left")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        assert_trains_alike(*pair(tiny()), batch)
        assert FLAT not in notes()

    @pytest.mark.parametrize(
        ("extra", "is_flat"),
        [
            (lambda logits, losses: 1e-6 * logits.logsumexp(-1).square().mean(), False),
            (lambda logits, losses: (losses.sum(-1) / (losses > 0).sum(-1)).mean(), True),
        ],
    )
    def test_a_loss_of_the_models_own(self, extra, is_flat):
        def loss(logits, labels, **_):
            losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
            return losses.sum() / (labels != -100).sum() + extra(logits, losses)

        model = tiny()
        model.loss_function = loss
        assert_trains_alike(*pair(model), padded())
        assert (FLAT in notes()) == is_flat and "computes its head for all tokens" in notes()

    def test_a_hook_sees_the_batchs_own_shape(self):
        model, shapes = gemsgen.fuse(tiny()), []
        model.model.layers[0].register_forward_hook(lambda _, args, output: shapes.append(output.shape))
        step(model, padded())
        assert shapes == [(3, 7, 16)] and "one of its layers has the hook" in notes()

    def test_a_loss_that_weights_what_follows_a_marker(self):
        def loss(logits, labels, **_):
            weights = 1 + 4 * ((labels == VOCABULARY - 1).cumsum(-1) > 0)[:, :-1]
            return (F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none") * weights).sum()

        model, batch = tiny(), padded()
        model.loss_function, batch["labels"][0, 3] = loss, VOCABULARY - 1
        assert_trains_alike(*pair(model), batch)

    def test_a_loss_that_comes_to_read_the_padding_raises(self):
        def loss(logits, labels, **_):
            return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]) + (logits.square().mean() if late else 0)

        model, late = gemsgen.fuse(tiny()), False
        model.loss_function = loss
        step(model, padded())
        late = True
        model.lm_head.bias = nn.Parameter(torch.ones(VOCABULARY, device=DEVICE))
        with pytest.raises(gemsgen.GemsgenError, match="depend on the padding"):
            step(model, padded())

    def test_a_forward_with_a_counter_and_a_fused_teacher(self):
        class Student(transformers.LlamaForCausalLM):
            def forward(self, input_ids, **batch):
                output = super().forward(input_ids, **batch)
                gap = output.logits - self.teacher[0](input_ids=input_ids).logits.detach()
                self.calls += self.counts
                output["loss"] = (
                    output.loss + self.calls * gap[batch["attention_mask"].bool()].square().mean()
                )
                return output

        for counts in (0, 1):
            models = pair(Student(tiny().config).to(DEVICE))
            for student, teacher in zip(models, pair(tiny()), strict=True):
                student.teacher, student.calls, student.counts = [teacher], 1, counts
            assert_trains_alike(*models, padded())
            assert models[0].calls == 1 + counts

    def test_each_layer_gives_its_hidden_states_once(self):
        batch = padded() | {"output_hidden_states": True}
        torch.testing.assert_close(*(each(**batch).hidden_states for each in pair(tiny())))

    def test_changes_after_the_first_step(self):
        ours, eager = pair(tiny())
        assert_trains_alike(ours, eager, padded())
        ours.set_attn_implementation("sdpa")
        assert_trains_alike(ours, eager, padded())
        for each in (ours, eager):
            each.lm_head.register_forward_hook(lambda _, args, output: output / 2)
        assert_trains_alike(ours, eager, padded())

    def test_a_rotary_embedding_keeps_what_it_remembers(self):
        rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
        ours, eager = pair(tiny(rope_parameters=rope, max_position_embeddings=16))
        for lengths in ((60, 5), (30, 5)):
            assert_trains_alike(ours, eager, padded(lengths))

    @pytest.mark.parametrize(
        "more", [{"logits_to_keep": 64}, {"position_ids": torch.arange(40, device=DEVICE)[None] / 2}]
    )
    def test_rare_arguments(self, more):
        assert_trains_alike(*pair(tiny()), padded((40, 38, 39)) | more)

    def test_a_layer_that_numbers_the_tokens_itself(self):
        class Late(nn.Identity):
            def forward(self, x):
                return x * (1 + (torch.arange(x.shape[1], device=x.device) // 32).float())[:, None]

        model = tiny()
        model.model.norm = Late()
        assert_trains_alike(*pair(model), padded((20, 19, 18)))
        assert "numbers the tokens" in notes()

    def test_a_trainer_that_calls_only_the_backbone(self):
        def forward(self, labels, **batch):
            logits = self.lm_head(self.model(**batch).last_hidden_state[:, :-1])
            return transformers.modeling_outputs.CausalLMOutput(
                loss=F.cross_entropy(logits.mT, labels[:, 1:])
            )

        ours, eager = pair(tiny())
        for model in (ours, eager):
            model.forward = forward.__get__(model)
        assert_trains_alike(ours, eager, padded())
        assert FLAT in notes()

    def test_the_probes_leave_the_random_numbers_alone(self):
        model, batch = gemsgen.fuse(tiny(attention_dropout=0.5)), padded()
        losses = [(torch.manual_seed(0), model(**batch).loss)[1] for _ in range(2)]
        assert losses[0] == losses[1] and FLAT in notes()


@pytest.mark.usefixtures("uncompiled")
class TestLogits:
    def test_they_are_eagers_at_every_position_and_have_gradients(self):
        ours, eager = pair(tiny())
        batch = padded()
        with torch.no_grad():
            wanted = eager(**batch).logits
        output = ours(**batch)
        assert output.logits.shape == wanted.shape and "were read" not in notes()
        torch.testing.assert_close(output.logits.float().detach(), wanted, rtol=1e-4, atol=1e-4)
        assert_trains_alike(ours, eager, batch, loss_of=lambda each: each.loss + each.logits.square().mean())
        assert "logits=True" in notes()

    @pytest.mark.parametrize("fused", [False, True])
    def test_they_cannot_be_read_after_an_update(self, fused):
        model = gemsgen.fuse(tiny())
        (output := model(**padded())).loss.backward()
        torch.optim.AdamW(model.parameters(), fused=fused).step()
        with pytest.raises(gemsgen.GemsgenError, match="logits=True"):
            output.logits.argmax(-1)

    @pytest.mark.parametrize("layer", ["lm_head", "model.norm"])
    def test_they_cannot_be_read_after_a_change_that_autograd_does_not_see(self, layer):
        model = gemsgen.fuse(tiny())
        output = model(**padded())
        model.get_submodule(layer).weight.data *= 2
        with pytest.raises(gemsgen.GemsgenError, match="logits=True"):
            output.logits.sum()

    def test_a_copy_is_apart_and_a_write_is_kept(self):
        def written(output):
            own, wide = output.logits.clone(), output.logits.float()
            own /= 2
            wide[..., 0] = -9
            return own, wide, output.logits + 0

        batch = padded()
        torch.testing.assert_close(*(written(each(**batch)) for each in pair(tiny())), rtol=1e-4, atol=1e-4)

    def test_their_gradient_is_never_lost(self):
        class Total(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: (setattr(ctx, "shape", x.shape), x.sum())[1])
            backward = staticmethod(lambda ctx, grad: grad.expand(ctx.shape))

        output = gemsgen.fuse(tiny())(**padded())
        for use in (
            lambda x: Total.apply(x).backward(),
            torch.Tensor.retain_grad,
            lambda x: torch.autograd.grad(output.loss, x),
        ):
            with pytest.raises(gemsgen.GemsgenError, match="logits=True"):
                use(output.logits)

    @pytest.mark.parametrize("options", [{"logits": True}, {}])
    def test_evaluation_and_the_option_keep_them(self, options):
        ours, eager = (each.train(bool(options)) for each in pair(tiny(), **options))
        got, wanted = ours(**(batch := padded())), eager(**batch)
        assert type(got) is type(wanted) and type(got.logits) is torch.Tensor and got.keys() == wanted.keys()
        torch.testing.assert_close(got[:2], wanted[:2])


@pytest.mark.usefixtures("uncompiled")
def test_the_model_stays_what_it_was(tmp_path):
    ours, eager = pair(tiny())
    step(ours, padded())
    assert type(ours) is type(eager) and inspect.signature(ours.forward) == inspect.signature(eager.forward)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    ours.save_pretrained(tmp_path)
    assert "gemsgen" not in (tmp_path / "config.json").read_text()
    torch.save(ours, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in (loaded, copy.deepcopy(ours), gemsgen.fuse(ours)):
        assert_trains_alike(each, eager, padded())
    prompt = padded(side="left")
    del prompt["labels"]
    assert torch.equal(
        *(each.eval().generate(**prompt, max_new_tokens=4, do_sample=False) for each in (ours, eager))
    )


@pytest.mark.exhaustive
def test_a_hook_that_comes_later_runs_in_the_compiled_model():
    ours, eager = pair(tiny(attn_implementation="eager"))
    assert_trains_alike(ours, eager, padded())
    for each in (ours, eager):
        each.model.embed_tokens.register_forward_hook(lambda _, args, output: output + 1)
    assert_trains_alike(ours, eager, padded())


def test_the_trainer_follows_eager(tmp_path):
    tokens = [torch.randint(3, VOCABULARY, (length,)).tolist() for length in (9, 4, 6, 3, 8, 5, 7, 4)]

    def collated(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}

    def losses(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            bf16=True,
            use_cpu=DEVICE.type == "cpu",
            learning_rate=0.01,
            max_steps=3,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, collated, [{"input_ids": each} for each in tokens])
        trainer.train()
        return [(each["loss"], each["grad_norm"]) for each in trainer.state.log_history[:-1]]

    torch.testing.assert_close(*map(losses, pair(tiny())), rtol=0.03, atol=0)
    assert FLAT in notes() and "were read" not in notes()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_graphs_serve_changing_lengths_and_accumulated_gradients(dtype):
    from torch._inductor.cudagraph_trees import get_manager

    ours, eager = pair(tiny().to(dtype), mode="reduce-overhead")
    for lengths in [(30, 9), (28, 10), (20, 30, 11), (29, 8), (22, 29, 9), (21, 30, 9)] * 2:
        batches = padded(lengths), padded(lengths[::-1])
        for model in (ours, eager):
            model.zero_grad()
            for batch in batches:
                model(**batch).loss.backward()
        got, wanted = (
            torch.cat([p.grad.flatten() for p in each.parameters()]).float() for each in (ours, eager)
        )
        assert (got - wanted).norm() < (1e-4 if dtype is torch.float32 else 0.05) * wanted.norm()
    assert get_manager(0).roots and "without CUDA graphs" not in notes()
