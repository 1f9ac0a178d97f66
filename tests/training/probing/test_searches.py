from contextlib import closing

import numpy as np
import pytest

from pictures import DATA
from steadygaze import Classifier
from steadygaze.bundles.bundle import Bundle
from steadygaze_training.probing.trials import PLAIN, SEARCHES, Goal, Service
from tiny import stripes

TOY = DATA / "format-1"
READING_LABELS = ("HopSkipJump", "RayS")


def goals(share, count, drawn=12):
    """Stripes, blended with that share of another class's."""
    pixels, classes = stripes(drawn, seed=4)
    others = np.roll(pixels, 1, 0)
    blends = ((1 - share) * pixels + share * others).round().astype(np.uint8)
    with Classifier(TOY) as classifier:
        right = np.array([one.class_index for one in classifier.classify_many(blends)]) == classes
    return [Goal(blends[at], classes[at], others[at]) for at in np.flatnonzero(right)[:count]]


@pytest.fixture(scope="module")
def service():
    # At this rate the flag alone stops little, so that what the memory stops shows.
    with closing(Service(Bundle.open(TOY), "cpu", 0.01)) as running:
        yield running


@pytest.mark.parametrize("name", PLAIN)
def test_each_plain_search_wins_without_the_memory_and_not_with_it(service, name):
    chosen, requests = (goals(0, 6), 250) if name in READING_LABELS else (goals(0.45, 4, 24), 100)
    assert service.search(name, chosen, levels=8, requests=requests, seed=0).any(axis=1).tolist() == [True, False]


def test_no_search_wins_without_a_budget(service):
    chosen = goals(0, 2)
    assert not any(service.search(name, chosen, levels=0, requests=12, seed=0).any() for name in SEARCHES)
