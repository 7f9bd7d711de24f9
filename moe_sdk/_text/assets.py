"""Gathers what a checkpoint says about text: tokenizer, template, stop tokens and sampling."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, UnsupportedModelError
from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.files import ModelFolder
from moe_sdk._text.gguf_tokenizer import check_gguf_tokens, tokenizer_spec
from moe_sdk._text.markup import choose_markup, tags_of
from moe_sdk._text.markup.protocol import Markup
from moe_sdk._text.template import ChatTemplate
from moe_sdk._text.tokenizer import Tokenizer, checked_spec
from moe_sdk._types.sampling import DEFAULT_SAMPLING, Sampling
from moe_sdk.ir import ModelIR

_SAMPLING_KEYS = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_FOLDER_SAMPLING = _SAMPLING_KEYS | {"repetition_penalty": "repetition_penalty"}
_GGUF_SAMPLING = _SAMPLING_KEYS | {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_GGUF_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


@dataclass(frozen=True, kw_only=True, slots=True)
class TextAssets:
    place: Path
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    markup: Markup | None
    """Set whenever `template` is."""
    stop_tokens: frozenset[int]
    sampling: Sampling
    """The checkpoint's defaults, with every field but the seed set."""
    token_limit: int
    """Logits from here up are padding, not tokens."""

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UnsupportedModelError(
                f"{self.place}: has no tokenizer, so it takes token ids and not text"
            )
        return self.tokenizer

    def require_template(self) -> ChatTemplate:
        self.require_tokenizer()
        if self.template is None:
            raise UnsupportedModelError(
                f"{self.place}: has no chat template; continue plain text with session.append()"
            )
        return self.template

    def check_takes_tools(self) -> None:
        self.require_template()
        if self.markup is None or not self.markup.takes_tools:
            raise UnsupportedModelError(
                f"{self.place}: its chat template has no known way to call tools; use a model "
                "that was trained for them, or response_format"
            )


@dataclass(kw_only=True, slots=True)
class _Found:
    """What a folder or a GGUF says about text, in one form and not yet checked."""

    place: Path
    tokenizer: Tokenizer | None
    template_file: Path
    template: object
    named_tokens: dict[str, str] = field(default_factory=dict)
    stop_ids: list[object]
    sampling: Sampling


def _sampling(file: Path, values: Mapping[str, Any]) -> Sampling:
    given = {name: value for name, value in values.items() if value is not None}
    if given.get("top_k") == -1:  # how some engines spell "all"
        given["top_k"] = 0
    if given.get("top_p") == 0:  # which keeps only the best token
        given |= {"top_p": 1, "top_k": 1}
    try:
        return Sampling(**given)._over(DEFAULT_SAMPLING)
    except (TypeError, ValueError) as error:
        raise ModelFileError(f"{file}: a sampling setting is wrong: {error}") from None


def _listed(value: object) -> Iterable[object]:
    return value if isinstance(value, list) else [value]


def _tokenizer(file: Path, spec: dict[str, Any], model: ModelIR) -> Tokenizer:
    chat, spec = model.chat, checked_spec(file, spec)
    return Tokenizer(file, spec, model.vocabulary_size, chat.control_tokens, tags_of(chat))


def _optional(folder: ModelFolder, name: str) -> dict[str, Any]:
    return files.read_object(folder.file(name)) if folder.has(name) else {}


def _from_folder(checkpoint: Checkpoint, model: ModelIR) -> _Found:
    folder, tokenizer = checkpoint.folder, None
    if folder.has("tokenizer.json"):
        file = folder.file("tokenizer.json")
        tokenizer = _tokenizer(file, files.read_object(file, limits.TOKENIZER), model)

    template_file = folder.path / "tokenizer_config.json"
    settings = _optional(folder, "special_tokens_map.json") | _optional(folder, template_file.name)
    template = settings.get("chat_template")
    if folder.has("chat_template.jinja"):
        template_file = folder.file("chat_template.jinja")
        content = files.read_utf8(template_file, limits.SETTINGS.size)
        template = content.decode(errors="surrogateescape")  # refused only if it is used
    elif isinstance(template, list):
        named = (each for each in template if isinstance(each, dict))
        template = next(
            (each.get("template") for each in named if each.get("name") == "default"), None
        )
    spellings = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }

    generation_file = folder.path / "generation_config.json"
    generation = _optional(folder, generation_file.name)
    values = {name: generation.get(key) for name, key in _FOLDER_SAMPLING.items()}
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    return _Found(
        place=folder.path,
        tokenizer=tokenizer,
        template_file=template_file,
        template=template,
        named_tokens={key: value for key, value in spellings.items() if isinstance(value, str)},
        stop_ids=[
            token
            for source in (generation, checkpoint.settings)
            for token in _listed(source.get("eos_token_id"))
        ],
        sampling=_sampling(generation_file, values),
    )


def _from_gguf(checkpoint: Checkpoint, model: ModelIR) -> _Found:
    file, metadata = checkpoint.config_file, checkpoint.settings
    check_gguf_tokens(file, metadata)
    spec = tokenizer_spec(file, metadata, model.chat.gguf_pre_tokenizer)
    values = {name: metadata.get(f"general.sampling.{key}") for name, key in _GGUF_SAMPLING.items()}
    found = _Found(
        place=file,
        tokenizer=None if spec is None else _tokenizer(file, spec, model),
        template_file=file,
        template=metadata.get("tokenizer.chat_template"),
        stop_ids=[metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")],
        sampling=_sampling(file, values),
    )
    tokens = metadata["tokenizer.ggml.tokens"] if spec else []
    for name, key in _GGUF_TOKENS.items():
        token = metadata.get(f"tokenizer.ggml.{key}_token_id")
        if isinstance(token, int) and 0 <= token < len(tokens):
            found.named_tokens[f"{name}_token"] = tokens[token]
    return found


def read_assets(checkpoint: Checkpoint, model: ModelIR) -> TextAssets:
    found = (_from_gguf if checkpoint.format == "gguf" else _from_folder)(checkpoint, model)
    tokenizer, template, markup = found.tokenizer, None, None
    if tokenizer is not None:
        spellings = [*model.chat.stop_tokens, found.named_tokens.get("eos_token")]
        found.stop_ids += [tokenizer._id_of(spelling) for spelling in spellings if spelling]
        source = found.template if isinstance(found.template, str) else None
        if source is not None or model.chat.renderer is not None:
            markup = choose_markup(model.chat, tokenizer, source)
            template = ChatTemplate(
                found.template_file, source, model.chat, markup, found.named_tokens
            )
    return TextAssets(
        place=found.place,
        tokenizer=tokenizer,
        template=template,
        markup=markup,
        stop_tokens=frozenset(
            token
            for token in found.stop_ids
            if isinstance(token, int) and 0 <= token < model.vocabulary_size
        ),
        sampling=found.sampling,
        token_limit=model.vocabulary_size if tokenizer is None else tokenizer._token_limit,
    )
