"""Gathers what a checkpoint says about text: tokenizer, template, stop tokens and sampling."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_sdk._base import limits
from moe_sdk._base.errors import ModelFileError, MoeError, UnsupportedModelError
from moe_sdk._base.json_values import whole
from moe_sdk._checkpoints import files
from moe_sdk._checkpoints.checkpoint import Checkpoint
from moe_sdk._checkpoints.files import TEMPLATE_FILES, ModelFolder
from moe_sdk._text.gguf_tokenizer import adds_bos, check_gguf_tokens, tokenizer_spec
from moe_sdk._text.markup import choose_markup, tags_of
from moe_sdk._text.markup.protocol import Markup
from moe_sdk._text.pooling import Pooling, read_pooling
from moe_sdk._text.template import ChatTemplate, TemplateSource
from moe_sdk._text.tokenizer import Tokenizer
from moe_sdk._text.tokenizer_spec import checked_spec, tokens_around, with_listed_tokens
from moe_sdk._types.sampling import DEFAULT_SAMPLING, Sampling
from moe_sdk.ir import ChatFormat, ModelIR

_log = logging.getLogger(__name__)

_CUT_OFFS = ("top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FOLDER_SAMPLING = ("temperature", *_CUT_OFFS, *_PENALTIES)
_GGUF_SAMPLING = {name: name for name in _CUT_OFFS}
_GGUF_SAMPLING |= {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
# The settings that other engines read and Sampling lacks, each with the value that does nothing.
_UNUSED_IN_FOLDERS = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "exponential_decay_length_penalty", "top_h")),
}
_UNUSED_IN_GGUF = {
    "general.sampling.xtc_probability": 0,
    "general.sampling.mirostat": 0,
    "general.sampling.penalty_last_n": -1,
    "general.sampling.sequence": None,
}
_GGUF_TOKENS = (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
_ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True, kw_only=True, slots=True)
class TextAssets:
    place: Path
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    markup: Markup | None
    """Set whenever `template` is."""
    stop_tokens: frozenset[int]
    suppressed_tokens: frozenset[int]
    """The checkpoint says that these are never drawn."""
    start_tokens: tuple[int, ...]
    """What precedes a raw text."""
    end_tokens: tuple[int, ...]
    """What follows a text that is embedded."""
    pooling: Pooling | MoeError
    """An error waits for `embed`, since nothing else needs this."""
    has_head: bool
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

    def require_pooling(self) -> Pooling:
        if isinstance(self.pooling, MoeError):
            raise type(self.pooling)(*self.pooling.args)
        return self.pooling

    def check_has_head(self) -> None:
        if not self.has_head:
            raise UnsupportedModelError(f"{self.place}: has no output head, so it can only embed")

    def digest(self, *, is_chat: bool) -> str:
        """Equal for models that would make the same tokens of a history."""
        sources = self.template.sources if self.template and is_chat else ()
        spellings = self.tokenizer._sample() if self.tokenizer else self.token_limit
        texts = [source and source.text for source in sources]
        return hashlib.sha256(ascii((spellings, texts)).encode()).hexdigest()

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
    chat: ChatFormat
    tokenizer: Tokenizer | None
    templates: dict[str, TemplateSource]
    """By name, such as "default" and "tool_use"."""
    named_tokens: dict[str, str]
    start_ids: list[object]
    end_ids: list[object]
    stop_ids: list[object]
    suppressed_ids: list[object]
    sampling: Sampling


def _warn_of_unused(file: Path, values: Mapping[str, Any], neutral: Mapping[str, object]) -> None:
    if names := [key for key in neutral if values.get(key) not in (None, [], neutral[key])]:
        _log.warning("%s: these sampling settings are not applied: %s", file, ", ".join(names))


def _sampling(file: Path, values: Mapping[str, Any]) -> Sampling:
    given = {name: whole(value) for name, value in values.items() if value is not None}
    if given.get("top_k") == -1:  # how some engines spell "all"
        given["top_k"] = 0
    if given.get("top_p") == 0:  # which keeps only the best token
        given |= {"top_p": 1, "top_k": 1}
    try:
        return Sampling(**given)._over(DEFAULT_SAMPLING)
    except (TypeError, ValueError) as error:
        raise ModelFileError(f"{file}: a sampling setting is wrong: {error}") from None


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _variant(chat: ChatFormat, templates: Mapping[str, TemplateSource]) -> ChatFormat:
    for text, variant in chat.variants:
        if any(text in template.text for template in templates.values()):
            return _variant(variant, templates)
    return chat


def _tokenizer(file: Path, spec: dict[str, Any], model: ModelIR, chat: ChatFormat) -> Tokenizer:
    spec = checked_spec(file, spec)
    return Tokenizer(file, spec, model.vocabulary_size, chat.control_tokens, tags_of(chat))


def _optional(folder: ModelFolder, name: str) -> dict[str, Any]:
    return files.read_object(folder.file(name)) if folder.has(name) else {}


def _folder_templates(
    folder: ModelFolder, settings: Mapping[str, Any]
) -> dict[str, TemplateSource]:
    """As in transformers, a template's own file wins over the settings."""
    found = {}
    for name, path in TEMPLATE_FILES.items():
        if folder.has(path):
            content = files.read_utf8(file := folder.file(path), limits.SETTINGS.size)
            # Bytes that are not UTF-8 are refused only if the template is used.
            found[name] = TemplateSource(file, content.decode(errors="surrogateescape"))
    file, given = folder.path / "tokenizer_config.json", settings.get("chat_template")
    if not found and given is None:
        file = folder.path / "chat_template.json"
        given = _optional(folder, file.name).get("chat_template")
    if isinstance(given, list):
        given = {str(e.get("name")): e.get("template") for e in given if isinstance(e, dict)}
    named = given if isinstance(given, dict) else {"default": given}
    listed = {name: TemplateSource(file, t) for name, t in named.items() if isinstance(t, str)}
    return found if "default" in found else listed | found


