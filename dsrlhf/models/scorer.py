"""A model with a scalar head: a score per sequence (reward model, or any classifier) or a value per token (critic).

For a family that transformers has no classifier for, the head goes onto the language model's backbone.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import cached_file

from dsrlhf.config.reward import RewardOptions
from dsrlhf.data.chat import ChatFormat
from dsrlhf.data.sequence import PackedBatch
from dsrlhf.data.template import plain_template
from dsrlhf.errors import InputError
from dsrlhf.models.multimodal import holds
from dsrlhf.models.network import ForwardPath, Network, Part, backbone_of
from dsrlhf.models.policy import load_language_model
from dsrlhf.models.source import ModelSource, has_scalar_head

_GOOD = {"positive", "pos", "good", "helpful", "safe", "correct", "chosen", "preferred"}
_READS = {
    "conversation": "the conversation",
    "response": "the response alone",
    "pair": "prompt and response as a pair",
    "trl": "the conversation, or a text prompt and its response joined",
}

SCORE_FILE = "score.safetensors"  # holds a head that is on a language model's backbone


@dataclass(frozen=True)
class ScoreScale:
    """The mean and standard deviation of a reward model's scores, kept in its config.json."""

    mean: float
    std: float

    @classmethod
    def stored_in(cls, config: Any) -> Self | None:
        stored = getattr(config, "dsrlhf_score", None)
        return cls(stored["mean"], stored["std"]) if stored else None

    def store_in(self, config: Any) -> None:
        config.dsrlhf_score = {"mean": self.mean, "std": self.std}

    def standardise(self, scores: Tensor) -> Tensor:
        return (scores - self.mean) / self.std


