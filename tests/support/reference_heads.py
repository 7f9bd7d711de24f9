"""Draft heads as transformers, `dflash` and `speculators` build, run, train and save them.

`drafts(outputs, ids, count)` gives a head's logits for the last `count` of `ids`, when those before
each are right. `outputs` are the model's hidden states for `ids`. The logits are over the model's
vocabulary, with -inf for the tokens that the head rules out.
"""

import sys
import types
import warnings
from unittest import mock

import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers.modeling_layers import MtpModel

from tests.support import families, tiny

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # Its models import only a type from the module that reads training data, which needs far more.
    sys.modules["speculators.train.data"] = types.SimpleNamespace(BatchType=dict)
    from dflash import model as dflash
    from speculators import SpeculatorsConfig, VerifierConfig, models
    from speculators.losses import resolve_loss_config
    from speculators.proposals.greedy import GreedyTokenProposalConfig

MASK = tiny.VOCABULARY - 1


def hidden_states(target, ids):
    """The input of each layer, and then what the output head gets."""
    with torch.no_grad():
        return target(
            torch.as_tensor(ids).view(-1, len(ids[0])), output_hidden_states=True
        ).hidden_states


def scramble(module):
    """Random values in every parameter, so that no two norms can be swapped unseen."""
    generator = torch.Generator().manual_seed(5)
    for name, values in module.named_parameters():
        if "verifier" not in name and (values.requires_grad or "lm_head" in name):
            noise = torch.randn(values.shape, generator=generator)
            is_norm = "norm" in name
            scale = 0.5 if "base_kernel" in name or "w1" in name else values.shape[-1] ** -0.5
            values.data = 1 + 0.3 * noise if is_norm else scale * noise
    return module


def _layers(target, kind=transformers.Qwen3Config, **changes):
    size = target.config.get_text_config().hidden_size
    settings = {"hidden_size": size, "intermediate_size": 3 * size, "num_hidden_layers": 2}
    settings |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    settings |= {"rope_parameters": {"rope_type": "default", "rope_theta": 3e4}}
    config = kind(**settings | {"vocab_size": tiny.VOCABULARY} | changes)
    config._attn_implementation = "eager"
    return config


def _spread(logits, tokens):
    whole = logits.new_full((len(logits), tiny.VOCABULARY), -torch.inf)
    whole[:, tokens] = logits
    return whole


class DFlash:
    """Given a selector's settings, it is DFlash 2."""

    block = 6

    def __init__(self, target, taps, layers=None, **own):
        own |= {"block_size": self.block, "mask_token_id": MASK, "target_layer_ids": taps}
        count = target.config.get_text_config().num_hidden_layers
        config = _layers(target, dflash_config=own, num_target_layers=count, **layers or {})
        self.has_selector = "selector_rank" in own
        kind = dflash.DFlash2DraftModel if self.has_selector else dflash.DFlashDraftModel
        self.target, self.module = target, kind(config)
        for name, values in self.module.named_parameters():
            if "base_kernel" in name:  # the package leaves it to a checkpoint
                values.data.zero_()[:, 0] = 1

    def save(self, folder):
        self.module.save_pretrained(folder)

    def _hidden(self, outputs, ids, anchor):
        block = torch.full((len(ids), self.block), MASK)
        block[:, 0] = ids[:, anchor]
        tapped = dflash.extract_context_feature(outputs, self.module.target_layer_ids)
        return self.module(
            position_ids=torch.arange(anchor + self.block)[None],
            noise_embedding=self.target.get_input_embeddings()(block),
            target_hidden=tapped[:, :anchor],
        )[:, 1:]

    def drafts(self, outputs, ids, count):
        ids, anchor = torch.tensor([ids]), len(ids) - count - 1
        hidden = self._hidden(outputs, ids, anchor)[:, :count]
        logits = self.module.compute_logits(hidden, self.target.lm_head)
        if not self.has_selector:
            return logits[0]
        rows = []
        for at in range(count):  # at a temperature of 1 it gives its scores, as probabilities
            row = (hidden[:, at : at + 1], logits[:, at : at + 1], ids[:, anchor + at])
            _, tokens, chances = self.module.candidate_selector.select(*row, 1)
            rows.append(_spread(chances[0].log(), tokens[0, 0]))
        return torch.cat(rows)

    def loss(self, outputs, ids):
        """The package only generates, so this is the loss of the paper on its modules."""
        anchor = int(torch.randint(2, ids.shape[1] - self.block, ()))
        hidden, block = self._hidden(outputs, ids, anchor), ids[:, anchor : anchor + self.block]
        scores = [self.module.compute_logits(hidden, self.target.lm_head)]
        if self.has_selector:
            selector = self.module.candidate_selector
            query = selector.predecessor_codebook(block[:, :-1]) * selector.hidden_projection(
                hidden
            )
            scores.append(scores[0] + query @ selector.successor_codebook.weight.T)
        return sum(cross_entropy(each.transpose(1, 2), block[:, 1:]) for each in scores)

    def generate(self, prompt, count):
        """The package's own loop: the tokens, and how many each round gave."""
        with mock.patch.object(dflash, "_cuda_time", return_value=0.0):
            run = dflash.dflash_generate(
                self.module, self.target, torch.tensor([prompt]), count, None, return_stats=True
            )
        return run.output_ids[0].tolist(), run.acceptance_lengths


