"""Small programs written by hand, their listings, and the key of the compiled code's cache."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import pmjoint as pj
from pmjoint.design.learning import learn
from pmjoint.kernel import lanes
from pmjoint.kernel.calls import gradient
from pmjoint.kernel.cost import work
from pmjoint.kernel.likelihood import Likelihood
from pmjoint.kernel.listing import listing
from pmjoint.kernel.plan import SAMPLED
from pmjoint.kernel.program import ONE, PARAMETERS, Function, Kind, Part, read
from pmjoint.kernel.units import whole
from pmjoint.kernel.writer import Predictor, ProgramWriter
from tests.graphs import differences
from tests.study import spec_of, study

FUNCTIONS = {
    Function.IDENTITY: lambda x: x,
    Function.EXP: np.exp,
    Function.LOG: np.log,
    Function.LOG_GAMMA: special.gammaln,
    Function.X_LOG_X: lambda x: x * np.log(x),
    Function.SQUARE: np.square,
}


def beta(eta, a, b):
    p = special.expit(eta)
    return a * p - special.gammaln(b * p) - special.gammaln(b * (1 - p))


FORMULAS = {
    Kind.LOG_RATE: lambda eta, a, b: a * eta - b * np.exp(eta),
    Kind.LOG_ODDS: lambda eta, a, b: a * eta - b * np.logaddexp(0, eta),
    Kind.BETA: beta,
    Kind.STUDENT: lambda eta, a, b: -a * np.log1p(b * eta**2),
    Kind.CENSORED_NORMAL: lambda eta, a, b: special.log_ndtr(b * eta),
    Kind.BINARY: lambda eta, a, b: -np.logaddexp(0, eta),
}


def one_term(kind, function=Function.IDENTITY):
    """One censored unit with no effects, and a term in the parameters (eta, function(x), b)."""
    writer = ProgramWriter(np.zeros((1, lanes.WIDTH), int), np.array([1]), 3, np.zeros(0, int), 0)
    block = writer.blocks
    writer.step(block, writer.weight_slot, ONE, np.arange(lanes.WIDTH) == 0)
    writer.step(block, writer.censored_slot, ONE, 1.0)
    eta, x, b = PARAMETERS + np.arange(3)
    a = writer.slots(block)
    writer.step(block, a, x, 1.0, function)
    predictor = Predictor(np.zeros(0, int), first_loading=0, n_columns=0, intercept=eta)
    writer.measurement_terms(block, kind, predictor, a, b, mask=ONE)
    return [Part(slice(0, 1), writer.finish([np.empty((0, 1))], np.array([0])))]


def assert_computes(program, formula, point):
    value, slopes, *_ = gradient(program, point)
    assert value == pytest.approx(formula(*point), rel=1e-9, abs=1e-12)
    np.testing.assert_allclose(slopes, differences(lambda x: formula(*x), point), 1e-6, 1e-8)


@pytest.mark.parametrize("eta", [-4.0, 0.3, 2.5])
@pytest.mark.parametrize("kind", sorted(set(Kind) - {Kind.HAZARD, Kind.SITE}), ids=repr)
def test_a_measurement_has_its_formula_and_its_derivatives(kind, eta):
    program = one_term(kind)
    assert_computes(program, FORMULAS[kind], np.array([eta, 1.3, 2.1]))
    assert work(program) > 0


@pytest.mark.parametrize("eta", [-900.0, 79.0, 82.0, 300.0, 900.0])
def test_a_binary_visit_keeps_its_pull_however_unlikely(eta):
    assert_computes(one_term(Kind.BINARY), FORMULAS[Kind.BINARY], np.array([eta, 1.0, 1.0]))


def test_a_censored_normal_holds_far_into_both_tails():
    program = one_term(Kind.CENSORED_NORMAL)
    for z in np.r_[-np.geomspace(1e-3, 1e4, 40), 0, np.geomspace(1e-3, 40, 20)]:
        value, slopes, *_ = gradient(program, np.array([z, 1.0, 1.0]))
        assert value == pytest.approx(special.log_ndtr(z), rel=1e-12, abs=1e-12)
        ratio = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
        assert slopes[0] == pytest.approx(ratio, rel=1e-11, abs=1e-12)


@pytest.mark.parametrize("function", Function, ids=repr)
def test_a_step_has_its_function_and_its_derivative(function):
    def formula(eta, x, b):
        return FORMULAS[Kind.LOG_RATE](eta, FUNCTIONS[function](x), b)

    assert_computes(one_term(Kind.LOG_RATE, function), formula, np.array([0.7, 1.3, 2.1]))


def test_the_manual_shows_the_listing_that_its_example_prints(capsys):
    page = (Path(__file__).parents[2] / "docs" / "kernel.md").read_text(encoding="utf-8")
    code, shown = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out == shown


def test_a_listing_has_every_term_of_the_units_block():
    spec = spec_of(markers=[pj.Marker("w", pj.Intercept(), family=pj.StudentT())])
    design, cohort = learn(spec, study().data())
    likelihood = Likelihood(design, cohort, whole(design, cohort), np.zeros((len(cohort), 5)))
    sites = np.ones((len(cohort), 12))
    program = likelihood.program(likelihood.plan((2, 2, 2), SAMPLED, sites))
    tables = read(program[0].buffers)
    text, block = listing(program, design, tables.units[1, 2]), tables.blocks[1]
    assert "block 1, lane 2, sampled effects" in text
    terms = text.split("\nterms\n")[1].splitlines()
    assert len(terms) == block.end_term - block.first_term
    for pattern in r"STUDENT: .* a = .* b = .* mask = ", r"SITE: .* pull = ", r"\+= offset\[4\]":
        assert re.search(pattern, text), pattern
    with pytest.raises(IndexError, match="0 to 59, not 60"):
        listing(program, design, 60)


@pytest.mark.parametrize("name", lanes._SOURCES)
def test_the_source_hash_covers_what_compiled_code_imports(name):
    source = Path(lanes.__file__).with_name(name).read_text(encoding="utf-8")
    imported = re.findall(r"from pmjoint\.kernel(?:\.| import )(\w+)", source)
    assert {f"{module}.py" for module in imported} <= set(lanes._SOURCES)
