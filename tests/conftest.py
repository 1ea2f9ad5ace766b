"""Fits that many tests share. Each is made once per run, whichever worker asks first."""

import warnings

import filelock
import matplotlib.pyplot as plt
import pytest

import pmjoint as pj
from pmjoint.sampling.attempts import sample_until_sound
from tests.cases import FITS, pbc_data


@pytest.fixture(scope="session")
def fits(tmp_path_factory, worker_id):
    """``fits(name)`` for a name in ``cases.FITS``. Every fit has been through save and load."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    loaded = {}

    def fit(name):
        if name not in loaded:
            path = folder / f"{name}.nc"
            with filelock.FileLock(f"{path}.lock"):
                if not path.exists():
                    model = pj.build_model(*FITS[name]())
                    pj.save(pj.sample(model, random_seed=1, progressbar=False, cores=1), path)
            loaded[name] = pj.load(path)
        return loaded[name].copy()

    return fit


@pytest.fixture(scope="session")
def pbc():
    return pbc_data()


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """An empty working folder, and figures that open no window."""
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def brief_sampling(monkeypatch):
    """Every fit is one short run, too short to pass the convergence checks."""

    def brief(target, request, *arguments):
        request = request._replace(draws=60, tune=40, chains=2, nuts={"target_accept": 0.8})
        return sample_until_sound(target, request, *arguments)

    monkeypatch.setattr("pmjoint.sampling.sample.sample_until_sound", brief)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pj.ConvergenceWarning)
        yield
