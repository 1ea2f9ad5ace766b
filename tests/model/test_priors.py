"""Each prior is the stated distribution in the user's units, Jacobians included."""

import numpy as np
import pytest
from scipy import stats

import pmjoint as pj
from pmjoint import Prior
from tests import oracle
from tests.graphs import Graph
from tests.study import CUTS, study

FLAT, HALF_FLAT = Prior("Flat"), Prior("HalfFlat")
INVERSE = Prior("InverseGamma", alpha=2, beta=3)
SUBJECTS, VISITS = study().subjects, study().visits
DATA = study()._replace(subjects=SUBJECTS.assign(cause=SUBJECTS["cause"] != "none"))
DATA = DATA.data(cause=None, event="cause", censored=0, unknown=None)
CRUDE = np.log((SUBJECTS["cause"] != "none").sum() / SUBJECTS["exit"].sum())
EXITS = SUBJECTS.query("cause != 'none'")["exit"].to_numpy()
FOLLOW_UP = np.linspace(0, 5, 101)[1:]
# Flat priors add nothing to the density, which leaves only the prior under test.
LEVEL = pj.Exponential(priors={"rate": HALF_FLAT})
Y = pj.Marker("y", pj.Linear(), priors={"coef": FLAT, "sigma": HALF_FLAT})
W = Y.replace(name="w", trajectory=pj.Intercept())
FLAT_FACTOR = pj.Cholesky(priors={"diagonal": HALF_FLAT, "off_diagonal": FLAT})


def graph_of(baseline=LEVEL, markers=(), covariance=FLAT_FACTOR, **hazard):
    spec = pj.JointSpec(markers, [pj.Hazard("event", baseline, **hazard)], covariance)
    return Graph(spec, DATA, likelihood=False)


def check(graph, log_density, **replaced):
    """The prior's density in the named variables, some ``replaced`` by functions of them."""
    lower = np.tril_indices(graph.design.n_effects)
    derived = ("_star", "effect_sd", "effect_corr")

    def coordinates(named):
        values = {name: value for name, value in named.items() if not name.endswith(derived)}
        values |= {"effect_chol": named["effect_chol"][lower]} if graph.design.markers else {}
        values |= {name: function(named) for name, function in replaced.items()}
        return list(values.values())

    # A flat prior has no normalising constant, so then only differences between points count.
    normalised = all(row.prior != FLAT for row in graph.parameters.requests.table.rows)
    points = [graph.point(seed) for seed in range(1 if normalised else 3)]
    gaps = [
        graph.log_prior_of(coordinates, x) - np.hstack([log_density(graph.named(x))]).sum()
        for x in points
    ]
    np.testing.assert_allclose(gaps, 0 if normalised else gaps[0], 0, 1e-6)
    gaps = [graph.prior_gap(x) for x in points]
    np.testing.assert_allclose(gaps, 0 if normalised else gaps[0], 0, 1e-6)


REAL = {
    Prior("Normal", mu=1, sigma=2): stats.norm(1, 2),
    Prior("Normal", tau=0.25): stats.norm(0, 2),
    Prior("StudentT", nu=4, mu=1, sigma=2): stats.t(4, 1, 2),
    Prior("StudentT", nu=4, lam=0.25): stats.t(4, 0, 2),
    Prior("Cauchy", alpha=1, beta=2): stats.cauchy(1, 2),
    Prior("Laplace", mu=1, b=2): stats.laplace(1, 2),
    Prior("Logistic", mu=1, s=2): stats.logistic(1, 2),
    Prior("SkewNormal", alpha=-3, mu=1, sigma=2): stats.skewnorm(-3, 1, 2),
    Prior("Uniform", lower=-1, upper=3): stats.uniform(-1, 4),
    Prior("Uniform", lower=2, upper=3): stats.uniform(2, 1),
    Prior("TruncatedNormal", mu=1, sigma=2, upper=3): stats.truncnorm(-np.inf, 1, 1, 2),
    Prior("Triangular", lower=-1, c=0, upper=3): stats.triang(0.25, -1, 4),
    Prior("HalfNormal", sigma=2): stats.halfnorm(0, 2),
}
POSITIVE = {
    Prior("Gamma", alpha=0.1, beta=0.1): stats.gamma(0.1, 0, 10),
    Prior("Gamma", mu=2, sigma=1): stats.gamma(4, 0, 0.5),
    Prior("InverseGamma", alpha=2, beta=3): stats.invgamma(2, 0, 3),
    Prior("HalfNormal", tau=0.25): stats.halfnorm(0, 2),
    Prior("HalfCauchy", beta=2): stats.halfcauchy(0, 2),
    Prior("HalfStudentT", nu=1, sigma=2): stats.halfcauchy(0, 2),
    Prior("Exponential", lam=2): stats.expon(0, 0.5),
    Prior("LogNormal", mu=1, sigma=2): stats.lognorm(2, 0, np.e),
    Prior("Weibull", alpha=2, beta=3): stats.weibull_min(2, 0, 3),
    Prior("Beta", alpha=2, beta=3): stats.beta(2, 3),
    Prior("Uniform", lower=0, upper=3): stats.uniform(0, 3),
    Prior("Normal", mu=1, sigma=2): stats.truncnorm(-0.5, np.inf, 1, 2),
}