class _Looped:
    def generate(self, prompt, count):
        """For the references that leave their loop to a server: the tokens, and how many each
        round gives. A draft counts only if those before it are right, so they can be given."""
        ids = list(prompt)
        for _ in range(count + self.block):
            ids.append(int(self.target(torch.tensor([ids])).logits[0, -1].argmax()))
        outputs, rounds, known = hidden_states(self.target, [ids]), [], len(prompt) + 1
        while known < len(prompt) + count:
            end = known + self.block - 1
            drafts = self.drafts([each[:, :end] for each in outputs], ids[:end], self.block - 1)
            right = drafts.argmax(1) == torch.tensor(ids[known:end])
            rounds.append(1 + int(right.cumprod(0).sum()))
            known += rounds[-1]
        return ids[: len(prompt) + count], rounds


class Mtp(_Looped):
    """transformers' own, for GLM."""

    block = 4

    def __init__(self, target):
        target.config.num_mtp_layers = 1
        self.target, self.module = target, MtpModel(target, 1)
        scramble(self.module.layers)  # it leaves its Experts' memory as it finds it

    def save(self, folder):
        """Into the model's folder, under the names of the released checkpoints."""
        prefix = f"model.layers.{self.target.config.num_hidden_layers}."
        own = {
            prefix + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm"): each
            for name, each in self.module.layers[0].state_dict().items()
        }
        arrays = {name: each.numpy() for name, each in own.items()}
        families.edit_tensors(folder, lambda tensors: tensors.update(arrays))

    def _run(self, hidden, ids):
        positions = torch.arange(ids.shape[1])[None]
        return self.module.forward_layer(0, hidden, positions, None, input_ids=ids)

    def drafts(self, outputs, ids, count):
        hidden = outputs[-1][:, : -count - 1]
        for _ in range(count):
            output = self._run(hidden, torch.tensor([ids[1 : hidden.shape[1] + 1]]))
            hidden = torch.cat([hidden, output[:, -1:]], 1)
        return self.target.lm_head(hidden[0, -count:])

    def loss(self, outputs, ids):
        logits = self.target.lm_head(self._run(outputs[-1][:, :-2], ids[:, 1:-1]))
        return cross_entropy(logits.transpose(1, 2), ids[:, 2:])