def _from_folder(checkpoint: Checkpoint, model: ModelIR) -> _Found:
    folder, tokenizer = checkpoint.folder, None
    start_ids, end_ids = list[object](), list[object]()
    file = folder.file("tokenizer.json")
    spec = files.read_object(file, limits.TOKENIZER) if folder.has(file.name) else None
    settings = _optional(folder, "special_tokens_map.json")
    settings |= _optional(folder, "tokenizer_config.json")
    spellings = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    named_tokens = {key: value for key, value in spellings.items() if isinstance(value, str)}
    templates = _folder_templates(folder, settings)
    chat = _variant(model.chat, templates)
    if spec is not None:
        tokenizer = _tokenizer(file, with_listed_tokens(file, spec, settings), model, chat)
        start_ids, end_ids = tokens_around(file, spec)
        for ids, key in ((start_ids, "bos_token"), (end_ids, "eos_token")):
            if not ids and settings.get(f"add_{key}") and key in named_tokens:
                ids.append(tokenizer._id_of(named_tokens[key]))

    generation_file = folder.path / "generation_config.json"
    generation = _optional(folder, generation_file.name)
    _warn_of_unused(generation_file, generation, _UNUSED_IN_FOLDERS)
    values = {name: generation.get(name) for name in _FOLDER_SAMPLING}
    if generation.get("do_sample") is False:
        values["temperature"] = 0
    inner = checkpoint.settings.get("text_config")
    sources = (generation, checkpoint.settings, inner if isinstance(inner, dict) else {})
    return _Found(
        place=folder.path,
        chat=chat,
        tokenizer=tokenizer,
        templates=templates,
        named_tokens=named_tokens,
        start_ids=start_ids,
        end_ids=end_ids,
        stop_ids=[token for source in sources for token in _listed(source.get("eos_token_id"))],
        suppressed_ids=_listed(generation.get("suppress_tokens")),
        sampling=_sampling(generation_file, values),
    )


