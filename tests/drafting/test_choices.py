"""What the lookups propose and which lengths are chosen, with no model."""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_sdk._generation.draft_length import Tuner
from moe_sdk.drafting import NGramDrafter, PredictionDrafter


def proposal(drafter, tokens, limit=3):
    return anyio.run(drafter.propose, tokens, limit)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([], []),
        ([1, 2, 3], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1]),  # the latest
        ([0, 1, 2, 7, 1, 2, 8, 0, 1, 2], [7, 1, 2]),  # but the longest before that
        ([5, 5, 5], [5, 5, 5]),
    ],
)
def test_ngrams(tokens, expected):
    assert proposal(NGramDrafter(), tokens) == expected


@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), max_size=12))
def test_ngrams_match_whole_ids_only(tokens):
    pairs = [at for at in range(len(tokens) - 2) if tokens[at : at + 2] == tokens[-2:]]
    proposed = proposal(NGramDrafter(), tokens, 1)
    assert bool(proposed) == bool(pairs)
    assert set(proposed) <= {tokens[at + 2] for at in pairs}


def test_a_prediction_finds_its_place_again():
    drafter, tokens = PredictionDrafter([1, 2, 3, 4, 5, 1, 2, 6, 7, 8, 9, 10, 11, 12]), [7, 8]
    for written, expected in (
        ([], [1, 2, 3]),  # whatever the prompt ends with
        ([1, 2], [3, 4, 5]),
        ([50], [3, 4, 5]),  # an insertion
        ([3], [4, 5, 1]),
        ([51, 1, 2], [6, 7, 8]),  # the next of two places
        ([9, 10], [11, 12]),  # a deletion
        ([3, 4], [5, 1, 2]),  # a move
    ):
        tokens += written
        assert proposal(drafter, tokens) == expected
    assert proposal(drafter, [0]) == [1, 2, 3]  # another reply


def settled(*, accepts, cost, drafter_cost=0):
    tuner = Tuner()
    for _ in range(40):
        tuner.on_plain_step(1)
        length = tuner.length or 4
        tuner.on_proposal(length, drafter_cost * length)
        if tuner.length:
            tuner.on_step(length, 1 + cost * length)
        tuner.on_outcome(length, min(accepts, length))
    return tuner.length


def test_the_length_follows_acceptance_and_cost():
    assert settled(accepts=99, cost=0.3) == 16
    assert settled(accepts=2, cost=0.3) in (1, 2, 4)
    assert settled(accepts=0, cost=0.01) == 0
    assert settled(accepts=99, cost=1.2) == 0  # as from a slow disk
    assert settled(accepts=99, cost=0.3, drafter_cost=1) == 0


def test_a_first_draft_that_takes_a_prefill_does_not_count():
    tuner = Tuner()
    tuner.on_plain_step(1)
    for seconds in (1000, 0.1, 0.1):
        tuner.on_proposal(4, seconds)
        tuner.on_outcome(4, 4)
        assert tuner.length


@pytest.mark.parametrize(("seconds", "goes_on"), [(0.01, True), (0.5, False)])
def test_a_drafter_that_is_slow_to_propose_nothing_is_dropped(seconds, goes_on):
    tuner = Tuner()
    tuner.on_plain_step(1)
    for _ in range(5):
        tuner.on_proposal(0, seconds)
    assert bool(tuner.length) == goes_on