class _Speculator(_Looped):
    def __init__(self, target, kind, algorithm, tokens, **settings):
        verifier = VerifierConfig(name_or_path=None, architectures=[])
        common = SpeculatorsConfig(
            algorithm=algorithm,
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=verifier,
        )
        config = kind.config_class(
            speculators_config=common, draft_vocab_size=len(tokens), **settings
        )
        self.target = target
        self.module = module = kind(config)
        self.tokens = tokens = torch.as_tensor(tokens)
        kept = torch.isin(torch.arange(tiny.VOCABULARY), tokens)
        module.load_vocab_mappings(kept, tokens - torch.arange(len(tokens)))
        module.embed_tokens.weight.data = target.get_input_embeddings().weight.data.clone()
        for head in (module.lm_head, module.verifier_lm_head):
            head.weight.data = target.lm_head.weight.data[tokens]
        module.verifier_norm = torch.nn.Identity()  # the last of `outputs` has passed the model's

    def save(self, folder):
        self.module.save_pretrained(folder)

    def _inputs(self, outputs, ids, shift):
        """The package takes its sequences packed into one."""
        count, length = ids.shape
        tapped = torch.cat([outputs[layer] for layer in self.taps], -1)
        inputs = {
            "hidden_states": tapped[:, : length - shift],
            "input_ids": ids[:, shift:],
            "verifier_last_hidden_states": outputs[-1][:, shift:],
            "document_ids": torch.arange(count)[:, None].expand(count, length - shift),
            "position_ids": torch.arange(shift, length).expand(count, -1),
            "loss_mask": torch.ones(count, length - shift, dtype=torch.bool),
        }
        packed = {name: values.flatten(0, 1)[None] for name, values in inputs.items()}
        return packed | {"loss_config": resolve_loss_config("kl_div", "eager")}


class Eagle3(_Speculator):
    block = 5

    def __init__(self, target, taps, tokens, layer=transformers.LlamaConfig, **settings):
        count = target.config.get_text_config().num_hidden_layers
        self.taps = taps or [2, count // 2, count - 3]
        settings["transformer_layer_config"] = _layers(target, layer, num_hidden_layers=1)
        settings["eagle_aux_hidden_state_layer_ids"] = taps
        super().__init__(target, models.Eagle3DraftModel, "eagle3", tokens, **settings)

    def drafts(self, outputs, ids, count):
        inputs, steps = self._inputs(outputs, torch.tensor([ids]), 1), []
        hook = self.module.lm_head.register_forward_hook(lambda _, __, rows: steps.append(rows[0]))
        self.module(**inputs | {"verifier_last_hidden_states": None}, ttt_steps=count)
        hook.remove()
        return _spread(torch.stack([step[-count - 1] for step in steps]), self.tokens)

    def loss(self, outputs, ids):
        return self.module(**self._inputs([each[:8] for each in outputs], ids[:8], 1))[1]


class DSpark(_Speculator):
    block = 6

    def __init__(self, target, taps, tokens, **settings):
        self.taps = taps
        settings |= {"aux_hidden_state_layer_ids": taps, "mask_token_id": MASK, "markov_rank": 32}
        settings |= {"transformer_layer_config": _layers(target), "block_size": self.block}
        super().__init__(target, models.DSparkDraftModel, "dspark", tokens, **settings)
        self.chances = None

    def _inputs(self, outputs, ids):
        return super()._inputs(outputs, ids, 0) | {
            "tv_loss_fn": resolve_loss_config("tv", "eager")["tv"][0]
        }

    def drafts(self, outputs, ids, count):
        anchor, first = len(ids) - count - 1, int(not self.module.config.sample_from_anchor)
        # It takes an anchor only where a whole block follows.
        padded = [torch.nn.functional.pad(each, (0, 0, 0, self.block)) for each in outputs]
        inputs = self._inputs(padded, torch.tensor([ids + [0] * self.block]))
        inputs["loss_mask"] = torch.arange(len(ids) + self.block)[None] == anchor
        with mock.patch("speculators.models.dspark.core.compute_metrics") as judge:
            judge.return_value = (0, {})
            self.module(**inputs, max_anchors=1)
        logits, _, confidence = judge.call_args.args[:3]
        self.chances = confidence[0, first : first + count].sigmoid()
        return _spread(logits[0, first : first + count], self.tokens)

    def loss(self, outputs, ids):
        return self.module(**self._inputs([each[:8] for each in outputs], ids[:8]), max_anchors=48)[
            1
        ]
