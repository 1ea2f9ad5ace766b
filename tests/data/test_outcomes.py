import pytest

from pmjoint.errors import DataError, SpecError


@pytest.mark.parametrize(
    "flags", [[0, 1, 1, 0, 1], [False, True, True, False, True], ["No", "yes", "YES", "no", "yes"]]
)
def test_event_alone(study, flags):
    study.subjects["died"] = flags
    data = study.read(cause=None, event="died", censored=0, unknown=None)
    assert data.causes == ("event",)
    assert data.possible(["event"]).tolist() == [[0], [1], [1], [0], [1]]


def test_true_and_false_as_causes(study):
    study.subjects["status"] = [False, True, True, False, True]
    data = study.read(censored=0, unknown=None)
    assert data.possible([True]).ravel().tolist() == study.subjects["status"].tolist()


@pytest.mark.parametrize("no_event", [None, "alive"])
def test_an_event_with_a_blank_cause_is_unknown(study, no_event):
    study.subjects["status"] = [no_event, "death", "relapse", None, "death"]
    study.subjects["ended"] = [0, 1, 1, 1, 1]
    data = study.read(event="ended", unknown=None)
    assert study.is_clean(data)
    assert data.outcome[3] == "unknown"


def test_event_and_cause_must_agree(study):
    study.subjects["ended"] = [1, 0, 1, 1, 1]
    message = study.error(event="ended")
    assert "says an event ('alive') for id 1." in message
    assert "says no event ('death') for id 2." in message


def test_event_must_be_yes_or_no(study):
    study.subjects["ended"] = [1, 2, 2, 1, None]
    message = study.error(cause=None, event="ended", censored=0, unknown=None)
    assert "neither yes nor no ('2') for id 2, 7." in message
    assert "blank for id 30." in message


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        (dict(cause=None), "Name the outcome's column"),
        (dict(cause=None, event="age", censored=1, unknown=None), "labels of the cause= column"),
        (dict(unknown="Alive"), "both"),
        (dict(unknown={"unknown": []}), "no possible cause"),
        (dict(cause=["death"]), "names of columns"),
        (dict(time=None), "visits=None"),
    ],
)
def test_contradictory_arguments(study, changes, advice):
    with pytest.raises(SpecError, match=advice):
        study.read(**changes)


def test_a_blank_cause_is_not_guessed(study):
    study.subjects.loc[1, "status"] = None
    message = study.error()
    for part in ("'status' is blank for id 2.", "censored=", "unknown=", "event="):
        assert part in message


def test_several_labels_for_censoring(study):
    data = study.read(censored=["alive", "relapse"])
    assert data.possible(["death"]).ravel().tolist() == [0, 1, 0, 1, 1]


def test_a_partly_known_cause(study):
    study.subjects.loc[0, "status"] = "stroke"
    data = study.read(unknown={"Unknown": ["Death", "stroke"]})
    assert data.possible(["stroke", "relapse", "death"])[3].tolist() == [True, False, True]
    with pytest.raises(DataError, match=r"'strok' .* has no hazard"):
        study.read(unknown={"unknown": ["death", "strok"]}).possible(data.causes)


def test_causes_and_hazards_must_match(study):
    with pytest.raises(DataError) as caught:
        study.read().possible(["death", "relaps"])
    no_hazard, no_event = caught.value.problems
    assert "'relapse' of column 'status' (id 7) has no hazard" in no_hazard
    assert "'relaps' has no event" in no_event
    assert "Causes found: 'death', 'relapse'" in no_event
    with pytest.raises(SpecError, match="same cause"):
        study.read().possible(["death", "Death", "relapse"])


def test_undeclared_censoring_is_not_taken_for_a_cause(study):
    with pytest.raises(DataError, match=r"'alive' .* censored="):
        study.read(censored=0).possible(["death", "relapse"])


def test_held_out_subjects_may_lack_a_cause(study):
    held_out = study.read().subset([1, 3])
    assert held_out.causes == ("death",)
    possible = held_out.possible(["relapse", "death"], require_events=False)
    assert possible.tolist() == [[0, 1], [1, 1]]


def test_a_column_of_free_text_is_no_cause(study):
    subjects = study.subjects.sample(200, replace=True, random_state=0)
    subjects = subjects.assign(id=range(200), status=range(200))
    assert "200 different labels" in study.error(None, subjects)
