"""Episodes as they are recorded: T + 1 observations beside T actions, with scalars and attributes."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest
from objects import dump, pack, refusal, same

import h5pack

STEPS = (4, 6)


def episode(steps):
    state = np.arange(2.0 * steps + 2).reshape(-1, 2)
    return {
        "action": np.arange(steps),
        "obs": {"state": state},
        "goal": np.full(2, steps / 2),
        "task": f"t{steps}",
    }


def flat(steps, mark):
    values = episode(steps)
    return {
        **{key: values[key] for key in ("action", "goal", "task")},
        f"obs{mark}state": values["obs"]["state"],
    }


def write_hdf5(path, steps):
    with h5py.File(path, "w") as file:
        file.update(flat(steps, "/"))


WRITERS = {
    "h5": write_hdf5,
    "npz": lambda path, steps: np.savez(path, **flat(steps, ".")),
    "pkl": lambda path, steps: dump(episode(steps), path),
    "json": lambda path, steps: Path(path).write_text(json.dumps(episode(steps), default=np.ndarray.tolist)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_one_array_sets_the_rows_in_every_format(kind):
    paths = [f"{steps}.{kind}" for steps in STEPS]
    for path, steps in zip(paths, STEPS, strict=True):
        WRITERS[kind](path, steps)
    assert "--rows-like action" in refusal(paths, concat=True)
    expected = {
        "action": np.concatenate([np.arange(steps) for steps in STEPS]),
        "obs.state": np.concatenate([episode(steps)["obs"]["state"][:-1] for steps in STEPS]),
        "goal": np.repeat([[2.0, 2], [3, 3]], STEPS, axis=0),
        "task": ["t4"] * 4 + ["t6"] * 6,
    }
    same(pack(paths, rows_like="action"), **expected)
    notes = h5pack.convert(paths, "notes.h5", rows_like="action")["notes"]
    assert {"stored without the last step: 'obs.state'", "stored whole on every row: 'goal'"} <= set(notes)
    assert "no array 'task'" in refusal(paths, rows_like="task")


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("lengths", [(4, 2), (1, 4)])
def test_a_goal_that_is_as_long_as_an_episode_by_chance(kind, lengths):
    paths = [f"{steps}.{kind}" for steps in lengths]
    for path, steps in zip(paths, lengths, strict=True):
        WRITERS[kind](path, steps)
    assert refusal(paths, rows_like="action").endswith("--repeat goal")
    goals = np.repeat([episode(steps)["goal"] for steps in lengths], lengths, axis=0)
    np.testing.assert_array_equal(pack(paths, rows_like="action", repeat="goal")["goal"], goals)
    h5pack.convert(paths[lengths.index(4)], "grown.h5", rows_like="action")
    assert h5pack.convert(paths, "grown.h5", append=True, repeat="goal")["rows"] == sum(lengths)
    assert "no array 'gaol' to repeat" in refusal(paths, rows_like="action", repeat="gaol")
    with pytest.raises(h5pack.UsageError, match="needs --rows-like"):
        pack(paths, repeat="goal")


def test_sources_that_are_no_episode_are_refused():
    record = {"action": [1, 2], "state": [1, 2, 3]}
    Path("in.jsonl").write_text(2 * f"{json.dumps(record)}\n")
    for path in ("in.jsonl", dump([record, record], "list.pkl"), dump(np.eye(2), "array.pkl")):
        assert "a table, records or a single array" in refusal(path, rows_like="action")


def test_a_transform_may_even_out_the_lengths():
    def cut(fields, path):
        return {"action": fields["action"], "state": fields["obs.state"][1:]}

    rows = pack(dump(episode(4)), concat=True, transform=cut)
    same(rows, action=np.arange(4), state=episode(4)["obs"]["state"][1:])


def test_a_sample_keeps_its_scalars_and_its_arrays_of_any_length():
    for steps in STEPS:
        write_hdf5(f"{steps}.h5", steps)
    rows = pack(["4.h5", "6.h5"], ragged=True)
    assert list(rows["task"]) == ["t4", "t6"] and [len(row) for row in rows["obs.state"]] == [5, 7]
    same(pack("4.h5", stack=True, drop="obs.*,goal"), action=np.arange(4)[None], task=["t4"])


def test_attributes_go_on_every_row():
    with h5py.File("in.h5", "w") as file:
        file.attrs["robot"] = np.bytes_("arm")
        for number in range(2):
            file[f"demo{number}/action"] = np.zeros(2)
            file[f"demo{number}/action"].attrs["rate"] = 50
            file[f"demo{number}"].attrs.update(success=bool(number), gains=[0.5, number])
    [note] = h5pack.convert("in.h5", "plain.h5", from_group="demo*")["notes"]
    assert "'gains', 'success'; --attr" in note
    expected = {"success": np.repeat([False, True], 2), "gains": np.repeat([[0.5, 0], [0.5, 1]], 2, axis=0)}
    rows = pack("in.h5", from_group="demo*", attr=["success,gains", "robot", "action@rate"])
    same(rows, action=np.zeros(4), robot=["arm"] * 4, **expected, **{"action@rate": np.full(4, 50)})
    assert "no attribute 'sucess', only 'gains'" in refusal("in.h5", from_group="demo*", attr="sucess")


def test_a_repeated_array_keeps_its_axes():
    with h5py.File("in.h5", "w") as file:
        file["signal"], file["mixing"] = np.zeros((2, 9)), np.arange(6).reshape(2, 3)
    rows = pack("in.h5", axis=1, rows_like="signal")
    same(rows, signal=np.zeros((9, 2)), mixing=np.tile(np.arange(6).reshape(2, 3), (9, 1, 1)))
