"""Fits that many tests share. Each is made once per run, whichever worker asks first."""

import filelock
import pytest

import pmjoint as pj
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
