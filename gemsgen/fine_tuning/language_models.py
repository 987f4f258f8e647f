"""All that gemsgen knows of transformers: how a causal language model is called, and what it returns.

Such a model is a *backbone*, which gives each token a hidden state, and a *head*, which is all that follows.
`fuse` gives the model and its backbone each a `forward` that wraps its own. A call with labels then runs in
two compiled parts. The backbone gets the real tokens as one flat row. For the head, the model's own `forward`
runs again, with the hidden states of the labelled tokens in the backbone's place.

Nothing here names a model. A probe decides, once for each kind of call, whether a model allows each saving.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin, PreTrainedModel

from ..capture import effects, record
from . import attention, flat, probes
from .attention import Sequences
from .compiling import Compiler, Gradients, parameters_of
from .deferred import ADVICE, deferred
from .probes import Unsuited

T = TypeVar("T")
Keywords = dict[str, Any]

ATTENTION = "gemsgen_sdpa"  # torch's attention, which also takes a flat row
_HIDDEN = "last_hidden_state"
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
# A backbone only passes these on, and torch's attention ignores them.
_FOR_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_UNREAD = ("num_items_in_batch", "shift_labels", *_FOR_FLASH)
_OTHER_MASK = object()  # a model may make a mask that it never uses, so only a use is refused
_SDPA, _SDPA_MASK = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]

# What this thread is doing. Each attribute is absent or None outside the `_during` block that sets it.
#   call        the `_Call` of the model that the backbone is being called for
#   output      what the backbone is to return in the place of running
#   sequences   those of the flat row that the backbone has
#   is_probing  the wrappers are to stand aside
_now = threading.local()


@contextmanager
def _during(**settings: Any) -> Iterator[None]:
    before = {name: getattr(_now, name, None) for name in settings}
    vars(_now).update(settings)
    try:
        yield
    finally:
        vars(_now).update(before)


# Attention over a flat row


def _mask(**given: Any) -> Any:
    if (sequences := getattr(_now, "sequences", None)) is None:
        return _SDPA_MASK(**given)
    if getattr(_now, "is_probing", None) and not _is_window(given):
        return _OTHER_MASK
    return Sequences(sequences.bounds, sequences.longest, given.get("local_size"))


def _is_window(given: Keywords) -> bool:
    """Asks the mask's own function, also at places that are far beyond those of the probe."""
    window = given.get("local_size") or 2**30
    query = 2**31 + torch.arange(0, 2**17, 1021, device=given["device"])[:, None]
    distance = query.new_tensor(
        [-window, -2, -1, 0, 1, 2, 64, 4096, window - 1, *[window] * (window < 2**30)]
    )
    if given.get("use_vmap") or _holds_tensors(given["mask_function"]):
        return False
    seen = given["mask_function"](query.new_zeros(()), query.new_zeros(()), query, query - distance)
    return bool((seen == ((distance >= 0) & (distance < window))).all())


def _holds_tensors(value: Any) -> bool:
    """Whether a function depends on the batch, and so may look a far place up in a small tensor."""
    if isinstance(value, tuple | list):
        return any(map(_holds_tensors, value))
    cells = getattr(value, "__closure__", None) or ()
    return isinstance(value, Tensor) or any(_holds_tensors(cell.cell_contents) for cell in cells)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *more: Any,
    **given: Any,
) -> Any:
    if not isinstance(attention_mask, Sequences):
        if getattr(_now, "sequences", None) is not None:
            raise Unsuited("its attention has a mask that is neither causal nor a sliding window")
        return _SDPA(module, query, key, value, attention_mask, *more, **given)
    if more or given.get("position_bias") is not None:
        raise Unsuited("its attention adds a bias to the scores")
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    if getattr(_now, "is_probing", None):
        return attention.attend_one_by_one(query, key, value, attention_mask, given.get("scaling"))[
            None
        ].contiguous(), None
    result = attention.attend(
        query, key, value, attention_mask, given.get("dropout", 0.0), given.get("scaling")
    )
    return result[None].contiguous(), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _mask)


