"""What a PyMC user tries first, on PBC."""

import warnings

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint.model.graphs import PYTHON
from tests.cases import FITS, SHARED, pbc_data

UNCOMPILED = {"compile_kwargs": {"mode": PYTHON}}
QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}


@pytest.fixture(scope="module")
def model():
    return pj.build_model(*FITS["masked"]())


@pytest.fixture
def few(fits):
    return pj.add_effects(fits("masked").isel(draw=slice(10), missing_dims="ignore"), random_seed=1)


def test_the_graph_shows_what_each_variable_depends_on(model):
    source = pm.model_to_graphviz(model).source
    edges = {tuple(line.strip().split(" -> ")) for line in source.splitlines() if " -> " in line}
    assert {parent for parent, child in edges if child == "log_bili"} == {
        "effects", "log_bili_coef", "log_bili_sigma",
    }  # fmt: skip
    kinds = "coef", "association", "baseline"
    parents = {f"{cause}_{kind}" for cause in ("death", "transplant") for kind in kinds}
    assert {parent for parent, child in edges if child == "survival"} == {*parents, "effects"}
    assert "log_bili_sigma ~ HalfNormal(0, 2.78)" in model.str_repr()
    assert "_raw" not in model.str_repr() and "Priors of the hazard" in model._repr_html_()


def test_every_variable_has_a_finite_density_at_the_initial_point(model):
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        logps = model.point_logps()
    assert {"effects", "log_bili", "survival"} < set(logps) and np.isfinite(
        list(logps.values())
    ).all()


def test_prior_predictive_draws_have_the_stated_prior_and_labels(model):
    prior = pm.sample_prior_predictive(200, model, random_seed=1, **UNCOMPILED)
    sigma = prior.prior["log_bili_sigma"].to_numpy().ravel()
    assert stats.kstest(sigma, stats.halfnorm(0, 2.78).cdf).pvalue > 0.001
    drawn = prior.prior_predictive["survival"]
    assert drawn["outcome"].to_numpy().tolist() == ["(time)", "transplant", "death"]
    assert drawn.sel(outcome="(time)").max() <= pbc_data().exit.max()


def test_a_prior_predictive_check_is_one_call_and_a_plot(model, fits, scratch):
    prior, posterior = (pj.check_incidence(source, draws=60) for source in (model, fits("masked")))
    np.testing.assert_array_equal(prior["observed"], posterior["observed"])
    widths = [(check["upper"] - check["lower"]).isel(time=-1) for check in (prior, posterior)]
    assert (widths[0] > 0.7).all() and (widths[1] < 0.3).all()
    assert len(pj.plots.incidence_check(prior)) == 2
    assert pj.plots.marker_check(pj.check_marker(model, draws=20)).get_ylabel() == "log_bili"


def test_posterior_predictive_draws_follow_the_fitted_subjects_only_with_their_effects(model, few):
    def correlation(fit):
        drawn = pm.sample_posterior_predictive(
            fit, model, random_seed=1, progressbar=False, **UNCOMPILED
        ).posterior_predictive
        events = drawn["survival"].isel(outcome=[1, 2]).sum(["subject", "outcome"])
        assert float(events.mean()) == pytest.approx(169, abs=12)
        mean = drawn["log_bili"].mean(["chain", "draw"])
        return np.corrcoef(mean, fit.observed_data["log_bili"])[0, 1]

    without = few.copy()
    without["posterior"] = few.posterior.to_dataset().drop_vars("effects")
    assert correlation(few) > 0.9 and correlation(without) < 0.3


def test_pymcs_pointwise_log_likelihood_is_the_conditional_score(model, few, fits):
    options = {"model": model, "progressbar": False, "extend_inferencedata": False, **UNCOMPILED}
    with pytest.raises(KeyError, match=r"pmjoint\.add_effects"):
        pm.compute_log_likelihood(fits("masked"), **options)
    found = pm.compute_log_likelihood(few, **options)
    assert found["log_bili"].dims[2:] == ("log_bili_visit",) and found["survival"].dims[2:] == (
        "subject",
    )
    ours = fits("masked").log_likelihood_conditional["survival"].mean(["chain", "draw"])
    theirs = found["survival"].mean(["chain", "draw"])
    assert float(theirs.sum()) == pytest.approx(float(ours.sum()), abs=4)
    assert np.corrcoef(ours, theirs)[0, 1] > 0.995
    # That group is not the sequential score, so pmjoint's criteria do not take it for one.
    few["log_likelihood"] = found
    with pytest.raises(pj.FitError, match="no sequential log-likelihood"):
        pj.loo(few)


