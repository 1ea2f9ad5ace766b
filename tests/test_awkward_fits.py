"""Ordinary but awkward data must fit, and units must not matter."""

import numpy as np
import pytest

import pmjoint as pj
from tests.cases import PBC, SHARED, pbc_data, pbc_spec

VISITS, SUBJECTS = pj.datasets.pbc()
LINK = pj.SharedEffects("log_bili")


def table(spec, data):
    fit = pj.sample(
        pj.build_model(spec, data), random_seed=1, progressbar=False, log_likelihood=False
    )
    result = pj.summary(fit)
    assert np.isfinite(result[["mean", "sd", "ess_bulk", "r_hat"]]).all(axis=None)
    return result


def test_the_posterior_is_the_same_in_any_units(fits):
    subjects = pj.datasets.mask_causes(
        SUBJECTS, 0.25, cause="status", censored="alive", random_seed=1
    )
    visits = VISITS.assign(
        year=VISITS["year"] * 365.25, log_bili=10_000 + VISITS["log_bili"] * 1e-4
    )
    subjects = subjects.assign(years=subjects["years"] * 365.25, age=1_000 + subjects["age"] * 12)
    rescaled, original = (
        table(SHARED, pj.JointData(visits, subjects, **PBC, unknown="unknown")),
        pj.summary(fits("masked")),
    )
    factors = {
        "log_bili_coef[year]": 1e-4 / 365.25, "log_bili_sigma": 1e-4, "death_coef[age]": 1 / 12,
        "death_association[log_bili: year]": 365.25e4, "transplant_association_star[log_bili: year]": 1,
        "effect_sd[log_bili: Intercept]": 1e-4,
    }  # fmt: skip
    rates = zip(
        *(t.filter(like="baseline", axis=0).index for t in (rescaled, original)), strict=True
    )
    for new, old, factor in [
        *((n, n, f) for n, f in factors.items()),
        *((*pair, 1 / 365.25) for pair in rates),
    ]:
        assert rescaled.at[new, "mean"] / factor == pytest.approx(
            original.at[old, "mean"], abs=0.15 * original.at[old, "sd"]
        )


def test_powers_of_age_fit_like_their_centred_forms(pbc):
    def age_effect(formula):
        spec = pj.JointSpec(
            [], [pj.Hazard(cause, pj.Exponential(), formula) for cause in pbc.causes]
        )
        fit = pj.sample(
            pj.build_model(spec, pbc), random_seed=1, progressbar=False, log_likelihood=False
        )
        profiles = {"age": [40, 50, 65]}
        return pj.population_incidence(fit, profiles, times=[5], draws=2_000).mean(
            ["chain", "draw"]
        )

    np.testing.assert_allclose(
        age_effect("age + I(age**2) + I(age**3)"), age_effect("poly(age, 3)"), atol=0.01
    )


def test_sparse_visits_and_tied_times_fit():
    visits = VISITS[(VISITS["id"] > 40) & ((VISITS["id"] > 120) | (VISITS["year"] == 0))].copy()
    visits.loc[visits.index[::7], "log_bili"] = np.nan
    visits.loc[visits["year"] == 0, "year"] = -0.1
    subjects = SUBJECTS.assign(years=np.ceil(SUBJECTS["years"] / 3) * 3)
    data = pj.JointData(visits.iloc[np.r_[: len(visits), 5, 200]], subjects, **PBC)
    spec = pbc_spec(pj.Piecewise(10), LINK).with_hazard(
        "death", baseline=pj.Piecewise(cuts=[3, 3, 6])
    )
    with pytest.warns(pj.DataWarning, match="'transplant' uses 3 pieces, not 10"):
        result = table(spec, data)
    assert result.filter(like="death_baseline", axis=0).index.str[15:-1].tolist() == [
        "0 to 3",
        "3 to 6",
        "6 to inf",
    ]
    assert result.at["death_association[log_bili: Intercept]", "lower"] > 0


def test_more_pieces_than_events_and_no_early_events_give_a_sensible_fit(pbc):
    spec = SHARED.survival_only().with_hazard("transplant", baseline=pj.Piecewise(60))
    with pytest.warns(pj.DataWarning, match=r"uses 2\d pieces, not 60"):
        result = table(spec.with_hazard("death", baseline=pj.Piecewise(cuts=[0.05, 5])), pbc)
    assert result.at["transplant_coef[age]", "mean"] == pytest.approx(-0.09, abs=0.03)
    assert result.at["death_baseline[0 to 0.05]", "mean"] < 0.1


@pytest.mark.parametrize(
    "spec",
    [
        SHARED.with_marker("log_bili", trajectory=pj.Intercept()),
        SHARED.replace(covariance=pj.Diagonal()),
    ],
)
def test_a_lone_intercept_or_a_diagonal_covariance_has_no_undefined_diagnostics(pbc, spec):
    assert not table(spec, pbc).index.str.contains("corr").any()


def test_nine_in_ten_causes_unknown_only_widens_the_intervals(fits):
    spec = pbc_spec(pj.Exponential(), LINK)
    spec = spec.replace(hazards=[hazard.replace(covariates="age") for hazard in spec.hazards])
    result, usual = table(spec, pbc_data(0.9)), pj.summary(fits("masked"))
    assert result.at["transplant_coef[age]", "sd"] > 1.5 * usual.at["transplant_coef[age]", "sd"]


def test_a_level_with_no_events_is_finite_and_named():
    subjects = SUBJECTS.assign(
        site=np.where(
            (SUBJECTS["id"] % 5 == 0) & (SUBJECTS["status"] != "transplant"), "remote", "main"
        )
    )
    spec = SHARED.survival_only().with_hazard("transplant", covariates="site")
    with pytest.warns(pj.DataWarning, match="site = remote.*'transplant'.*prior decides"):
        result = table(spec, pj.JointData(None, subjects, **PBC))
    assert -10 < result.at["transplant_coef[site[remote]]", "mean"] < -2
