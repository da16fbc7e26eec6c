"""A seeded slice of the conformance cases. `make coverage` runs them all."""

import random
from fnmatch import fnmatchcase

import pytest
from conformance import catalogue, operators
from support import needs_libtpu

pytestmark = pytest.mark.tiny

SHARES = {
    "float32": 0.2,
    "gradients": 0.07,
    "errors": 0.5,
    "optimizer": 0.2,
    "module": 0.1,
    "v6e": 0.01,
    "v5e": 0.02,
}
OTHERS_SHARE = 0.015


def chosen():
    for name in catalogue.CASES:
        check = name.split("/")[1]
        if random.Random(name).random() < SHARES.get(check, OTHERS_SHARE):
            yield pytest.param(name, id=name, marks=[needs_libtpu] if check in operators.TARGETS else [])


@pytest.mark.parametrize("name", list(chosen()))
def test_case(name):
    result = catalogue.run(name, catalogue.most_samples(name) if catalogue.known_failure(name) else 2)
    assert catalogue.is_expected(result), f"{result.outcome}: {result.detail}"


def test_every_known_failure_names_a_case():
    patterns = [pattern for failure in catalogue.KNOWN_FAILURES for pattern in failure["cases"]]
    assert [each for each in patterns if not any(fnmatchcase(name, each) for name in catalogue.CASES)] == []
