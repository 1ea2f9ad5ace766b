"""The vectorised leave-one-out is ArviZ's: its numbers, its objects, its warnings and its errors."""

import dataclasses
import warnings

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmjoint as pj
from pmjoint.posterior.leave_one_out import leave_one_out


def tree_of(chains, draws, spread=0.3):
    """Twelve subjects, of whom the sixth has that ``spread``."""
    rng = np.random.default_rng(1)
    values = -0.3 * rng.standard_exponential((chains, draws, 12))
    values[..., 5] *= spread / 0.3
    values[:, 1::7] = values[:, :-1:7]  # NUTS repeats some draws
    coords = {"chain": range(chains), "draw": range(draws), "subject": list("abcdefghijkl")}
    group = xr.Dataset({"survival": (list(coords), values)}, coords)
    posterior = group.isel(subject=[0, 1]).rename(survival="rate", subject="term")
    return xr.DataTree.from_dict({"posterior": posterior, "log_likelihood": group})


def assert_same_as_arviz(tree, **options):
    """Returns the warnings' texts."""
    results, texts = [], []
    for compute in leave_one_out, az.loo:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results.append(compute(tree, **options))
        texts.append([str(w.message) for w in caught if w.category is UserWarning])
    ours, theirs = results
    assert texts[0] == texts[1]
    assert type(ours) is type(theirs)
    assert str(ours) == str(theirs)
    for field in dataclasses.fields(theirs):
        found, expected = getattr(ours, field.name), getattr(theirs, field.name)
        if isinstance(expected, xr.DataArray):
            xr.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-10)
        elif isinstance(expected, float):
            assert found == pytest.approx(expected, rel=1e-10)
        else:
            assert found == expected
    return texts[0]


@pytest.mark.parametrize("shape", [(4, 100), (1, 1_000), (2, 15)])
@pytest.mark.parametrize("options", [{}, {"pointwise": False}, {"pointwise": True, "reff": 0.6}])
def test_the_result_is_arvizs(monkeypatch, shape, options):
    monkeypatch.setattr("pmjoint.posterior.leave_one_out._NUMBERS_AT_ONCE", 2_000)
    assert_same_as_arviz(tree_of(*shape), **options)


@pytest.mark.parametrize("spread", [2, 2_000])
def test_one_influential_subject_brings_arvizs_warning(spread):
    tree = tree_of(4, 100, spread)
    texts = assert_same_as_arviz(tree, pointwise=True)
    # Weights that underflow are ties, and have no k.
    assert len(texts) == (spread == 2)


def test_a_tail_of_ties_is_left_unsmoothed():
    tree = tree_of(4, 100)
    tree["log_likelihood/survival"][..., 3] = np.where(np.arange(100) < 2, -2.0, -1.0)
    assert_same_as_arviz(tree, pointwise=True)
    assert np.isnan(leave_one_out(tree, pointwise=True).pareto_k[3])


def test_what_arviz_cannot_smooth_is_refused_in_its_words():
    with pytest.raises(ValueError, match="at least 5"):
        leave_one_out(tree_of(2, 8))
    with pytest.raises(ValueError, match="All tail values are the same"):
        leave_one_out(tree_of(4, 100, spread=0))


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # of so few draws
def test_compare_and_other_keywords_give_arvizs_answers(fits):
    scored = {
        name: fits(name).isel(draw=slice(50), missing_dims="ignore")
        for name in ("masked", "masked_null")
    }
    expected = az.compare(scored, round_to="none")
    pd.testing.assert_frame_equal(pj.compare(scored), expected, rtol=1e-8, atol=1e-8)
    fit = scored["masked_null"]
    jacobian = xr.ones_like(fit["log_likelihood/survival"][0, 0].drop_vars(["chain", "draw"]))
    moved = pj.loo(fit, log_jacobian=jacobian).elpd
    assert moved == pytest.approx(expected.at["masked_null", "elpd"] + 312)