@pytest.mark.parametrize("prior", REAL, ids=str)
def test_a_prior_on_a_coefficient(prior):
    graph = graph_of(covariates="dose", priors={"coef": prior})
    check(graph, lambda v: REAL[prior].logpdf(v["event_coef"]))


@pytest.mark.parametrize("prior", POSITIVE, ids=str)
def test_a_prior_on_a_rate(prior):
    graph = graph_of(pj.Exponential(priors={"rate": prior}))
    check(graph, lambda v: POSITIVE[prior].logpdf(v["event_baseline"]))


def test_flat_on_rates_is_flat_on_their_logs():
    graph = graph_of(pj.Piecewise(cuts=CUTS, priors={"rate": FLAT}))
    check(graph, lambda v: -np.log(v["event_baseline"]))
    with pytest.raises(pj.SpecError, match="improper"), pytest.warns(pj.DataWarning, match="empty"):
        graph_of(pj.Piecewise(cuts=[1, 6], priors={"rate": FLAT}))


def test_weibull_and_gompertz_priors_in_each_stratum():
    rate, shape = Prior("Normal", mu=-1, sigma=2), Prior("Gamma", alpha=3, beta=2)
    graph = graph_of(pj.Weibull(priors={"log_rate": rate, "shape": shape}), strata="site")
    check(
        graph,
        lambda v: (
            stats.lognorm(2, 0, 1 / np.e).logpdf(v["event_baseline"][::2])
            + stats.gamma(3, 0, 0.5).logpdf(v["event_baseline"][1::2])
        ),
    )
    check(
        graph_of(pj.Gompertz(priors={"rate": shape, "growth": rate})),
        lambda v: (
            stats.gamma(3, 0, 0.5).logpdf(v["event_baseline"][0])
            + stats.norm(-1, 2).logpdf(v["event_baseline"][1])
        ),
    )


def test_the_default_weibull_prior():
    def density(named):
        rate, shape = named["event_baseline"]
        level = np.log(rate * shape) + (shape - 1) * np.log(EXITS).mean()
        scale = 2 / min(1, np.log(EXITS).std(), np.log(FOLLOW_UP).std())
        level_density = stats.norm(CRUDE, 5).logpdf(level) - np.log(rate)
        return level_density, stats.gamma(1.5, 0, scale).logpdf(shape)

    check(graph_of(pj.Weibull()), density)


def test_default_pieces_scatter_around_a_common_level():
    def density(named):
        logs = np.log(named["event_baseline"])
        return stats.norm(logs.mean(), 2.5).logpdf(logs).sum() - logs.sum()

    graph = graph_of(pj.Piecewise(cuts=CUTS, priors={"level": FLAT}))
    check(graph, density)


