from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import pmjoint as pj
from pmjoint.workflows import cross_validation
from tests.accuracy.known import TRUTH, spec, study
from tests.fabricate import fit_at

AT = {"landmark": [1, 2], "horizon": 5, "bootstrap": 50, "random_seed": 3, "progressbar": False}


@pytest.fixture(scope="module")
def data():
    return study(400, 1).data


@pytest.fixture
def trained_on(monkeypatch, data):
    """Swaps the sampler for the true parameters, and records the ids that each fit was given."""
    seen, fit = [], fit_at(spec(), data, TRUTH, draws=20)
    fit["posterior"].attrs |= {
        "max_r_hat": 1,
        "min_ess_bulk": 500,
        "divergences": 0,
        "problems": "",
    }

    def fit_quietly(seed, spec, training, options):
        seen.append(set(training.ids))
        if options.get("break_without") not in (None, *training.ids):
            raise pj.FitError("no luck")
        return fit

    monkeypatch.setattr(cross_validation, "fit_quietly", fit_quietly)
    return seen


def test_real_fits_give_the_same_result_on_an_executor(data):
    options = AT | {"folds": 2, "cores": 1}
    here = pj.cross_validate(spec(), data, **options)
    with ThreadPoolExecutor(1) as executor:
        there = pj.cross_validate(spec(), data, **options, executor=executor)
    pd.testing.assert_frame_equal(here.risks, there.risks)
    pd.testing.assert_frame_equal(here.scores, there.scores)
    assert here.diagnostics["converged"].all()
    assert (here.scores["brier"] < here.scores["brier_null"]).all()


def test_each_subject_is_predicted_once_by_a_fit_that_never_saw_them(data, trained_on):
    result = pj.cross_validate(spec(), data, **AT, folds=3)
    assert trained_on == [set(result.folds.index[result.folds != k]) for k in (1, 2, 3)]
    balance = pd.crosstab(data.outcome, result.folds.to_numpy())
    assert (balance.max(axis=1) - balance.min(axis=1) <= 1).all()
    risks = result.risks.loc[2, 5]
    assert risks.index.tolist() == data.ids[data.exit > 2].tolist()
    for name in "auc", "brier":
        expected = getattr(pj, name)(risks["b"], data, landmark=2, horizon=5, cause="b")[name]
        assert result.scores.loc[(2, 5, "b"), name] == expected.item()


def test_a_failed_fold_leaves_the_others(data, trained_on):
    with pytest.warns(pj.PmjointWarning, match="1 of 3 fits failed"):
        result = pj.cross_validate(spec(), data, **AT, folds=3, break_without=7)
    assert result.failed == {result.folds[7]: "FitError: no luck"}
    kept = (result.folds != result.folds[7]) & (data.exit > 1)
    assert result.scores.loc[(1, 5, "a"), "at_risk"] == kept.sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": 50}, "Nobody is followed"),
        ({"horizon": [3, 4, 5]}, "one horizon for each landmark"),
        ({"folds": 1}, "folds"),
        ({"prob": 2.0}, "prob"),
    ],
)
def test_bad_arguments_fail_before_any_fit(changes, message, data, trained_on):
    with pytest.raises(pj.PmjointError, match=message):
        pj.cross_validate(spec(), data, **AT | changes)
    assert not trained_on
