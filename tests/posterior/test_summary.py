import arviz as az
import numpy as np
import pytest

import pmjoint as pj
from tests.cases import PBC
from tests.fabricate import fit_at


def test_rows_match_arviz_and_ratios_are_for_hazards_only(fits):
    fit = fits("masked")
    table, draws = pj.summary(fit), fit.posterior["death_coef"].sel(death_coef_term="age")
    row = table.loc["death_coef[age]"]
    assert row["mean"] == pytest.approx(float(draws.mean()))
    assert row[["lower", "upper"]].tolist() == pytest.approx(az.hdi(draws, prob=0.95).to_numpy())
    assert row["ess_bulk"] == pytest.approx(float(az.ess(draws)))
    assert row["hr"] == pytest.approx(np.exp(row["mean"]))
    assert table["hr"].notna().sum() == 12
    assert table.drop(columns=["hr", "hr_lower", "hr_upper"]).notna().all(axis=None)


def test_alpha_star_is_gamma_transposed_times_alpha(fits):
    posterior = fits("masked").posterior
    factor = np.zeros((4, posterior.sizes["draw"], 2, 2))
    factor[..., *np.tril_indices(2)] = posterior["effect_chol"]
    expected = np.einsum("cdij,cdi->cdj", factor, posterior["death_association"])
    np.testing.assert_allclose(posterior["death_association_star"], expected)


def test_contrasts_are_differences_of_draws(fits):
    fit = fits("masked")
    difference = (
        fit.posterior["death_coef"].to_numpy()[..., 1]
        - fit.posterior["transplant_coef"].to_numpy()[..., 1]
    )
    row = pj.contrast(fit, "death", "Transplant").loc["coef[age]"]
    assert (row["mean"], row["sd"]) == pytest.approx((difference.mean(), difference.std(ddof=1)))
    assert row["p_positive"] == (difference > 0).mean()
    with pytest.raises(pj.SpecError, match="'transplant', 'death'"):
        pj.contrast(fit, "death", "stroke")


def test_tables_show_the_users_labels_and_they_survive_a_file(tmp_path):
    subjects = pj.datasets.pbc()[1]
    subjects["status"] = (
        subjects["status"].astype(str).replace({"death": "CV/stroke", "transplant": "CV stroke"})
    )
    spec = pj.JointSpec(
        [], [pj.Hazard(c, pj.Exponential(), "age") for c in ("CV/stroke", "CV stroke")]
    )
    truth = {
        "CV_stroke_coef": 0.01,
        "CV_stroke_baseline": 0.1,
        "CV_stroke_2_coef": 0.02,
        "CV_stroke_2_baseline": 0.2,
    }
    pj.save(fit_at(spec, pj.JointData(None, subjects, **PBC), truth), tmp_path / "fit.nc")
    table = pj.summary(pj.load(tmp_path / "fit.nc"), baseline_at="zero")
    assert table["mean"].to_dict() == pytest.approx({
        "CV/stroke_coef[age]": 0.01, "CV/stroke_baseline[rate]": 0.1,
        "CV stroke_coef[age]": 0.02, "CV stroke_baseline[rate]": 0.2,
    })  # fmt: skip


def test_a_fit_with_reordered_terms_is_refused(fits):
    fit = fits("masked")
    fit["posterior"] = fit.posterior.to_dataset().isel(death_coef_term=[1, 0])
    with pytest.raises(pj.FitError, match="reordered"):
        pj.predict_survival(fit, landmark=1, times=2)


def test_power_scaling_flags_a_prior_at_odds_with_the_data(pbc):
    def diagnosis(priors):
        hazards = [pj.Hazard(cause, pj.Exponential(), "age", priors=priors) for cause in pbc.causes]
        fit = pj.sample(
            pj.build_model(pj.JointSpec([], hazards), pbc), random_seed=1, progressbar=False
        )
        return pj.power_scaling(fit).at["death_coef[age]", "diagnosis"]

    assert diagnosis({}) == ""
    assert diagnosis({"coef": pj.Prior("Normal", mu=-0.02, sigma=0.01)}) == "prior-data conflict"