@pytest.mark.parametrize("order", [1, 2])
def test_smoothing_is_a_random_walk_whose_scale_has_the_stated_prior(order):
    priors = {"level": FLAT, "smoothing": Prior("Exponential", lam=2)}
    walk = pj.Piecewise(cuts=CUTS, smooth=True) if order == 1 else pj.SplineHazard(6)
    graph = graph_of(walk.replace(priors=priors))
    block = graph.setup.blocks["event_baseline"]
    # At τ = 1 the rough part has independent, equal steps and a mean square of 1 over follow-up.
    rough = block.mixing[:, order:] * [free.unit for free in block.free[order:]]
    steps = np.diff(rough, order, axis=0)
    step = np.linalg.norm(steps[0])
    np.testing.assert_allclose(steps @ steps.T, step**2 * np.eye(len(steps)), 0, 1e-9)
    resolved = graph.design.spec.hazards[0].baseline
    link = np.exp if order == 1 else np.array
    curves = [oracle.log_baseline(resolved, link(column), FOLLOW_UP) for column in rough.T]
    assert np.square(curves).mean(axis=1).sum() == pytest.approx(1)

    def density(named):
        tau = named["event_smoothing"]
        logs = (np.log if order == 1 else np.array)(named["event_baseline"])
        total = stats.norm(0, tau * step).logpdf(np.diff(logs, order)).sum() - 2 * tau
        if order == 1:
            return total - logs.sum()
        trend = oracle.log_baseline(resolved, block.mixing[:, 1], FOLLOW_UP)
        size = np.linalg.solve(block.mixing, logs)[1] * np.sqrt((trend**2).mean())
        return total + stats.norm(0, 2.5).logpdf(size)

    check(graph, density)


def test_default_priors_of_a_marker_and_its_hazard():
    marker, seen = pj.Marker("y", pj.Linear()), VISITS["time"].to_numpy()
    graph = graph_of(
        pj.Exponential(), [marker], pj.LKJ(), covariates="age", association=pj.Value("y")
    )
    spread, t = VISITS["y"].std(ddof=0), seen.std()
    units = spread * np.array([np.sqrt((seen**2).mean()) / t, 1 / t])
    # These two follow the subjects at risk, and have tests of their own.
    age, value = (free.prior.parameters["sigma"] for free in graph.setup.blocks["event_coef"].free)

    def density(v):
        return np.hstack([
            stats.norm(VISITS["y"].mean(), 2.5 * spread).logpdf(v["y_coef"] @ [1, seen.mean()]),
            stats.norm(0, 2.5 * spread / t).logpdf(v["y_coef"][1]),
            stats.halfnorm(0, 2.5 * spread).logpdf(v["y_sigma"]),
            stats.halfnorm(0, 2.5 * units).logpdf(v["effect_sd"]),
            stats.beta(2, 2, -1, 2).logpdf(v["effect_corr"][1, 0]),
            stats.norm(0, age).logpdf(v["event_coef"]),
            stats.norm(0, value).logpdf(v["event_association"]),
            stats.lognorm(5, 0, np.exp(CRUDE)).logpdf(v["event_baseline"]),
        ])  # fmt: skip

    check(graph, density, effect_chol=lambda v: np.r_[v["effect_sd"], v["effect_corr"][1, 0]])


def covariance(named):
    return named["effect_chol"] @ named["effect_chol"].T


def test_lkj_with_inverse_gamma_variances():
    marker = Y.replace(trajectory=pj.Polynomial(2))
    graph = graph_of(markers=[marker, W], covariance=pj.LKJ(1.7, priors={"variance": INVERSE}))
    below, eta = np.tril_indices(4, -1), 1.7
    check(
        graph,
        lambda v: (
            stats.invgamma(2, 0, 3).logpdf(v["effect_sd"] ** 2).sum()
            + (eta - 1) * np.linalg.slogdet(v["effect_corr"])[1]
        ),
        effect_chol=lambda v: np.r_[v["effect_sd"] ** 2, v["effect_corr"][below]],
    )


@pytest.mark.parametrize("by_marker", [False, True])
def test_inverse_wishart(by_marker):
    scale, blocks = np.diag([0.5, 0.1, 2]), [slice(2), slice(2, 3)] if by_marker else [slice(3)]
    prior = pj.InverseWishart(4.5, scale.diagonal(), by_marker=by_marker)
    cells = np.tril(np.ones((3, 3), bool))
    cells[2, :2] = not by_marker
    check(
        graph_of(markers=[Y, W], covariance=prior),
        lambda v: [stats.invwishart(4.5, scale[b, b]).logpdf(covariance(v)[b, b]) for b in blocks],
        effect_chol=lambda v: covariance(v)[cells],
    )


def test_cholesky():
    priors = {"diagonal": INVERSE, "off_diagonal": Prior("Laplace", mu=1, b=2)}
    check(
        graph_of(markers=[Y, W], covariance=pj.Cholesky(priors=priors)),
        lambda v: (
            stats.invgamma(2, 0, 3).logpdf(v["effect_chol"].diagonal())
            + stats.laplace(1, 2).logpdf(v["effect_chol"][np.tril_indices(3, -1)])
        ),
    )