# The wrappers


def fuse(outer: Any, compiler: Compiler, keeps_logits: bool) -> bool:
    """Returns False unless `outer` is a causal language model, or is DDP's or peft's wrapper of one."""
    outer = outer.module if isinstance(outer, nn.parallel.DistributedDataParallel) else outer
    model: Any = (
        outer.get_base_model()
        if hasattr(outer, "peft_config") and hasattr(outer, "get_base_model")
        else outer
    )
    is_causal = isinstance(model, PreTrainedModel) and isinstance(model, GenerationMixin)
    if not is_causal or model.config.is_encoder_decoder or (backbone := _backbone_of(model)) is model:
        return False
    if not all(isinstance(each.forward, MethodType) for each in (model, backbone)):
        record.note(f"{type(model).__name__} is only compiled, because its forward has been replaced.")
        return False
    fused = _Fused(model, backbone, compiler, keeps_logits)

    @functools.wraps(fused.model_forward)
    def model_forward(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(_now, "is_probing", None):
            return fused.model_forward(self, *args, **keywords)
        return fused.call_model(self, _by_name(fused.model_names, args, keywords))

    @functools.wraps(fused.backbone_forward)
    def backbone_forward(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        if (output := getattr(_now, "output", None)) is not None:
            return output
        if torch.compiler.is_compiling() or getattr(_now, "is_probing", None):
            return fused.backbone_forward(self, *args, **keywords)
        return fused.call_backbone(self, _by_name(fused.backbone_names, args, keywords))

    model.forward, backbone.forward = MethodType(model_forward, model), MethodType(backbone_forward, backbone)
    backbone._gemsgen_attention = _attend  # so that loading a pickled model registers its attention
    # A trainer may put a `forward` of its own on the model, which calls only the backbone.
    outer.register_forward_pre_hook(_announce, with_kwargs=True)
    outer.register_forward_hook(_withdraw, always_call=True)
    return True


def _announce(module: nn.Module, args: Any, keywords: Keywords) -> None:
    if not (torch.compiler.is_compiling() or args):
        _now.call = _Call(module, module.forward, keywords)


def _withdraw(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _now.call = None


def _backbone_of(model: nn.Module) -> Any:
    """The one model inside it, or else itself. A model that only holds another is never called."""
    match [each for each in model.children() if isinstance(each, PreTrainedModel)]:
        case [inner]:
            return inner if list(inner.children())[1:] else _backbone_of(inner)
    return model


def _share_of_step(model: Any, backbone: nn.Module) -> float:
    """The backbone's share of the matmuls, going by the sizes of their weights."""
    layers = (each for each in backbone.modules() if not isinstance(each, nn.Embedding))
    own = sum(weight.numel() for each in layers for weight in each.parameters(recurse=False))
    head = sum(each.numel() for each in (model.get_output_embeddings() or nn.Identity()).parameters())
    return max(own / max(own + head, 1), 0.5)


def _names_of(function: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def _by_name(names: list[str], args: tuple[Any, ...], keywords: Keywords) -> Keywords:
    if args[len(names) :]:
        raise TypeError(f"forward() takes {len(names)} arguments by position, not {len(args)}")
    return dict(**dict(zip(names, args, strict=False)), **keywords)


@dataclass
class _Call:
    """One call of a whole model."""

    module: nn.Module
    forward: Callable[..., Any]  # which returns all that the caller would get
    keywords: Keywords
    is_split: bool = False  # the head is to run apart, so the backbone ends the call
    output: Any = None  # the backbone's, if it has done that
    with_padding: Callable[[], Any] | None = None  # gives that output whole, if it lacks its padding

    @functools.cached_property
    def targets(self) -> Tensor | None:
        """On the CPU, the label that each token has to predict. Reading them waits for the GPU."""
        given = self.keywords.get("shift_labels")
        labels = self.keywords.get("labels") if given is None else given
        if not isinstance(labels, Tensor) or labels.ndim != 2:
            return None
        return (
            labels.cpu()
            if given is not None
            else nn.functional.pad(labels.cpu(), (-1, 1), value=self.ignored)
        )

    @property
    def ignored(self) -> int:
        return int(self.keywords.get("ignore_index", -100))

    def with_batch(self, tokens: Tensor, targets: Tensor, is_real: Tensor) -> Keywords:
        """Its keywords for another batch, whose last token in each row has no target."""
        new = {"input_ids": tokens, "attention_mask": is_real.long(), "shift_labels": targets}
        new |= {
            "labels": targets.roll(1, -1),
            "position_ids": torch.arange(tokens.shape[1], device=tokens.device)[None],
        }
        kept = {name: new.get(name, value) for name, value in self.keywords.items() if value is not None}
        others = _other_inputs(kept)
        return {name: value for name, value in kept.items() if name not in (*others, *_FOR_FLASH)} | {
            "input_ids": tokens
        }


class _BackboneHasRun(Exception):
    pass


def _run_backbone(forward: Callable[..., Any], backbone: nn.Module, keywords: Keywords) -> Any:
    return forward(backbone, **keywords)


def _run_head(forward: Callable[..., Any], model: nn.Module, keywords: Keywords, keeps_logits: bool) -> Any:
    """Returns the output's class, its fields, and the dtype and width of its logits."""
    output = forward(model, **keywords)
    fields = {name: value for name, value in output.items() if keeps_logits or name != "logits"}
    return type(output), fields, output["logits"].dtype, output["logits"].shape[-1]


class _Fused:
    """The methods take the modules as arguments, so that they also serve a deep copy of the model."""

    def __init__(self, model: Any, backbone: Any, compiler: Compiler, keeps_logits: bool) -> None:
        self.model_forward, self.backbone_forward = model.forward.__func__, backbone.forward.__func__
        self.model_names, self.backbone_names = map(_names_of, (self.model_forward, self.backbone_forward))
        self._name, self._compiler, self._keeps_logits = type(model).__name__, compiler, keeps_logits
        self._flattener, self._gradients = flat.Flattener(compiler.uses_cuda_graphs), Gradients()
        self._share = _share_of_step(model, backbone)
        self._verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self._shapes: set[torch.Size] = set()  # the first two of the batches that it has been trained on

    def call_model(self, model: Any, keywords: Keywords) -> Any:
        if keywords.get("labels") is None or keywords.get("return_dict") is False:
            with _during(call=None):
                return self.model_forward(model, **keywords)
        keeps_logits = self._keeps_logits or not (model.training and torch.is_grad_enabled())

        def forward(**given: Any) -> Any:
            return _run_head(self.model_forward, model, given, keeps_logits)[1]

        call, backbone = _Call(model, forward, keywords), _backbone_of(model)
        call.is_split = self._allows("computes its head in eager", self._check_can_split, call, backbone)
        with _during(call=call), suppress(_BackboneHasRun):
            return self.model_forward(model, **keywords)
        return self._head(call, backbone, keeps_logits)

    def call_backbone(self, backbone: Any, keywords: Keywords) -> Any:
        call: _Call | None = getattr(_now, "call", None)
        tokens = [keywords.get(name) for name in ("input_ids", "inputs_embeds")]
        if call and any(
            call.keywords.get(n) is not each
            for n, each in zip(("input_ids", "inputs_embeds"), tokens, strict=True)
        ):
            call = None  # the backbone gets other tokens than those that have the labels
        is_training = backbone.training and torch.is_grad_enabled()
        if is_training and self._compiler.uses_cuda_graphs:
            self._gradients.keep(backbone)
        if is_training and len(self._shapes) < 2:
            self._shapes.update(each.shape[:2] for each in tokens if each is not None)
        with _during(call=None):
            output = self._on_flat_row(call, backbone, keywords, is_training)
            if output is None:
                output = self._as_it_is(backbone, keywords, is_training)
        if is_training and self._compiler.uses_cuda_graphs:
            self._gradients.expect(backbone)
        if not (call and call.is_split):
            return output
        call.output = output
        raise _BackboneHasRun

    # The backbone

    def _as_it_is(self, backbone: Any, keywords: Keywords, is_training: bool) -> Any:
        cache = next(
            (
                each
                for name, each in keywords.items()
                if name in ("past_key_values", "cache_params") and each is not None
            ),
            None,
        )
        if cache is not None and not getattr(cache, "is_compileable", False):  # it grows with each token
            return self.backbone_forward(backbone, **keywords)
        has_one_shape = is_training and len(self._shapes) == 1
        run = self._compiler.compiled(_run_backbone, "backbone", has_one_shape, share_of_step=self._share)
        return run(self.backbone_forward, backbone, keywords)

    def _on_flat_row(self, call: _Call | None, backbone: Any, keywords: Keywords, is_training: bool) -> Any:
        """Returns None if the batch has to stay as it is."""
        tokens, mask, positions = (keywords.get(name) for name in _PER_TOKEN[:3])
        varies = self._compiler.uses_cuda_graphs and len(self._shapes) > 1
        if (mask is None and positions is None and not varies) or keywords.get("past_key_values") is not None:
            return None
        has_labels = call is not None and call.targets is not None
        wants_cache = keywords.get("use_cache")
        if wants_cache is None:  # in training, only one that is asked for by name is made
            wants_cache = not is_training and getattr(backbone.config, "use_cache", False)
        if wants_cache or (mask is not None and not has_labels):
            if is_training:
                reason = "it is asked for a cache" if wants_cache else "it gets no labels"
                record.note(f"{self._name} keeps its padding and its mask, because {reason}.")
            return None
        try:
            row = self._row_of(call, backbone, keywords)
        except Unsuited as reason:
            record.note(f"{self._name} keeps its padding and its mask, because {reason}.")
            return None
        assert isinstance(tokens, Tensor)
        run = self._compiler.compiled(_run_backbone, "flat_backbone", is_training, share_of_step=self._share)
        with _during(sequences=row.sequences):
            output = run(self.backbone_forward, backbone, _flat_keywords(keywords, row))
        record.note(f"{self._name} attends within each sequence of a flat row, with no padding and no mask.")
        hidden = row.restored(output[_HIDDEN], tokens.shape)
        if call and row.real < tokens.numel():
            autocast = effects.current_autocast()

            def with_padding() -> Any:
                with effects.under(autocast):
                    whole = self.backbone_forward(backbone, **keywords)[_HIDDEN]
                return type(output)(**{_HIDDEN: torch.where(mask[..., None].bool(), hidden, whole)})  # type: ignore[index]

            call.with_padding = with_padding
        return type(output)(**{_HIDDEN: hidden})

    def _row_of(self, call: _Call | None, backbone: Any, keywords: Keywords) -> flat.Flat:
        """The probes come before any look at the batch, so that all the ranks of a sharded model run them."""
        tokens, mask, positions = (keywords.get(name) for name in _PER_TOKEN[:3])
        if tokens is None or (others := _other_inputs(keywords | (call.keywords if call else {}))):
            raise Unsuited(f"its batch has {'no input_ids' if tokens is None else ', '.join(others)}")
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape == tokens.shape):
            raise Unsuited("it gets a custom mask")
        if tokens.ndim != 2 or (positions is not None and positions.ndim != 2):
            raise Unsuited("its tokens or their positions are not a matrix")
        if call and mask is not None:
            self._verdict(self._check_ignores_unlabelled, call, backbone, False)
        counts_padding = self._verdict(
            self._check_can_flatten, _Call(backbone, self.backbone_forward, keywords), backbone
        )
        is_real = torch.ones(tokens.shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
        if flat.first_of_each_run(is_real).sum(-1).max() != 1:
            raise Unsuited("its mask has gaps between real tokens, or no real token")
        if call and mask is not None:
            assert call.targets is not None
            if call.targets.shape != tokens.shape or ((call.targets != call.ignored) & ~is_real).any():
                raise Unsuited("a padded position has to predict a label that counts")
        return _row(self._flattener, keywords, is_real, counts_padding)

    # The head

    def _head(self, call: _Call, backbone: Any, keeps_logits: bool) -> Any:
        model, output, keywords = call.module, call.output, call.keywords
        is_plain = list(output.keys() - {"past_key_values"}) == [_HIDDEN] and not _other_inputs(keywords)
        if (
            not keeps_logits
            and is_plain
            and call.targets is not None
            and call.targets.shape == output[_HIDDEN].shape[:2]
            and self._allows("computes its head for all tokens", self._check_can_compact, call, backbone)
        ):
            output, keywords = _labelled_rows(call, output)
        with _during(output=output):
            run = self._compiler.compiled(_run_head, "head", False, is_head=True)
            kind, fields, dtype, width = run(self.model_forward, model, keywords, keeps_logits)
        if not keeps_logits:
            hidden, autocast = call.output[_HIDDEN], effects.current_autocast()

            def logits() -> Any:
                record.note(f"The logits of {self._name} were read after its step; {ADVICE}.")
                whole = call.with_padding() if call.with_padding else call.output
                with _during(output=whole), effects.under(autocast):
                    return self.model_forward(model, **call.keywords | {"labels": None})["logits"]

            given = (each for each in call.keywords.values() if isinstance(each, Tensor))
            shape = (*hidden.shape[:-1], width)
            fields["logits"] = deferred(logits, [*parameters_of(model), *given], shape, dtype, hidden.device)
        if "past_key_values" in call.output:
            fields["past_key_values"] = call.output["past_key_values"]
        return kind(**fields)

    # The probes

    def _allows(self, otherwise: str, check: Callable[..., Any], call: _Call, backbone: Any) -> bool:
        try:
            self._verdict(check, call, backbone)
        except Unsuited as reason:
            record.note(f"{self._name} {otherwise}, because {reason}.")
            return False
        return True

    def _verdict(self, check: Callable[..., T], call: _Call, backbone: Any, *more: Any) -> T:
        """What the check returns or raises. It runs once for each kind of call."""
        known, key = self._verdicts.setdefault(call.module, {}), (check.__name__, _kind_of(call, backbone))
        if key not in known:
            try:
                _check_has_no_hooks(call.module)
                with probes.probing(call.module), _during(is_probing=True, call=None):
                    known[key] = check(call, backbone, *more), ""
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                known[key] = (
                    None,
                    str(error) if isinstance(error, Unsuited) else f"a trial of that raised {error!r}",
                )
        result, reason = known[key]
        if reason:
            raise Unsuited(reason)
        return result

    def _probe(self, call: _Call, backbone: Any) -> tuple[probes.Batch, Keywords]:
        embedding = backbone.get_input_embeddings()
        batch = probes.Batch.made(backbone.config.get_text_config().vocab_size)
        targets = batch.tokens.roll(-1, -1).masked_fill(~batch.is_labelled, call.ignored)
        device = next(embedding.parameters()).device
        return batch, call.with_batch(*(each.to(device) for each in (batch.tokens, targets, batch.is_real)))

    def _outputs_of(self, call: _Call, backbone: Any, keywords: Keywords) -> list[Any]:
        """What the backbone returns each time that the call's `forward` calls it."""
        if backbone._forward_hooks or backbone._forward_pre_hooks:
            raise Unsuited("its backbone has hooks")
        found: list[Any] = []
        with backbone.register_forward_hook(lambda module, args, output: found.append(output)):
            call.forward(**keywords)
        return found

    def _check_can_split(self, call: _Call, backbone: Any) -> None:
        match self._outputs_of(call, backbone, self._probe(call, backbone)[1]):
            case [Mapping() as output] if _HIDDEN in output:
                return
        raise Unsuited("it does not get its hidden states from one call of its backbone")

    def _check_ignores_unlabelled(self, call: _Call, backbone: Any, is_for_head: bool) -> Any:
        """Returns the probe's call and its backbone's output. Only a head has to do without real tokens."""
        batch, keywords = self._probe(call, backbone)
        (output,) = self._outputs_of(call, backbone, keywords)
        if others := output.keys() - {_HIDDEN, "past_key_values"}:
            raise Unsuited(f"it also returns its {', '.join(sorted(others))}")
        is_unused = ~batch.is_labelled if is_for_head else ~batch.is_real
        with _during(output=type(output)(**{_HIDDEN: probes.with_nan(output[_HIDDEN], is_unused)})):
            if probes.has_nan(call.forward(**keywords)):
                raise Unsuited("its logits or its loss depend on tokens that have no label")
        return (_Call(call.module, call.forward, keywords), output) if is_for_head else None

    def _check_can_compact(self, call: _Call, backbone: Any) -> None:
        probe, output = self._check_ignores_unlabelled(call, backbone, True)
        hidden = output[_HIDDEN]
        # With these factors the tokens' losses differ widely, so any weighting of them shows.
        factors = 2.0 ** (torch.arange(hidden.shape[:2].numel(), device=hidden.device) % 7)
        output = type(output)(**{_HIDDEN: hidden * factors.view(*hidden.shape[:2], 1).to(hidden.dtype)})
        results = []
        for given, keywords in ((output, probe.keywords), _labelled_rows(probe, output)):
            with _during(output=given):
                results.append(call.forward(**keywords))
        if (
            results[0].keys() - {"loss", "past_key_values"}
            or probes.distance(*(each["loss"] for each in results)) > 0.25
        ):
            raise Unsuited("its loss depends on where a token stands in the batch")

    def _check_can_flatten(self, call: _Call, backbone: Any) -> bool:
        """Returns whether the positions that the backbone makes up count the padding too."""
        if (chosen := backbone.config._attn_implementation) not in ("sdpa", ATTENTION):
            raise Unsuited(f"its attention is '{chosen}', and not 'sdpa'")
        if not any(
            hasattr(inspect.getmodule(type(each)), "ALL_ATTENTION_FUNCTIONS") for each in backbone.modules()
        ):
            raise Unsuited("it does not use the AttentionInterface of transformers")
        batch, keywords = self._probe(call, backbone)
        is_real = batch.is_real if "attention_mask" in keywords else torch.ones_like(batch.is_real)
        if "position_ids" in keywords:
            keywords["position_ids"] = batch.positions.to(keywords["input_ids"].device)
        try:
            backbone.config._attn_implementation = "sdpa"
            output = self.backbone_forward(backbone, **keywords)
            if others := output.keys() - {_HIDDEN, "past_key_values"}:
                raise Unsuited(f"it also returns its {', '.join(sorted(others))}")
            backbone.config._attn_implementation = ATTENTION
            self._check_is_isolated(backbone, keywords, _row(flat.Flattener(False), keywords, is_real, True))
            distances = {}
            for counts_padding in (True, False):
                row = _row(flat.Flattener(False), keywords, is_real, counts_padding)
                with _during(sequences=row.sequences), probes.Numbering(len(row.tokens)):
                    hidden = self.backbone_forward(backbone, **_flat_keywords(keywords, row))[_HIDDEN]
                wanted = row.of(output[_HIDDEN])
                distances[counts_padding] = probes.distance(hidden[:, : row.real], wanted[:, : row.real])
            if min(distances.values()) > 1:
                raise Unsuited("a flat row gives it other hidden states than its own batch does")
        except Exception:
            backbone.config._attn_implementation = chosen
            raise
        return distances[True] <= min(1, 4 * distances[False])

    def _check_is_isolated(self, backbone: Any, keywords: Keywords, row: flat.Flat) -> None:
        """Makes all but the second sequence NaN, which then has to stay a number."""
        place, (start, end) = torch.arange(len(row.tokens))[None], row.sequences.bounds[1:3].tolist()
        is_other = (place < start) | (place >= end)

        def poisoned(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            return probes.with_nan(output, is_other)

        with (
            backbone.get_input_embeddings().register_forward_hook(poisoned),
            _during(sequences=row.sequences),
        ):
            hidden = self.backbone_forward(backbone, **_flat_keywords(keywords, row))[_HIDDEN]
        if probes.has_nan(hidden[:, start:end]):
            raise Unsuited(
                "its tokens also meet outside attention, as in a convolution or a state space layer"
            )


def _check_has_no_hooks(model: nn.Module) -> None:
    """A user's hook must see neither a probe nor a flat row. Those of FSDP and of transformers may."""
    for module in list(model.modules())[1:]:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            is_known = getattr(hook, "__module__", "").partition(".")[0] in ("torch", "transformers")
            if not is_known and hook not in (_announce, _withdraw):
                raise Unsuited(f"its {type(module).__name__} has a hook")


def _kind_of(call: _Call, backbone: Any) -> tuple[Any, ...]:
    """What a probe's result may depend on. A number counts only by whether it is zero."""

    def kind(value: Any) -> Any:
        return (
            value
            if isinstance(value, str | None)
            else bool(value)
            if isinstance(value, int | float)
            else type(value)
        )

    config = backbone.config
    settings = (
        each
        for owner in (config, call.module)
        for each in vars(owner).values()
        if isinstance(each, int | float)
    )
    return (
        tuple((name, kind(value)) for name, value in call.keywords.items()),
        tuple(map(bool, settings)),
        config._attn_implementation in ("sdpa", ATTENTION),
        torch.is_grad_enabled(),
        getattr(call.module.forward, "__func__", None),
        vars(call.module).get("_loss_function"),
    )


def _other_inputs(keywords: Keywords) -> list[str]:
    """The arguments beside the tokens that differ from batch to batch, such as an image."""
    known = (*_PER_TOKEN, *_UNREAD)
    return [
        name
        for name, value in keywords.items()
        if name not in known
        and not isinstance(value, int | float | str | None)
        and getattr(value, "ndim", None) != 0
    ]


def _row(flattener: flat.Flattener, keywords: Keywords, is_real: Tensor, counts_padding: bool) -> flat.Flat:
    """As in transformers, positions tell packed examples apart only if there is no mask."""
    positions = keywords.get("position_ids")
    if positions is not None:
        positions = positions.cpu().expand(is_real.shape)
    elif counts_padding:
        positions = torch.arange(is_real.shape[1]).expand(is_real.shape)
    else:
        positions = (is_real.cumsum(-1) - 1).clamp(min=0)
    is_packed = keywords.get("attention_mask") is None
    is_first = flat.first_of_each_example(positions) if is_packed else flat.first_of_each_run(is_real)
    return flattener.flat(is_real, is_first, positions, keywords["input_ids"].device)


def _flat_keywords(keywords: Keywords, row: flat.Flat) -> Keywords:
    tokens = row.of(keywords["input_ids"])
    # With a mask, transformers does not look for packed examples by itself.
    mask = flat.with_varying_size(torch.ones_like(tokens, dtype=torch.bool), 1)
    kept = {name: value for name, value in keywords.items() if name not in _UNREAD}
    return kept | {
        "input_ids": tokens,
        "attention_mask": mask,
        "position_ids": row.positions,
        "use_cache": False,
    }


def _labelled_rows(call: _Call, output: Any) -> tuple[Any, Keywords]:
    """The backbone's output and the model's keywords, for one row of just the tokens that have a target."""
    assert call.targets is not None
    hidden, targets = output[_HIDDEN], call.targets.flatten()
    chosen = (targets != call.ignored).nonzero().squeeze(1)
    filler = (0, flat.rounded_up(len(chosen)) - len(chosen))
    both = [
        nn.functional.pad(chosen, filler),
        nn.functional.pad(targets[chosen].long(), filler, value=call.ignored),
    ]
    places, targets = flat.sent(torch.stack(both), hidden.device)
    rows = flat.with_varying_size(hidden.flatten(0, 1).index_select(0, places)[None], 1)
    keywords = call.with_batch(
        torch.zeros_like(targets)[None], targets[None].clone(), torch.ones_like(targets)[None]
    )
    for value in keywords.values():
        if isinstance(value, Tensor) and value.ndim == 2:
            flat.with_varying_size(value, 1)
    return type(output)(**{_HIDDEN: rows}), keywords
