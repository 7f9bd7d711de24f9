"""Heads that have learned something, whose drafts must be accepted as often as the reference's.

A wrong convention changes no reply, and random weights hide it if the test shares it. Here the
reference code trains each head and says how it is to be run.
"""

import numpy as np
import pytest

import moe_sdk
from moe_sdk.drafting import HeadDrafter
from tests.support import heads, reference, tiny
from tests.support.sessions import raw_session

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.trained,
    pytest.mark.reference,
    pytest.mark.timeout(600),
]
pytestmark += [pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")]

SYMBOLS = heads.DRAFT_TOKENS[10:22]
# No two pairs lead to the same pair, so a reply does not fall into a short loop.
NEXT = np.random.default_rng(0).random((len(SYMBOLS),) * 2).argsort(axis=0)
STEPS = {"mtp": 150, "eagle3": 150, "dflash": 400, "dflash2": 400, "dspark": 300}
PROMPT, REPLY, LAYERS = 6, 30, 5


def sentences(rng, count, length=32):
    """Each symbol follows from the two before it, but one in twenty is chance."""
    rows = rng.integers(len(SYMBOLS), size=(count, length))
    for at in range(2, length):
        ruled = NEXT[rows[:, at - 2], rows[:, at - 1]]
        rows[:, at] = np.where(rng.random(count) < 0.05, rows[:, at], ruled)
    return SYMBOLS[rows]


def train(module, loss_of, steps):
    import torch

    torch.manual_seed(0)
    rng, learned = np.random.default_rng(1), [p for p in module.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(learned, 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(torch.tensor(sentences(rng, 16))).backward()
        torch.nn.utils.clip_grad_norm_(learned, 1)
        optimizer.step()
        schedule.step()
    return module.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def target():
    import torch

    torch.manual_seed(0)
    model = reference.build("glm4_moe", num_hidden_layers=LAYERS, first_k_dense_replace=LAYERS - 1)
    model = type(model)(model.config).requires_grad_(True)
    return train(model, lambda ids: model(ids, labels=ids).loss, 300)


def new_head(kind, target):
    from tests.support import reference_heads

    return {
        "mtp": lambda: reference_heads.Mtp(target),
        "dflash": lambda: reference_heads.DFlash(target, [1, 3]),
        "dflash2": lambda: reference_heads.DFlash(target, [1, 3], **heads.DFLASH_2),
        "dspark": lambda: reference_heads.DSpark(target, [2, 4], heads.DRAFT_TOKENS),
        "eagle3": lambda: reference_heads.Eagle3(target, [1, 2, 4], heads.DRAFT_TOKENS),
    }[kind]()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", STEPS)
async def test_acceptance_is_that_of_the_references_loop(kind, target, tmp_path, record_property):
    import torch

    from tests.support.reference_heads import hidden_states

    torch.manual_seed(0)
    head = new_head(kind, target)
    train(head.module, lambda ids: head.loss(hidden_states(target, ids), ids), STEPS[kind])
    target.save_pretrained(tmp_path)
    tiny.write_tokenizer(tmp_path)
    head.save(place := tmp_path if kind == "mtp" else tmp_path / "head")

    length, greedy = head.block - 1, moe_sdk.Sampling(temperature=0)
    ours, theirs = [], []
    async with moe_sdk.load(tmp_path, draft_head=place, kv_dtype="f32") as model:
        for prompt in sentences(np.random.default_rng(2), 12, PROMPT).tolist():
            ids, rounds = head.generate(prompt, REPLY)
            session, steps = raw_session(model, prompt, greedy), []
            await session.generate(
                max_tokens=REPLY,
                drafter=HeadDrafter(model, min_confidence=0),
                draft_length=length,
                on_verify=steps.append,
            )
            assert list(session.tokens) == ids
            # The two cut their last drafts to the end of the reply in different ways.
            whole = int((np.cumsum(rounds) < REPLY - head.block).sum())
            theirs += [count - 1 for count in rounds[:whole]]
            ours += [step.accepted for step in steps[:whole]]
    record_property("accepted", f"{np.mean(ours):.2f} of {length}, in {len(ours)} rounds")
    assert ours == theirs
    assert np.mean(ours) > 0.5  # chance gives 0.1
