"""All that gemsgen knows of transformers: how a causal language model is called, and what it returns.

Such a model is a *backbone*, which gives each token a hidden state, and a *head*, which is all that follows.
`fuse` gives the model and its backbone each a `forward` that wraps the original. A call with labels then runs
in two compiled parts. The backbone gets the real tokens as one flat row. For the head, the model's own
`forward` runs again, with the hidden states of the labelled tokens in the backbone's place.

Nothing here names a model. A probe decides, once for each kind of call, whether a model allows each saving.
"""

from __future__ import annotations

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin, PreTrainedModel

from ..capture import effects, record
from ..errors import GemsgenError
from . import attention, flat, probes
from .attention import Sequences
from .compiling import Compiler
from .deferred import ADVICE, Changed, deferred
from .parts import Parts
from .probes import Unsuited

T = TypeVar("T")
Keywords = dict[str, Any]

ATTENTION = "gemsgen_sdpa"  # torch's attention, which also takes a flat row
_HIDDEN = "last_hidden_state"
_TOKENS = ("input_ids", "inputs_embeds")
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
# A backbone only passes these on, and torch's attention ignores them.
_FOR_FLASH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_UNREAD = ("num_items_in_batch", "shift_labels", *_FOR_FLASH)
# The modules whose hooks mind neither a probe nor a flat row: FSDP's, and the collectors of outputs.
_HARMLESS_HOOKS = ("torch.distributed.", "transformers.modeling_utils", "transformers.utils.", __name__)
_OTHER_MASK = object()  # a model may make a mask that it never uses, so only a use is refused
_SDPA, _SDPA_MASK = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]

# What this thread is doing. Each attribute is absent or None outside the `_during` block that sets it.
#   call        the `_Call` of the model that the backbone is being called for
#   output      a backbone, and what it is to return in the place of running
#   sequences   the `Sequences` of the flat row that the backbone has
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
    """Asks the mask's own function, also at positions that are far beyond the probe's length."""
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
        result = attention.attend_one_by_one(query, key, value, attention_mask, given.get("scaling"))
    else:
        dropout = given.get("dropout", 0.0)
        result = attention.attend(query, key, value, attention_mask, dropout, given.get("scaling"))
    return result[None].contiguous(), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _mask)


# The wrappers


def fuse(outer: Any, compiler: Compiler, keeps_logits: bool) -> bool:
    """Returns False unless `outer` is a causal language model, or is DDP's or peft's wrapper of one."""
    outer = outer.module if isinstance(outer, nn.parallel.DistributedDataParallel) else outer
    model = _without_peft(outer)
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
        if (given := getattr(_now, "output", None)) is not None and given[0] is self:
            return given[1]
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
        _now.call = _Call(module, _backbone_of(_without_peft(module)), module.forward, keywords)