def test_diagonal_with_a_prior_for_one_effect_and_a_residual_variance():
    priors = {"sd": HALF_FLAT, "sd[y: time]": Prior("Exponential", lam=2)}
    marker = Y.replace(priors={"coef": FLAT}, family=pj.Normal(priors={"variance": INVERSE}))
    graph = graph_of(markers=[marker], covariance=pj.Diagonal(priors=priors))
    assert graph.named(graph.point())["effect_chol"][1, 0] == 0
    check(
        graph,
        lambda v: (
            stats.expon(0, 0.5).logpdf(v["effect_sd"][1])
            + stats.invgamma(2, 0, 3).logpdf(v["y_sigma"] ** 2)
        ),
        effect_chol=lambda v: v["effect_sd"],
        y_sigma=lambda v: v["y_sigma"] ** 2,
    )


@pytest.mark.parametrize("outer", [pj.InverseWishart(3, 0.5), FLAT_FACTOR], ids=repr)
def test_a_penalised_splines_variances(outer):
    priors = {"smoothing_variance": INVERSE, "population_smoothing": Prior("Exponential", lam=2)}
    marker = Y.replace(trajectory=pj.PenalizedSpline([1, 2], population=True, priors=priors))
    graph = graph_of(markers=[marker], covariance=outer)
    factor = graph.named(graph.point())["effect_chol"]
    np.testing.assert_array_equal(factor[2:], factor[2, 2] * np.eye(4)[2:])
    is_wishart = isinstance(outer, pj.InverseWishart)

    def density(v):
        tau, plain = v["y_population_smoothing"], covariance(v)[:2, :2]
        return np.hstack([
            stats.invgamma(2, 0, 3).logpdf(v["effect_sd"][2] ** 2),
            stats.expon(0, 0.5).logpdf(tau),
            stats.norm(0, tau).logpdf(v["y_coef"][2:]),
            stats.invwishart(3, 0.5 * np.eye(2)).logpdf(plain) if is_wishart else 0,
        ])  # fmt: skip

    def entries(v):
        plain = covariance(v) if is_wishart else v["effect_chol"]
        return np.r_[plain[np.tril_indices(2)], v["effect_sd"][2] ** 2]

    check(graph, density, effect_chol=entries)


def test_shared_effects_have_their_prior_on_standardised_effects():
    star = pj.SharedEffects("y", priors={"star": Prior("Laplace", mu=1, b=2)})
    graph = graph_of(markers=[W, Y], association=[pj.SharedEffects("w"), star])
    named = graph.named(graph.point())
    for own in slice(1), slice(1, 3):
        factor = np.linalg.cholesky(covariance(named)[own, own])
        expected = factor.T @ named["event_association"][own]
        np.testing.assert_allclose(named["event_association_star"][own], expected)
    check(
        graph,
        lambda v: (
            stats.norm(0, 2.5).logpdf(v["event_association_star"][0])
            + stats.laplace(1, 2).logpdf(v["event_association_star"][1:]).sum()
        ),
        event_association=lambda v: v["event_association_star"],
    )


def given_the_other(first, second):
    return SUBJECTS[first].std(ddof=0) * np.sqrt(1 - SUBJECTS[first].corr(SUBJECTS[second]) ** 2)


SPREADS = np.array([given_the_other("age", "dose"), given_the_other("dose", "age")])


def test_ridge():
    check(
        graph_of(covariates="age + dose", priors={"coef": pj.Ridge(0.7)}),
        lambda v: (
            stats.halfnorm(0, 0.7).logpdf(v["event_ridge"])
            + stats.norm(0, v["event_ridge"] / SPREADS).logpdf(v["event_coef"]).sum()
        ),
    )


def test_horseshoe():
    def density(v):
        tau, local = v["event_horseshoe"], v["event_horseshoe_local"]
        sds = ((tau * local) ** -2 + 1.5**-2) ** -0.5
        terms = stats.halfcauchy.logpdf(local) + stats.norm(0, sds / SPREADS).logpdf(
            v["event_coef"]
        )
        return terms.sum() + np.log(2) + stats.t(3, 0, 0.2).logpdf(tau)

    graph = graph_of(covariates="age + dose", priors={"coef": pj.Horseshoe(0.2, 1.5)})
    check(graph, density)