def test_arviz_reads_the_whole_fit_with_no_blank_rows_or_warnings(fits, scratch):
    fit = fits("value")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Dataset.to_array", FutureWarning)  # from inside ArviZ
        table = az.summary(fit, round_to="none")
        az.plot_trace_dist(fit)
        az.plot_forest(fit)
        az.plot_pair(fit, var_names=["event_association", "event_coef", "effect_sd"])
    plt.close("all")
    assert table.notna().all(axis=None) and not table.index.str.contains("raw|pooled").any()
    assert table.at["event_association[value(log_bili)]", "mean"] == pytest.approx(1.32, abs=0.03)


def test_arvizs_sensitivity_table_is_refused_for_want_of_a_prior_group(fits):
    with pytest.raises(TypeError, match="log prior not found"):
        az.psense_summary(fits("value"))


def test_data_cannot_be_swapped(model):
    with pytest.raises(TypeError, match="SharedVariable"):
        pm.set_data({"pmjoint_covariates": np.zeros((312, 2))}, model=model)
    other = pm.observe(model, {"log_bili": np.zeros(len(model.coords["log_bili_visit"]))})
    with pytest.raises(pj.FitError, match="data of 'log_bili' were changed"):
        pj.sample(other)


def test_a_copy_gives_the_same_draws(model, fits):
    fit = pj.sample(model.copy(), log_likelihood=False, **QUIET)
    np.testing.assert_array_equal(
        fit.posterior["death_coef"], fits("masked").posterior["death_coef"]
    )


def test_holding_the_associations_at_zero_gives_the_model_without_them(model, fits, tmp_path):
    zero = {f"{cause}_association": np.zeros(2) for cause in ("death", "transplant")}
    fit, null = pj.sample(pm.do(model, zero), **QUIET), fits("masked_null")
    assert fit.posterior.attrs["route"] == "kernel" and "death_association" not in fit.posterior
    found, wanted = pj.summary(fit), pj.summary(null)
    assert ((found["mean"][wanted.index] - wanted["mean"]).abs() < 0.15 * wanted["sd"]).all()
    assert (found.filter(like="association", axis=0)["mean"] == 0).all()
    assert pj.dic(fit)["dic"] == pytest.approx(pj.dic(null)["dic"], abs=1.5)
    assert "is held at [0. 0.]" in repr(pj.describe(fit))
    assert "α* of" not in repr(pj.describe(fit)) and len(pj.power_scaling(fit))

    pj.save(fit, tmp_path / "fit.nc", patient_data=False)
    visits, subjects = (table.query("id < 6") for table in pj.datasets.pbc())
    risks = [
        pj.predict_incidence(f, visits, subjects, landmark=1, times=6, average=True)
        for f in (pj.load(tmp_path / "fit.nc"), null)
    ]
    np.testing.assert_allclose(*risks, atol=0.01)


def test_holding_a_parameter_that_the_likelihood_does_not_read_is_refused():
    prior = pj.SharedEffects("log_bili", priors={"coef": pj.Prior("Normal", sigma=10)})
    model = pj.build_model(SHARED.with_hazard("death", association=prior), pbc_data())
    with pytest.raises(pj.FitError, match="'death_association_star' is held at a value, but"):
        pj.sample(pm.do(model, {"death_association_star": np.zeros(2)}))


def test_pymcs_own_sampler_gives_the_same_posterior(fits):
    model = pj.build_model(*FITS["masked"]())
    # The mean curve mixes slowly here, and its Monte Carlo error means nothing in a shorter run.
    fit = pm.sample(1_500, tune=400, chains=2, cores=1, model=model, random_seed=1, quiet=True)
    assert not fit.sample_stats["diverging"].any()
    found, usual = pj.summary(fit), pj.summary(fits("masked"))
    error = np.sqrt(found["sd"] ** 2 / found["ess_bulk"] + usual["sd"] ** 2 / usual["ess_bulk"])
    assert set(found.index) == set(usual.index)
    assert ((found["mean"] - usual["mean"]).abs() / error).max() < 4
    scored = pj.add_log_likelihood(fit, random_seed=1)
    assert pj.dic(scored)["dic"] == pytest.approx(pj.dic(fits("masked"))["dic"], abs=6)


def test_find_map_gives_a_rates_maximum():
    data, hazard = pbc_data(one_event=True), pj.Hazard("event", pj.Exponential())
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        found = pm.find_MAP(
            model=pj.build_model(pj.JointSpec([], [hazard]), data), progressbar=False
        )
    assert found["event_baseline"] == pytest.approx(169 / data.exit.sum(), rel=1e-3)
