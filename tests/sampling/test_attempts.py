"""What ``sample`` does when a run goes wrong, and what it makes of its options."""

import json
import signal
import time

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

import pmjoint as pj
from pmjoint.sampling import attempts, checks, memory
from pmjoint.sampling.runner import Request, Runner
from pmjoint.sampling.target import Target
from pmjoint.workflows.running import run_all
from tests.cases import FITS, SHARED, pbc_data
from tests.fabricate import fit_of, planned_of

QUIET = {"random_seed": 1, "progressbar": False, "log_likelihood": False, "cores": 1}
RATE = pj.JointSpec([], [pj.Hazard("event", pj.Exponential(), "age")])


def failing_first(monkeypatch, **faults):
    """The first run's checks come out like that."""
    check, calls = Runner._checked, []

    def checked(self, run, plan):
        calls.append(idata := check(self, run, plan))
        if len(calls) == 1:
            idata["posterior"].attrs.update(faults, problems="It went wrong.")
        return idata

    monkeypatch.setattr(Runner, "_checked", checked)
    return calls


def test_slow_sampled_effects_are_integrated_instead_and_the_first_run_is_recorded(
    monkeypatch, fits
):
    failing_first(monkeypatch, min_ess_bulk=20.0, divergences=3)
    model = pj.build_model(*FITS["masked"](), "sampled")
    tag = model["pmjoint_record"].tag
    tag.built = tag.built._replace(planned=planned_of(model)._replace(may_switch=True))
    fit = pj.sample(model, **QUIET)
    (discarded,) = json.loads(fit.posterior.attrs["discarded"])
    assert (discarded["effects"], discarded["divergences"]) == ("sampled", 3)
    assert fit.posterior.attrs["effects"] == "integrated"
    found, usual = pj.summary(fit), pj.summary(fits("masked"))
    assert ((found["mean"] - usual["mean"]).abs() < 0.2 * usual["sd"]).all()


def test_a_method_that_the_user_chose_is_kept(monkeypatch):
    failing_first(monkeypatch, min_ess_bulk=20.0)
    fit = pj.sample(pj.build_model(*FITS["masked"](), "sampled"), **QUIET)
    assert fit.posterior.attrs["effects"] == "sampled" and fit.posterior.attrs["runs"] > 1


def test_retries_end_when_their_time_is_spent(monkeypatch):
    failing_first(monkeypatch, divergences=3)
    monkeypatch.setattr(attempts, "retry_allowance", lambda runner: 100 * runner.gradient_cycles)
    with pytest.warns(pj.ConvergenceWarning, match="It went wrong"):
        fit = pj.sample(pj.build_model(RATE, pbc_data(one_event=True)), **QUIET)
    assert fit.posterior.attrs["runs"] == 1


def test_an_error_in_a_later_run_keeps_the_first(monkeypatch):
    def fail(runner):
        raise MemoryError("no room")

    runs = failing_first(monkeypatch, divergences=3)
    monkeypatch.setattr(Runner, "learn_from_last_run", fail)
    with pytest.warns(pj.ConvergenceWarning, match="It went wrong. A further run failed: no room"):
        assert pj.sample(pj.build_model(RATE, pbc_data(one_event=True)), **QUIET) is runs[0]


@pytest.mark.parametrize("during", ["pmjoint.sampling.runner.Runner.learn_from_last_run", "groups"])
def test_an_interrupt_after_a_run_keeps_that_run(monkeypatch, during):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    runs = failing_first(monkeypatch, divergences=3)
    monkeypatch.setattr(
        during.replace("groups", "pmjoint.sampling.sample.add_log_likelihood"), interrupt
    )
    with pytest.warns(pj.ConvergenceWarning, match="interrupted"):
        fit = pj.sample(
            pj.build_model(RATE, pbc_data(one_event=True)), **QUIET | {"log_likelihood": True}
        )
    assert fit is runs[-1] and fit.posterior.sizes["draw"] == 500 and fit.posterior.attrs["partial"]


