"""Factors in interactions are coded at full rank."""

import itertools

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmjoint.data import Coding
from pmjoint.errors import SpecError

CELLS = pd.DataFrame(itertools.product("pq", "uvw", "mn", range(5)), columns=[*"abc", "repeat"])
FRAME = CELLS.assign(**dict(zip("xz", np.random.default_rng(0).normal(size=(2, 60)), strict=True)))
TERMS = st.lists(st.sampled_from("abcxz"), min_size=1, max_size=4, unique=True).map(":".join)


@settings(max_examples=150, deadline=None)
@given(st.lists(TERMS, min_size=1, max_size=5).map(" + ".join))
def test_the_columns_are_independent_and_span_those_of_formulaic(formula):
    ours = np.column_stack([np.ones(len(FRAME)), Coding.learn(formula, FRAME).apply(FRAME)])
    theirs = formulaic.model_matrix(formula, FRAME).to_numpy(float)
    ranks = [np.linalg.matrix_rank(m) for m in (ours, theirs, np.hstack([ours, theirs]))]
    assert ranks == [ours.shape[1]] * 3


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("a:c", "c[n] a[q]:c[m] a[q]:c[n]"),
        ("x + a:c", "x c[n] a[q]:c[m] a[q]:c[n]"),
        ("a:x + c:x", "a[p]:x a[q]:x c[n]:x"),
        # Saved fits have these names.
        ("a / c", "a[q] a[p]:c[n] a[q]:c[n]"),
        ("c + a:c", "c[n] a[q]:c[m] a[q]:c[n]"),
        ("x + a:x", "x a[q]:x"),
        ("a:c:x", "a[p]:c[m]:x a[p]:c[n]:x a[q]:c[m]:x a[q]:c[n]:x"),
    ],
)
def test_each_column_is_what_its_name_says(formula, names):
    coding = Coding.learn(formula, FRAME)
    assert coding.names == tuple(names.split())
    for name, values in zip(coding.names, coding.apply(FRAME).T, strict=True):
        parts = [FRAME[p[0]] == p[2] if "[" in p else FRAME[p] for p in name.split(":")]
        np.testing.assert_array_equal(values, np.prod(parts, axis=0))


def test_a_product_of_very_many_factors_is_refused_at_once():
    frame = pd.DataFrame({f"f{k}": ["a", "b"] for k in range(40)})
    with pytest.raises(SpecError, match="more than 1,000"):
        Coding.learn(":".join(frame), frame)