def _from_gguf(checkpoint: Checkpoint, model: ModelIR) -> _Found:
    file, metadata = checkpoint.config_file, checkpoint.settings
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = {
        name: TemplateSource(file, metadata[key])
        for name, key in keys.items()
        if isinstance(metadata.get(key), str)
    }
    chat = _variant(model.chat, templates)
    check_gguf_tokens(file, metadata)
    spec = tokenizer_spec(file, metadata, chat.gguf_pre_tokenizer)
    tokenizer = None if spec is None else _tokenizer(file, spec, model, chat)
    tokens = metadata["tokenizer.ggml.tokens"] if spec else []
    named = {name: metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in _GGUF_TOKENS}
    ends = ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
    stop_ids = [token for end in ends for token in _listed(metadata.get(f"tokenizer.ggml.{end}"))]
    # A GGUF often names one end token, where the folder that it was made from has several.
    stop_ids += map(tokenizer._markup_ids.get, _ENDS_OF_TURNS) if tokenizer else ()
    values = {name: metadata.get(f"general.sampling.{key}") for name, key in _GGUF_SAMPLING.items()}
    _warn_of_unused(file, metadata, _UNUSED_IN_GGUF)
    return _Found(
        place=file,
        chat=chat,
        tokenizer=tokenizer,
        templates=templates,
        named_tokens={
            f"{name}_token": tokens[token]
            for name, token in named.items()
            if isinstance(token, int) and 0 <= token < len(tokens)
        },
        start_ids=[named["bos"]] if adds_bos(metadata) else [],
        end_ids=[named["eos"]] if metadata.get("tokenizer.ggml.add_eos_token") else [],
        stop_ids=stop_ids,
        suppressed_ids=_listed(metadata.get("tokenizer.ggml.suppress_tokens")),
        sampling=_sampling(file, values),
    )


def _has_head(checkpoint: Checkpoint, model: ModelIR) -> bool:
    """transformers saves an embedding model as the decoder alone: an `XModel`, whose tensors'
    names have no prefix. Some such folders still name the whole model's class."""
    names = _listed(checkpoint.settings.get("architectures"))
    is_alone = any(str(name).endswith("Model") for name in names)
    is_alone |= "embed_tokens.weight" in checkpoint.tensors
    is_tied = checkpoint.settings.get("tie_word_embeddings")
    return not is_alone or model.head != model.embedding or bool(is_tied)


def read_assets(checkpoint: Checkpoint, model: ModelIR) -> TextAssets:
    def valid(ids: list[object]) -> list[int]:
        known = range(model.vocabulary_size)
        return [each for each in map(whole, ids) if isinstance(each, int) and each in known]

    found = (_from_gguf if checkpoint.format == "gguf" else _from_folder)(checkpoint, model)
    tokenizer, template, markup = found.tokenizer, None, None
    if tokenizer is not None:
        spellings = [*found.chat.stop_tokens, found.named_tokens.get("eos_token")]
        found.stop_ids += [tokenizer._id_of(spelling) for spelling in spellings if spelling]
        plain = found.templates.get("default", found.templates.get("tool_use"))
        for_tools = found.templates.get("tool_use", plain)
        if plain is not None or found.chat.renderer is not None:
            markup = choose_markup(found.chat, tokenizer, for_tools.text if for_tools else None)
            template = ChatTemplate(plain, for_tools, found.chat, markup, found.named_tokens)
    pooling: Pooling | MoeError
    try:
        pooling = read_pooling(checkpoint)
    except MoeError as error:
        pooling = type(error)(*error.args)
    return TextAssets(
        place=found.place,
        tokenizer=tokenizer,
        template=template,
        markup=markup,
        stop_tokens=frozenset(valid(found.stop_ids)),
        suppressed_tokens=frozenset(valid(found.suppressed_ids)),
        start_tokens=tuple(valid(found.start_ids)),
        end_tokens=tuple(valid(found.end_ids)),
        pooling=pooling,
        has_head=_has_head(checkpoint, model),
        sampling=found.sampling,
        token_limit=model.vocabulary_size if tokenizer is None else tokenizer._token_limit,
    )