def test_an_interrupt_that_a_job_swallows_still_stops_the_rest(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def job():
        try:
            signal.raise_signal(signal.SIGINT)
            time.sleep(1)
        except KeyboardInterrupt:
            return "done"

    finished = {}
    with pytest.raises(KeyboardInterrupt):
        run_all(job, {1: (), 2: ()}, None, False, finished)
    assert finished == {1: "done"}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def with_own(add):
    data = pbc_data(one_event=True)
    with pm.Model() as model:
        setup = pj.add_data(RATE, data)
        pj.add_likelihood(setup, pj.add_parameters(setup))
        add(model)
    return model


def test_an_error_in_a_users_term_is_a_fit_error(capfd):
    def add(model):
        own = pm.Normal("own")
        pm.Potential("bad", Assert("too far out")(-(own**2) / 8, pt.abs(own) < 2))

    with pytest.raises(pj.FitError, match="AssertionError: too far out"):
        pj.sample(with_own(add), **QUIET)
    assert "panicked" not in capfd.readouterr().err


def diagnosed(spec, own=None, change=lambda vectors: None):
    """The problems of made-up independent draws."""
    model = pj.build_model(spec, pbc_data(one_event=True))
    size = len(planned_of(model).likelihood.design.slices["event_baseline"]) + 1
    vectors = np.random.default_rng(0).normal(0, 0.1, (4, 500, size))
    change(vectors)
    fit = fit_of(model, vectors)
    added = {name: (("chain", "draw", *dims), v) for name, (dims, v) in (own or {}).items()}
    fit["posterior"] = fit["posterior"].to_dataset().assign(added)
    checks.diagnose(fit, list(own or ()), False, True)
    return fit.posterior.attrs["problems"]


@pytest.mark.parametrize(("name", "dims"), [("centre_raw", ()), ("frailty", ("subject",))])
def test_every_variable_of_the_users_is_checked(name, dims):
    values = np.random.default_rng(0).standard_normal((4, 500, 312)[: 2 + len(dims)])
    assert not diagnosed(RATE, {name: (dims, values)})
    values[0, :, ...] += 3
    assert f"disagree about {name}" in diagnosed(RATE, {name: (dims, values)})


def test_tails_that_mix_slowly_are_noticed():
    def stick(vectors):  # each chain visits its lowest values in one stretch
        for chain in vectors[..., 0]:
            lowest = np.argsort(chain)[:25]
            chain[:] = np.insert(np.delete(chain, lowest), 240, chain[lowest])

    assert "worth as few as" in diagnosed(RATE, change=stick)


def test_advice_about_pieces_is_only_for_pieces():
    def apart(vectors):
        vectors[0, :, 1] += 1

    weibull, pieces = (
        RATE.with_hazard("event", baseline=b) for b in (pj.Weibull(), pj.Piecewise(3))
    )
    assert "simpler baseline" in (said := diagnosed(weibull, change=apart)) and "piece" not in said
    assert "fewer pieces" in diagnosed(pieces, change=apart)


def test_pymcs_name_for_the_tree_depth_works():
    model = pj.build_model(RATE, pbc_data(one_event=True))
    fit = pj.sample(model, nuts={"max_treedepth": 3}, **QUIET)
    assert (
        json.loads(fit.sample_stats.attrs["inference_library_settings"])["settings"]["maxdepth"]
        == 3
    )
    with pytest.raises(pj.SpecError, match="nuts="):
        pj.sample(model, nuts={"tree": 3}, **QUIET)


@pytest.mark.parametrize("value", [-1, 1.0, 95, "high"])
def test_an_impossible_target_accept_is_refused(pbc, value):
    with pytest.raises(pj.SpecError, match="target_accept must lie between 0 and 1"):
        pj.sample(pj.build_model(SHARED.survival_only(), pbc), target_accept=value)


def test_chains_start_at_initvals_for_named_parameters(pbc):
    wanted = {"death_coef": [0.3, 0.02], "log_bili_sigma": 0.5, "effect_sd": [1.2, 0.3]}
    request = Request(None, None, 4, False, {}, False, "numba")
    model = pj.build_model(SHARED, pbc)
    space = Runner(Target(model), request, wanted, np.random.default_rng(0)).space
    space.whiten()
    point = space.kept_point(space.initial_point(0), None)
    found = [space.variables(point[None])[name] for name in wanted]
    np.testing.assert_allclose(
        np.hstack([v[0] for v in found]), np.hstack(list(wanted.values())), 0.05
    )
    assert not pj.sample(model, initvals=wanted, **QUIET).posterior.attrs["problems"]
    with pytest.raises(pj.SpecError, match="'death_coef'"):
        pj.sample(model, initvals={"death_coeff": 0})
    with pytest.raises(pj.SpecError, match=r"shape \(2,\)"):
        pj.sample(model, initvals={"death_coef": [1, 2, 3]})


def test_single_precision_in_pytensor_changes_nothing(fits):
    with pytensor.config.change_flags(floatX="float32"):
        fit = pj.sample(pj.build_model(*FITS["masked"]()), **QUIET)
    np.testing.assert_array_equal(
        fit.posterior["death_coef"], fits("masked").posterior["death_coef"]
    )


def test_the_room_that_nutpie_reserves_for_sampled_effects_counts(pbc, monkeypatch):
    monkeypatch.setattr(
        memory.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 8e9})
    )
    with pytest.raises(pj.FitError, match="fewer draws"):
        pj.sample(pj.build_model(SHARED, pbc, "sampled"), 1_500_000, chains=1, log_likelihood=False)


def test_power_scaling_sees_the_prior_on_the_correlation(pbc):
    fit = pj.sample(pj.build_model(SHARED.replace(covariance=pj.LKJ(200)), pbc), **QUIET)
    row = pj.power_scaling(fit).filter(like="effect_corr", axis=0).iloc[0]
    assert row["diagnosis"] == "prior-data conflict"


def test_power_scaling_sees_a_potential_as_it_sees_a_prior():
    def add(model):
        pm.Potential("sceptic", pm.logp(pm.Normal.dist(0, 0.005), model["event_coef"]))

    stated = RATE.with_hazard("event", priors={"coef": pj.Prior("Normal", sigma=0.005)})
    models = with_own(add), pj.build_model(stated, pbc_data(one_event=True))
    own, usual = (
        pj.power_scaling(pj.sample(m, 2_000, **QUIET)).loc["event_coef[age]"] for m in models
    )
    assert own["diagnosis"] == "prior-data conflict"
    assert own["prior"] == pytest.approx(usual["prior"], rel=0.25)


def test_power_scaling_sees_the_users_own_variable():
    data = pbc_data(one_event=True)
    age = data.subjects["age"].to_numpy() - data.subjects["age"].mean()
    with pm.Model() as model:
        setup = pj.add_data(RATE.with_hazard("event", covariates=""), data)
        terms = {"event": pm.Normal("per_year", 0, 0.005) * age}
        pj.add_likelihood(setup, pj.add_parameters(setup), hazard_terms=terms)
    assert (
        pj.power_scaling(pj.sample(model, **QUIET)).at["per_year", "diagnosis"]
        == "prior-data conflict"
    )