def _withdraw(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        _now.call = None


def _without_peft(model: Any) -> Any:
    return (
        model.get_base_model() if "base_model" in model._modules and hasattr(model, "peft_config") else model
    )


def _backbone_of(model: nn.Module) -> Any:
    """The one model inside `model`, or else `model`. A model that only holds another is never called."""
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
    backbone: Any
    forward: Callable[..., Any]  # which returns all that the caller would get
    keywords: Keywords
    is_stock: bool = False  # the model's `forward` and loss are transformers' own, so have no surprises
    is_split: bool = False  # the head is to run apart, so the backbone ends the call
    output: Any = None  # the backbone's output, once the backbone has ended the call
    with_padding: Callable[[], Tensor] | None = (
        None  # gives all the hidden states, if `output` lacks the padding's
    )

    @functools.cached_property
    def targets(self) -> Tensor | None:
        """On the CPU, the label that each token has to predict. Reading them waits for the GPU."""
        given = self.keywords.get("shift_labels")
        labels = self.keywords.get("labels") if given is None else given
        if not isinstance(labels, Tensor) or labels.ndim != 2:
            return None
        on_host = labels.cpu()
        return on_host if given is not None else nn.functional.pad(on_host, (-1, 1), value=self.ignored)

    @property
    def ignored(self) -> int:
        return int(self.keywords.get("ignore_index", -100))

    def with_batch(self, tokens: Tensor, targets: Tensor, is_real: Tensor) -> Keywords:
        """The call's keywords for another batch, whose last token in each row has no target."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        new = {"attention_mask": is_real.long(), "position_ids": positions}
        new |= {"labels": targets.roll(1, -1), "shift_labels": targets}
        dropped = (*_other_inputs(self.keywords), *_FOR_FLASH)
        kept = (name for name, value in self.keywords.items() if value is not None and name not in dropped)
        return {name: new.get(name, self.keywords[name]) for name in kept} | {"input_ids": tokens}

    def with_output(self, output: Any) -> AbstractContextManager[None]:
        """Has the call's backbone return `output`."""
        return _during(output=(self.backbone, output))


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
        self._flattener, self._share = (
            flat.Flattener(compiler.uses_cuda_graphs),
            _share_of_step(model, backbone),
        )
        self._is_stock = _is_transformers_own(self.model_forward)
        self._verdicts: weakref.WeakKeyDictionary[nn.Module, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self._parts: weakref.WeakKeyDictionary[nn.Module, Parts] = weakref.WeakKeyDictionary()
        self._shapes: set[torch.Size] = set()  # the first two of the batches that it has been trained on

    def call_model(self, model: Any, keywords: Keywords) -> Any:
        if keywords.get("labels") is None or keywords.get("return_dict") is False:
            with _during(call=None):
                return self.model_forward(model, **keywords)
        is_whole = isinstance(kept := keywords.get("logits_to_keep", 0), int) and not kept
        keeps_logits = self._keeps_logits or not (is_whole and model.training and torch.is_grad_enabled())

        def forward(**given: Any) -> Any:
            return _run_head(self.model_forward, model, given, keeps_logits)[1]

        loss = vars(model).get("_loss_function")  # which is set only if it is not the usual one
        is_stock = self._is_stock and (loss is None or _is_transformers_own(loss))
        call = _Call(model, _backbone_of(model), forward, keywords, is_stock)
        call.is_split = self._allows("computes its head in eager", _check_can_split, call)
        with _during(call=call), suppress(_BackboneHasRun):
            return self.model_forward(model, **keywords)
        return self._head(call, keeps_logits)

    def call_backbone(self, backbone: Any, keywords: Keywords) -> Any:
        call: _Call | None = getattr(_now, "call", None)
        is_own = (
            call
            and call.backbone is backbone
            and all(call.keywords.get(n) is keywords.get(n) for n in _TOKENS)
        )
        call = call if is_own else None  # the labels of any other call do not belong to these tokens
        owner, is_training = call.module if call else backbone, backbone.training and torch.is_grad_enabled()
        if is_training and self._compiler.uses_cuda_graphs:
            self._parts_of(owner).keep_gradients()
        if is_training and len(self._shapes) < 2:
            self._shapes.update(
                keywords[name].shape[:2] for name in _TOKENS if keywords.get(name) is not None
            )
        with _during(call=None):
            output = self._on_flat_row(call, backbone, keywords, is_training)
            if output is None:
                output = self._as_it_is(owner, backbone, keywords, is_training)
        if is_training:
            self._parts[owner] = Parts(owner)
        if not (call and call.is_split):
            return output
        call.output = output
        raise _BackboneHasRun

    def _parts_of(self, module: nn.Module) -> Parts:
        return self._parts.get(module) or self._parts.setdefault(module, Parts(module))

    def _hooks_in(self, module: nn.Module) -> list[str]:
        """The names of the user's hooks, which must see neither a probe nor a flat row."""
        hooks = self._parts_of(module).hooks()
        own = (each for each in hooks if not getattr(each, "__module__", "").startswith(_HARMLESS_HOOKS))
        return [getattr(each, "__name__", type(each).__name__) for each in own]

    # The backbone

    def _as_it_is(self, owner: nn.Module, backbone: Any, keywords: Keywords, is_training: bool) -> Any:
        caches = (
            keywords[name] for name in ("past_key_values", "cache_params") if keywords.get(name) is not None
        )
        if not all(getattr(each, "is_compileable", False) for each in caches):  # a cache that grows
            return self.backbone_forward(backbone, **keywords)
        # Dynamo would not notice a new hook.
        role = "_".join(["backbone", *self._hooks_in(owner)])
        has_one_shape = is_training and len(self._shapes) == 1
        run = self._compiler.compiled(_run_backbone, role, has_one_shape, share_of_step=self._share)
        return run(self.backbone_forward, backbone, keywords)

    def _on_flat_row(self, call: _Call | None, backbone: Any, keywords: Keywords, is_training: bool) -> Any:
        """Returns None if the batch has to stay as it is."""
        tokens, mask, positions = (keywords.get(name) for name in _PER_TOKEN[:3])
        varies = self._compiler.uses_cuda_graphs and len(self._shapes) > 1
        if (mask is None and positions is None and not varies) or keywords.get("past_key_values") is not None:
            return None
        try:
            row = self._row_of(call, backbone, keywords, is_training)
        except Unsuited as reason:
            if is_training:
                record.note(f"{self._name} keeps its padding and its mask, because {reason}.")
            return None
        assert isinstance(tokens, Tensor)
        if backbone.config._attn_implementation != ATTENTION:
            backbone.config._attn_implementation = ATTENTION
        run = self._compiler.compiled(_run_backbone, "flat_backbone", is_training, share_of_step=self._share)
        with _during(sequences=row.sequences):
            output = run(self.backbone_forward, backbone, _flat_keywords(keywords, row))
        record.note(f"{self._name} attends within each sequence of a flat row, with no padding and no mask.")
        hidden = row.restored(output[_HIDDEN], tokens.shape)
        if call and mask is not None and row.real < tokens.numel():
            call.with_padding = partial(
                self._with_padding, backbone, keywords, hidden, effects.current_autocast()
            )
            if hidden.requires_grad and not call.is_stock:
                hidden.register_hook(partial(_check_padding_is_unused, mask))
        return type(output)(**{_HIDDEN: hidden})

    def _with_padding(
        self, backbone: Any, keywords: Keywords, hidden: Tensor, autocast: effects.Autocast
    ) -> Tensor:
        """Computes the hidden states of the padding too, in eager."""
        is_real = keywords["attention_mask"].bool()
        with effects.under(autocast):
            run = partial(self.backbone_forward, backbone, **keywords)
            whole, is_same = probes.is_reproduced(run, hidden[is_real], lambda each: each[_HIDDEN][is_real])
        if not is_same:
            raise Changed
        return torch.where(is_real[..., None], hidden, whole[_HIDDEN])

    def _row_of(self, call: _Call | None, backbone: Any, keywords: Keywords, is_training: bool) -> flat.Flat:
        """The probes come before any look at the batch, so that all the ranks of a sharded model run them."""
        tokens, mask, positions = (keywords.get(name) for name in _PER_TOKEN[:3])
        if (wants_cache := keywords.get("use_cache")) is None:  # in training, a cache has to be asked for
            wants_cache = not is_training and getattr(backbone.config, "use_cache", False)
        if wants_cache:
            raise Unsuited("it is asked for a cache")
        if tokens is None or (others := _other_inputs(keywords | (call.keywords if call else {}))):
            raise Unsuited(f"its batch has {'no input_ids' if tokens is None else ', '.join(others)}")
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape == tokens.shape):
            raise Unsuited("it gets a custom mask")
        if tokens.ndim != 2 or (positions is not None and positions.ndim != 2):
            raise Unsuited("its tokens or their positions are not a matrix")
        targets = call.targets if call else None
        if mask is not None:
            if call is None or targets is None or targets.shape != tokens.shape:
                raise Unsuited("it gets no labels")
            self._verdict(_check_ignores_padding, call)
        own = _Call(backbone, backbone, partial(self.backbone_forward, backbone), keywords)
        counts_padding = self._verdict(_check_can_flatten, own, call)
        is_real = torch.ones(tokens.shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
        if flat.first_of_each_run(is_real).sum(-1).max() != 1:
            raise Unsuited("its mask has gaps between real tokens, or no real token")
        if call and mask is not None and ((targets != call.ignored) & ~is_real).any():
            raise Unsuited("a padded position has to predict a label that counts")
        return _row(self._flattener, keywords, is_real, counts_padding)

    # The head

    def _head(self, call: _Call, keeps_logits: bool) -> Any:
        output, keywords = call.output, call.keywords
        is_plain = output.keys() - {"past_key_values"} == {_HIDDEN} and not _other_inputs(keywords)
        has_targets = call.targets is not None and call.targets.shape == output[_HIDDEN].shape[:2]
        if is_plain and has_targets and not keeps_logits:
            if self._allows("computes its head for all tokens", _check_can_compact, call):
                output, keywords = _labelled_rows(call, output)
        with call.with_output(output):
            run = self._compiler.compiled(_run_head, "head", False, is_head=True)
            kind, fields, dtype, width = run(self.model_forward, call.module, keywords, keeps_logits)
        if not keeps_logits:
            hidden, loss = call.output[_HIDDEN], fields["loss"].detach().clone()
            tensors = [
                *self._parts_of(call.module).parameters,
                *filter(torch.is_tensor, call.keywords.values()),
            ]
            compute = partial(self._logits, call, loss, effects.current_autocast())
            fields["logits"] = deferred(compute, tensors, (*hidden.shape[:-1], width), dtype, hidden.device)
        if "past_key_values" in call.output:
            fields["past_key_values"] = call.output["past_key_values"]
        return kind(**fields)

    def _logits(self, call: _Call, loss: Tensor, autocast: effects.Autocast) -> Any:
        """Runs the head in eager. If the head gives another loss than the step did, the model has changed."""
        record.note(f"The logits of {self._name} were read after its step; {ADVICE}.")
        output = type(call.output)(**{_HIDDEN: call.with_padding()}) if call.with_padding else call.output
        with call.with_output(output), effects.under(autocast):
            run = partial(self.model_forward, call.module, **call.keywords)
            whole, is_same = probes.is_reproduced(run, loss, lambda each: each["loss"])
        if not is_same:
            raise Changed
        return whole["logits"]

    # What the probes have found

    def _allows(self, otherwise: str, check: Callable[[_Call], Any], call: _Call) -> bool:
        try:
            self._verdict(check, call)
        except Unsuited as reason:
            record.note(f"{self._name} {otherwise}, because {reason}.")
            return False
        return True

    def _verdict(self, check: Callable[[_Call], T], call: _Call, outer: _Call | None = None) -> T:
        """What the check returns or raises. The check runs once for each kind of call."""
        if hooks := self._hooks_in((outer or call).module):
            raise Unsuited(f"one of its layers has the hook {hooks[0]}")
        known, key = self._verdicts.setdefault(call.module, {}), (check, _kind_of(call))
        if key not in known:
            try:
                with probes.probing(call.module), _during(is_probing=True, call=None):
                    known[key] = check(call), ""
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                cause = str(error) if isinstance(error, Unsuited) else f"a trial of that raised {error!r}"
                known[key] = None, cause
        result, reason = known[key]
        if reason:
            raise Unsuited(reason)
        return result


def _is_transformers_own(function: Any) -> bool:
    """A function that only takes the name of one of transformers', by `functools.wraps`, is not."""
    while function is not None:
        if (
            not getattr(function, "__globals__", {})
            .get("__name__", "")
            .startswith(("transformers.", "accelerate.", "torch.", __name__))
        ):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _check_padding_is_unused(mask: Tensor, grad: Tensor | None) -> None:
    """A probe has seen a user's own loss only once, and that loss may have changed since."""
    if grad is not None and grad[mask == 0].any():
        raise GemsgenError(f"the loss has come to depend on the padding, which was skipped; {ADVICE}")


# The probes. Each raises `Unsuited` unless the model allows one saving.


def _probe(call: _Call) -> tuple[probes.Batch, Keywords]:
    batch = probes.Batch.made(call.backbone.config.get_text_config().vocab_size)
    targets = batch.tokens.roll(-1, -1).masked_fill(~batch.is_labelled, call.ignored)
    device = next(call.backbone.get_input_embeddings().parameters()).device
    return batch, call.with_batch(*(each.to(device) for each in (batch.tokens, targets, batch.is_real)))


def _output_for(call: _Call, keywords: Keywords) -> Any:
    """What the backbone returns when the call's `forward` gets `keywords`."""
    if call.backbone._forward_hooks or call.backbone._forward_pre_hooks:
        raise Unsuited("its backbone has hooks")
    found: list[Any] = []
    with call.backbone.register_forward_hook(lambda module, args, output: found.append(output)):
        call.forward(**keywords)
    match found:
        case [Mapping() as output] if _HIDDEN in output:
            return output
    raise Unsuited("it does not get its hidden states from one call of its backbone")


def _hidden_in(output: Any) -> Any:
    if others := output.keys() - {_HIDDEN, "past_key_values"}:
        raise Unsuited(f"it also returns its {', '.join(sorted(others))}")
    return output[_HIDDEN]


def _check_can_split(call: _Call) -> None:
    state = probes.State(call.module)
    _output_for(call, _probe(call)[1])
    if state.has_changed():
        raise Unsuited("its forward changes its attributes, and so must run only once")


def _check_ignores(call: _Call, keywords: Keywords, is_unused: Tensor) -> Any:
    output = _output_for(call, keywords)
    with call.with_output(type(output)(**{_HIDDEN: probes.with_nan(_hidden_in(output), is_unused)})):
        if probes.has_nan(call.forward(**keywords)):
            raise Unsuited("its logits or its loss depend on tokens that have no label")
    return output


def _check_ignores_padding(call: _Call) -> None:
    batch, keywords = _probe(call)
    _check_ignores(call, keywords, ~batch.is_real)


def _check_can_compact(call: _Call) -> None:
    if not call.is_stock:  # no probe could show a weight that follows a certain token
        raise Unsuited("its forward or its loss is not the one from transformers")
    batch, keywords = _probe(call)
    output = _check_ignores(call, keywords, ~batch.is_labelled)
    # With these factors the tokens' losses differ widely, so any weighting of them shows.
    factors = 2.0 ** (torch.arange(batch.tokens.numel()) % 7).view(*batch.tokens.shape, 1)
    output = type(output)(**{_HIDDEN: output[_HIDDEN] * factors.to(output[_HIDDEN])})
    results = []
    for given, own in ((output, keywords), _labelled_rows(replace(call, keywords=keywords), output)):
        with call.with_output(given):
            results.append(call.forward(**own))
    whole, compact = results
    if whole.keys() - {"loss", "past_key_values"} or probes.distance(compact["loss"], whole["loss"]) > 0.25:
        raise Unsuited("its loss depends on where a token stands in the batch")


def _check_can_flatten(call: _Call) -> bool:
    """The call is the backbone's own. Returns whether the positions that it makes up count the padding."""
    config, sources = (
        call.backbone.config,
        {inspect.getmodule(type(each)) for each in call.backbone.modules()},
    )
    if (chosen := config._attn_implementation) not in ("sdpa", ATTENTION):
        raise Unsuited(f"its attention is '{chosen}', and not 'sdpa'")
    if not any(hasattr(each, "ALL_ATTENTION_FUNCTIONS") for each in sources):
        raise Unsuited("it does not use the AttentionInterface of transformers")
    batch, keywords = _probe(call)
    is_real = batch.is_real if "attention_mask" in keywords else torch.ones_like(batch.is_real)
    if "position_ids" in keywords:
        keywords["position_ids"] = batch.positions.to(keywords["input_ids"].device)
    rows = [_row(flat.Flattener(False), keywords, is_real, counts) for counts in (True, False)]
    try:
        config._attn_implementation = "sdpa"
        wanted = _hidden_in(call.forward(**keywords))
        config._attn_implementation = ATTENTION
        _check_is_isolated(call, keywords, rows[0])
        counting, skipping = (_distance(call, keywords, row, wanted) for row in rows)
    finally:
        config._attn_implementation = chosen
    if min(counting, skipping) > 1:
        raise Unsuited("a flat row gives it other hidden states than its own batch does")
    return counting <= min(1, 4 * skipping)


def _distance(call: _Call, keywords: Keywords, row: flat.Flat, wanted: Tensor) -> float:
    with _during(sequences=row.sequences), probes.Numbering(len(row.tokens)):
        hidden = call.forward(**_flat_keywords(keywords, row))[_HIDDEN]
    return probes.distance(hidden[:, : row.real], row.of(wanted)[:, : row.real])


def _check_is_isolated(call: _Call, keywords: Keywords, row: flat.Flat) -> None:
    """Makes all but the second sequence NaN, which then has to stay a number."""
    place, (start, end) = torch.arange(len(row.tokens))[None], row.sequences.bounds[1:3].tolist()

    def poisoned(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return probes.with_nan(output, (place < start) | (place >= end))

    with (
        call.backbone.get_input_embeddings().register_forward_hook(poisoned),
        _during(sequences=row.sequences),
    ):
        hidden = call.forward(**_flat_keywords(keywords, row))[_HIDDEN]
    if probes.has_nan(hidden[:, start:end]):
        raise Unsuited("its tokens also meet outside attention, as in a convolution or a state space layer")


def _kind_of(call: _Call) -> tuple[Any, ...]:
    """What a probe's result may depend on. A number counts only by whether it is zero."""

    def kind(value: Any) -> Any:
        if isinstance(value, int | float):
            return bool(value)
        return value if isinstance(value, str | None) else type(value)

    config = call.backbone.config
    settings = (*vars(config).values(), *vars(call.module).values())
    return (
        tuple((name, kind(value)) for name, value in call.keywords.items()),
        tuple(bool(each) for each in settings if isinstance(each, int | float)),
        config._attn_implementation in ("sdpa", ATTENTION),
        torch.is_grad_enabled(),
        getattr(call.module.forward, "__func__", None),
        vars(call.module).get("_loss_function"),
    )


# The keywords for a flat row, and for a head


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
