"""The tiny models in transformers, for tests with the marker `reference`.

Each function imports torch and transformers itself, so that any test file can import this one.
"""

import copy

from tests.support import families, tiny

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def _kind(config):
    import transformers

    transformers.logging.disable_progress_bar()
    has_vision = "text_config" in config.sub_configs
    return (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )


def load(model):
    """A `tiny.Model` in transformers, which must find exactly the tensors that it expects."""
    import torch
    import transformers

    settings = copy.deepcopy(model.config)
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    tensors = {name: torch.from_numpy(values) for name, values in model.tensors.items()}
    loaded, report = (
        _kind(config)
        ._model_mapping[type(config)]
        .from_pretrained(None, config=config, state_dict=tensors, output_loading_info=True, **EAGER)
    )
    missing = [name for name in report["missing_keys"] if ".visual." not in name]
    assert (missing, list(report["unexpected_keys"])) == ([], [])
    return loaded.requires_grad_(False)


def logits(model, ids):
    """Of a `tiny.Model`, or of a model of transformers."""
    import torch

    model = load(model) if isinstance(model, tiny.Model) else model
    return model(torch.tensor([ids]), use_cache=False).logits[0].float().numpy()


def hidden_states(model, ids):
    import torch

    model = load(model) if isinstance(model, tiny.Model) else model
    return model.model(torch.tensor([ids])).last_hidden_state[0].numpy()


def routes(model, ids):
    """The Experts that each layer of a Granite chooses for each token."""
    loaded, chosen = load(model), []

    def note(mixture, inputs):
        scores = inputs[0][0] @ mixture.router.weight.T
        chosen.append(scores.topk(model.config["num_experts_per_tok"]).indices.numpy())

    for layer in loaded.model.layers:
        layer.block_sparse_moe.register_forward_pre_hook(note)
    logits(loaded, ids)
    return chosen


def build(family, *, text_only=False, **changes):
    """A random model whose tensors transformers itself chooses, so any setting may change."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **families.settings_of(family, **changes))
    config = config.text_config if text_only else config
    torch.manual_seed(0)
    model = _kind(config).from_config(config, **EAGER).eval().requires_grad_(False)
    for name, values in model.named_parameters():
        values.normal_(*tiny.usual_spread(name, values.shape))
    for name, values in model.state_dict().items():
        if name.endswith("tid2eid"):
            experts = config.n_routed_experts
            values.copy_(torch.rand(len(values), experts).argsort()[:, : values.shape[1]])
        elif spread := families.unusual_spread(family, name, values.shape):
            values.normal_(*spread)
    return model


def save(model, folder, **options):
    """As `save_pretrained` writes a model of transformers."""
    model.save_pretrained(folder, **options)
    tiny.write_tokenizer(folder)
    return folder


def tokenizer(folder):
    import transformers

    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def template(source):
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)
