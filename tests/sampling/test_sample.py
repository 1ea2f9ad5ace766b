import _thread
import signal
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmjoint as pj
from pmjoint.integration import planning
from pmjoint.kernel.plan import BARE
from pmjoint.sampling import memory
from pmjoint.sampling.density import compile_density
from pmjoint.sampling.space import Space
from pmjoint.sampling.target import Target
from tests.cases import FITS, SHARED, pbc_data, pbc_spec

QUIET = {"random_seed": 1, "progressbar": False, "log_likelihood": False}
RATE = pj.JointSpec([], [pj.Hazard("event", pj.Exponential())])


def one_visit_strong_association():
    hazard = pj.Hazard("a", pj.Exponential(), association=pj.SharedEffects("y"))
    spec = pj.JointSpec([pj.Marker("y", pj.Linear())], [hazard])
    truth = {
        "y_coef": [0, 0.2],
        "y_sigma": 0.5,
        "effect_sd": [1, 0.5],
        "a_association": [1.2, 2.0],
        "a_baseline": 0.2,
    }
    visits = np.where(np.arange(300)[:, None] < 200, [0, np.nan, np.nan, np.nan], [0, 0.5, 1, 2])
    return spec, pj.simulate(
        spec, 300, truth, visits=visits, censoring=5, after_exit="keep", random_seed=1
    ).data


def test_the_posterior_of_a_rate_is_its_conjugate_gamma():
    data = pbc_data(one_event=True).subset(np.arange(12))
    spec = RATE.with_hazard("event", priors={"rate": pj.Prior("Gamma", alpha=2, beta=3)})
    draws = pj.sample(pj.build_model(spec, data), 4_000, **QUIET).posterior["event_baseline"]
    exact, levels = (
        stats.gamma(2 + data.is_event.sum(), scale=1 / (3 + data.exit.sum())),
        [0.025, 0.5, 0.975],
    )
    np.testing.assert_allclose(exact.cdf(np.quantile(draws, levels)), levels, atol=0.012)


@pytest.mark.parametrize("case", [one_visit_strong_association, FITS["value"]])
def test_sampled_and_integrated_effects_give_one_posterior(case):
    fits = [
        pj.sample(pj.build_model(*case(), method), **QUIET) for method in ("sampled", "integrated")
    ]
    assert [fit.posterior.attrs["effects"] for fit in fits] == ["sampled", "integrated"]
    a, b = map(pj.summary, fits)
    error = np.sqrt(a["sd"] ** 2 / a["ess_bulk"] + b["sd"] ** 2 / b["ess_bulk"])
    assert ((a["mean"] - b["mean"]).abs() / error).max() < 4
    np.testing.assert_allclose(a["sd"], b["sd"], rtol=0.2)


def test_nodes_that_are_too_coarse_are_noticed_and_replaced(monkeypatch):
    def coarse(*arguments):
        return planning.make_plan(*arguments).at(BARE)

    monkeypatch.setattr("pmjoint.model.likelihood.make_plan", coarse)
    model = pj.build_model(*one_visit_strong_association(), "integrated")
    attrs = pj.sample(model, **QUIET).posterior.attrs
    assert attrs["runs"] > 1 or attrs["reweighted"]
    assert attrs["quadrature_bias"] <= planning.MAX_BIAS


def test_a_seed_fixes_the_draws_whatever_the_cores(fits):
    again = pj.sample(pj.build_model(*FITS["masked"]()), **QUIET, cores=2)
    xr.testing.assert_equal(again.posterior.to_dataset(), fits("masked").posterior.to_dataset())
    assert again.posterior.sizes["chain"] == 4


def test_other_data_and_prior_values_reuse_the_compiled_density(pbc):
    other = pbc_spec(
        pj.Piecewise(3),
        pj.SharedEffects("log_bili", priors={"star": pj.Prior("Normal", sigma=0.1)}),
    )
    first, second = (
        compile_density(Target(pj.build_model(s, d, "integrated")))
        for s, d in [(SHARED, pbc), (other, pbc.subset(np.arange(200)))]
    )
    assert first.function is second.function