def has_classifier_class(source: ModelSource) -> bool:
    has_own = "AutoModelForSequenceClassification" in getattr(source.config, "auto_map", {})
    return type(source.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or has_own


def require_reward_model(source: ModelSource) -> None:
    if not source.is_classifier or source.config.num_labels != 1:
        found = f"has {source.config.num_labels} labels" if source.is_classifier else "has no score head"
        raise InputError(f"{source} {found}. Use a classifier with one label, such as the final/ of `dsrlhf train-rm`.")


class Scorer(Network):
    def __init__(self, source: ModelSource, model: Any) -> None:
        head = getattr(model, "score", None)
        super().__init__(source, model, head if type(head) is nn.Linear else None)
        for layer in set(model.modules()) - set(self.backbone.modules()):
            if type(layer) is nn.Linear and layer.out_features == model.config.num_labels:
                _compute_in_fp32(layer)
        self.heads_to_train = [
            name
            for name, child in model.named_children()
            if not holds(child, self.backbone) and next(child.parameters(), None) is not None
        ]

    @classmethod
    def trained(cls, source: ModelSource, dtype: torch.dtype) -> Self:
        """A finished reward model."""
        if has_scalar_head(source.config):
            return cls(source, _with_stored_head(source, dtype))
        model, missing = source.load(AutoModelForSequenceClassification, dtype)
        if missing:
            raise InputError(f"{source} has no weights for {min(missing)}. Use a complete reward model.")
        return cls(source, model)

    @classmethod
    def to_train(cls, source: ModelSource, dtype: torch.dtype, seed: int, labels: int = 1) -> Self:
        """Any model as a classifier. It keeps a head that it has, and gets a new one otherwise."""
        if has_scalar_head(source.config):
            return cls.trained(source, dtype)
        if not has_classifier_class(source):
            model = _with_new_head(source, dtype, seed)
            model.config.get_text_config().pad_token_id = source.chat.tokenizer.pad_token_id
            return cls(source, model)
        model, missing = source.load(AutoModelForSequenceClassification, dtype)
        layers = {name: module for name, module in model.named_modules() if type(module) is nn.Linear}
        output = list(layers)[-1]
        absent = {name.rpartition(".")[0] for name in missing}
        pooler = {name for name in absent if ".pooler" in name}
        if lost := {name for name in absent - pooler if name.startswith(f"{model.base_model_prefix}.")}:
            raise InputError(f"{source} has no weights for {min(lost)}. Use a complete model.")

        generator = torch.Generator().manual_seed(seed)
        for name, layer in layers.items():
            if name in absent or (name == output and layer.out_features != labels):
                width = labels if name == output else layer.out_features
                new = _new_layer(layer.in_features, width, layer.bias is not None, dtype, generator)
                model.set_submodule(name, new)
        if labels == 1 or labels != model.config.num_labels:
            model.config.problem_type = None
        model.config.num_labels = model.num_labels = labels
        model.config.get_text_config().pad_token_id = source.chat.tokenizer.pad_token_id
        scorer = cls(source, model)
        scorer.heads_to_train += sorted(pooler)
        return scorer

    def scores(self, batch: PackedBatch) -> Tensor:
        """[sequences], read at each one's last token that is not the pad token, as transformers does."""
        if self.path is not ForwardPath.OWN:
            return self.outputs_from(self.hidden_states(batch), batch)
        return self.score_of(self.own_logits(batch).float())

    def score_of(self, logits: Tensor) -> Tensor:
        """[sequences], from [sequences, labels]."""
        return logits[:, 0]

    def values(self, batch: PackedBatch) -> Tensor:
        """[loss tokens]: the value of the state in which each was chosen."""
        return self.read(self.hidden_states(batch), batch, batch.loss_positions, self._labels)[0]

    def values_and_input_norms(self, batch: PackedBatch) -> Tensor:
        """[loss tokens, 2]: each value, and the L1 norm of the hidden state that the head made it from."""

        def head(hidden: Tensor, part: Part) -> Tensor:
            return torch.stack([self._labels(hidden, part)[0], hidden.float().abs().sum(1)])

        return self.read(self.hidden_states(batch), batch, batch.loss_positions, head).T

    def _labels(self, hidden: Tensor, _: Part) -> Tensor:
        """[labels, positions]"""
        assert self.head is not None
        return self.head(hidden).float().T

    @property
    def has_values(self) -> bool:
        """Whether the head can be read at any token, seeing only what came before."""
        return self.is_causal and self.path is not ForwardPath.OWN

    def outputs(self, batch: PackedBatch) -> Tensor:
        return self.scores(batch)

    def outputs_from(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        return self.score_of(self.read(hidden, batch, self._score_positions(batch), self._labels).T)

    def _score_positions(self, batch: PackedBatch) -> Tensor:
        pad = getattr(self.model.config.get_text_config(), "pad_token_id", None)
        if pad is None or has_scalar_head(self.model.config):
            return batch.last_positions
        can_be_read = (batch.input_ids != pad) | (batch.position_ids == 0)
        places = torch.arange(len(can_be_read), device=can_be_read.device)
        return (places * can_be_read).cummax(0).values[batch.last_positions]


class NewCritic(Scorer):
    """A language model's backbone under a new scalar head."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, seed: int) -> None:
        model = _with_new_head(source, dtype, seed)
        model.score.weight.data *= 0.1  # first values near 0, not noise that swamps the first rewards
        super().__init__(source, model)


def _with_new_head(source: ModelSource, dtype: torch.dtype, seed: int) -> Any:
    model = load_language_model(source, dtype)
    _put_scalar_head(model, _new_layer(_head_width(model), 1, False, dtype, torch.Generator().manual_seed(seed)))
    return model


def _with_stored_head(source: ModelSource, dtype: torch.dtype) -> Any:
    model, missing = source.load(source.language_class, dtype)
    try:
        weight = load_file(cached_file(source.weights, SCORE_FILE))["score.weight"]
    except (OSError, KeyError, SafetensorError):
        raise InputError(f"{source} has no whole {SCORE_FILE}, which holds its head. Copy it again.") from None
    score = nn.Linear(weight.shape[1], 1, bias=False, device="meta")
    score.weight = nn.Parameter(weight.to(dtype))
    _put_scalar_head(model, score)
    if lost := missing & dict(model.named_parameters()).keys():
        raise InputError(f"{source} has no weights for {min(lost)}. Use a complete reward model.")
    return model


def _new_layer(inputs: int, outputs: int, bias: bool, dtype: torch.dtype, generator: torch.Generator) -> nn.Linear:
    """Seeded apart from loading, which draws other random numbers when it is sharded."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=0.5 / inputs**0.5, generator=generator)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer.to(dtype)


def _head_width(model: Any) -> int:
    head = model.get_output_embeddings()
    return int(getattr(head, "in_features", None) or model.config.get_text_config().hidden_size)


def _put_scalar_head(model: Any, score: nn.Linear) -> None:
    """In place of its own. It is then called as a sequence classifier with one label is."""
    backbone = backbone_of(model)
    for name, child in list(model.named_children()):
        if not holds(child, backbone):
            delattr(model, name)
    model.score = score
    model.forward = partial(_classifier_forward, model, backbone)
    model.get_output_embeddings = lambda: None
    model.config.dsrlhf_scalar_head = True
    model.config.num_labels = 1


def _classifier_forward(
    model: Any, backbone: nn.Module, input_ids: Tensor, attention_mask: Tensor, **options: Any
) -> Any:
    """For rows that are padded on the right."""
    hidden = backbone(input_ids=input_ids, attention_mask=attention_mask, **options)[0]
    every = model.score(hidden)
    rows = torch.arange(len(every), device=every.device)
    return SequenceClassifierOutput(logits=every[rows, attention_mask.sum(1) - 1])


def _compute_in_fp32(layer: nn.Linear) -> None:
    """bf16 has 32 values between 7 and 8, so scores that are near each other would tie."""
    layer.forward = partial(_linear_in_fp32, layer)  # type: ignore[method-assign]


def _linear_in_fp32(layer: nn.Linear, hidden: Tensor) -> Tensor:
    # States that are fp32 in a bf16 model are rounded as on the faster paths, or the start-up check would differ.
    scores = hidden.to(layer.weight.dtype).float() @ layer.weight.float().T
    return scores if layer.bias is None else scores + layer.bias


def prepare_tokenizer(source: ModelSource) -> None:
    """Fit a reward model's template and pad token to the way in which transformers reads a score."""
    tokenizer = source.chat.tokenizer
    if tokenizer.chat_template == plain_template(tokenizer):
        tokenizer.chat_template = plain_template(tokenizer, for_scoring=True)
        source.chat = ChatFormat(tokenizer, (), source.embedding_rows, source.template_variables, source.image_format)
    tokenizer.padding_side = "right"  # left padding shifts absolute positions

    # The score is read at the last token that is not padding. A trained head must go on being read where it was.
    if trained_pad := _pad_of_trained_head(source):
        if trained_pad != tokenizer.pad_token:
            tokenizer.add_special_tokens({"pad_token": trained_pad})
        return

    # For a new one, no conversation may end with the pad token.
    # Without an unused special token, the vocabulary's longest token is the least likely to occur in text.
    vocabulary = tokenizer.get_vocab()
    longest = sorted(vocabulary, key=lambda token: (-len(token), token))
    closing = source.chat.closing_ids

    def can_pad(token: str | None) -> bool:
        return token in vocabulary and vocabulary[token] < source.embedding_rows and vocabulary[token] not in closing

    pad = next(filter(can_pad, (tokenizer.pad_token, tokenizer.unk_token, *tokenizer.all_special_tokens, *longest)))
    if pad != tokenizer.pad_token:
        tokenizer.add_special_tokens({"pad_token": pad})


def _pad_of_trained_head(source: ModelSource) -> str | None:
    """An adapter's config has no place for it. Training scripts copy it from their tokenizer to the model's config."""
    tokenizer = source.chat.tokenizer
    adapter = source.head_adapter
    pad_id = getattr(source.config.get_text_config(), "pad_token_id", None)
    of_config = tokenizer.convert_ids_to_tokens(pad_id) if pad_id in range(source.token_count) else None
    if adapter:
        return (tokenizer.pad_token or of_config) if adapter.tokenizer else (of_config or tokenizer.pad_token)
    return of_config if source.is_classifier and source.config.num_labels == 1 else None


@dataclass(frozen=True)
class Usage:
    source: ModelSource
    label: int | None  # None where it has only one
    reads: str

    @classmethod
    def of(cls, source: ModelSource, options: RewardOptions) -> Self:
        if not source.is_classifier:
            raise InputError(f"{source} has no score head. Use a classifier, such as the final/ of `dsrlhf train-rm`.")
        label = _label(source, options.label)
        return cls(source, label, _default_input(source, label) if options.input == "auto" else options.input)

    def __str__(self) -> str:
        label = "" if self.label is None else f", for the label {self.source.config.id2label[self.label]}"
        return f"{self.source} reads {_READS[self.reads]}{label}"


def _default_input(source: ModelSource, label: int | None) -> str:
    """Without a chat template, a classifier was trained on single texts, and an encoder with one output on pairs."""
    if getattr(source.config, "dsrlhf_plain_text", False):  # as `train-rm` marks one that saw no template
        return "trl"
    if source.chat.has_own_template:
        return "conversation"
    if label is not None:
        return "response"
    return "pair" if source.chat.tokenizer.sep_token else "conversation"


def _label(source: ModelSource, wanted: str | None) -> int | None:
    labels = source.config.id2label
    key = f"{source.key.rpartition('.')[0]}.label"
    if len(labels) == 1:
        if wanted not in (None, "0", labels[0]):
            raise InputError(f"{source} has only one output. Remove {key}.")
        return None
    names = {wanted.lower()} if wanted else _GOOD
    found = [index for index, name in labels.items() if name.lower() in names]
    if not found:
        found = [index for index in labels if str(index) == wanted]
    if len(found) != 1:
        raise InputError(f"{source} has {len(labels)} labels: {', '.join(labels.values())}. Choose one with {key}.")
    return int(found[0])


class Classifier(Scorer):
    """With several labels, its score is the log-odds of one, and so on the scale of a Bradley-Terry model's."""

    _label: int | None = None
    _separator: int | None = None  # the token after which `token_type_ids` are 1, for the second text of a pair

    @classmethod
    def used(cls, source: ModelSource, dtype: torch.dtype, usage: Usage) -> Self:
        classifier = cls.trained(source, dtype)
        tokenizer = source.chat.tokenizer
        classifier._label = usage.label
        if usage.reads == "pair" and any(tokenizer("a", "b").get("token_type_ids", ())):
            classifier._separator = tokenizer.sep_token_id
        return classifier

    def score_of(self, logits: Tensor) -> Tensor:
        if self._label is None or self.model.config.problem_type in ("multi_label_classification", "regression"):
            return logits[:, self._label or 0]
        others = torch.cat([logits[:, : self._label], logits[:, self._label + 1 :]], 1)
        return logits[:, self._label] - others.logsumexp(1)

    def more_inputs(self, ids: Tensor) -> dict[str, Tensor]:
        if self._separator is None:
            return {}
        is_separator = (ids == self._separator).long()
        return {"token_type_ids": (is_separator.cumsum(1) - is_separator).clamp(max=1)}

    @property
    def has_values(self) -> bool:
        return self._label is None and super().has_values