@pytest.mark.parametrize(
    "other",
    [
        SHARED.with_marker("log_bili", trajectory=pj.Spline(3, random=2)),
        pbc_spec(pj.Weibull(), pj.Value("log_bili")),
        pbc_spec(pj.SplineHazard(), pj.Slope("log_bili")),
    ],
    ids=["trajectory", "weibull", "spline"],
)
def test_swapping_a_part_compiles_nothing(pbc, other):
    first, second = (compile_density(Target(pj.build_model(s, pbc))) for s in (SHARED, other))
    assert first.function is second.function


def test_a_short_run_is_warned_of_in_plain_words(pbc):
    with pytest.warns(
        pj.ConvergenceWarning, match=r"worth as few as \d+ independent ones.*Raise draws="
    ):
        pj.sample(pj.build_model(SHARED, pbc), 20, **QUIET)


def test_an_interrupt_returns_a_fit_marked_partial(monkeypatch, request):
    # A background job inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    calls, original = iter(range(10**9)), Space.log_density

    def log_density(self, z):
        if next(calls) == 2_000:
            _thread.interrupt_main()
        return original(self, z)

    monkeypatch.setattr(Space, "log_density", log_density)
    with pytest.warns(pj.ConvergenceWarning, match="interrupted"):
        fit = pj.sample(
            pj.build_model(RATE, pbc_data(one_event=True)), 500_000, cores=1, progressbar=False
        )
    assert fit.posterior.attrs["partial"] and fit.posterior.sizes["draw"] < 500_000
    assert np.isfinite(fit.posterior["event_baseline"]).all()


def test_a_run_too_large_for_memory_is_refused_at_once(pbc, monkeypatch):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9))
    with pytest.raises(pj.FitError, match=r"needs about [\d,.]+ GB.*fewer draws"):
        pj.sample(pj.build_model(SHARED, pbc), 10**7)


def test_a_users_own_term_is_fitted_scored_and_predicted_from():
    data = pbc_data(one_event=True)
    age = data.subjects["age"].to_numpy() - data.subjects["age"].mean()
    with pm.Model() as model:
        setup = pj.add_data(RATE, data)
        parameters = pj.add_parameters(setup)
        pj.add_likelihood(
            setup, parameters, hazard_terms={"event": pm.Normal("per_decade", 0, 2.4) * age / 10}
        )
    own = pj.sample(model, random_seed=1, progressbar=False)
    usual = pj.sample(
        pj.build_model(RATE.with_hazard("event", covariates="age"), data),
        random_seed=1,
        progressbar=False,
    )
    assert pj.summary(own).at["per_decade", "mean"] == pytest.approx(
        10 * pj.summary(usual).at["event_coef[age]", "mean"], abs=0.01
    )
    assert pj.dic(own)["dic"] == pytest.approx(pj.dic(usual)["dic"], abs=0.5)
    risks = [pj.predict_survival(fit, landmark=0, times=5, average=True) for fit in (own, usual)]
    np.testing.assert_allclose(*risks, atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drawz": 10}, "'draws', 'tune'"),
        ({"chains": 0}, "chains must be"),
        ({"backend": "c"}, "'jax'"),
    ],
)
def test_mistaken_arguments_are_named(pbc, options, message):
    with pytest.raises(pj.SpecError, match=message):
        pj.sample(pj.build_model(SHARED.survival_only(), pbc), **options)


def test_bent_piecewise_rates_have_their_conjugate_gammas():
    data, cuts = pbc_data(one_event=True).subset(np.arange(20)), np.array([0, 1, 4, np.inf])
    baseline = pj.Piecewise(cuts=cuts[1:-1], priors={"rate": pj.Prior("Gamma", alpha=1, beta=2)})
    fit = pj.sample(
        pj.build_model(RATE.with_hazard("event", baseline=baseline), data), 4_000, **QUIET
    )
    events = np.histogram(data.exit[data.is_event], cuts)[0]
    exposure = np.diff(np.minimum(data.exit[:, None], cuts)).sum(axis=0)
    levels = np.array([0.025, 0.5, 0.975])
    quantiles = np.quantile(fit.posterior["event_baseline"], levels, axis=(0, 1))
    np.testing.assert_allclose(
        stats.gamma.cdf(quantiles, 1 + events, scale=1 / (2 + exposure)).T - levels, 0, atol=0.012
    )
