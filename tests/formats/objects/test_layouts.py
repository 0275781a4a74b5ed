"""Where the rows are in JSON, pickles and npz, and the flags that are asked for when that is unclear."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import plain
import pytest
from objects import columns, dump, pack, refusal, same
from shell import words

import h5pack

FRAME = pd.DataFrame({"n": [4, 5, 6], "share": [0.5, np.nan, 2.0], "kind": ["owl", "cat", "owl"]})
ROWS = {"data": FRAME[["n", "share"]].to_numpy(), "kind": list(FRAME["kind"])}
GRID = np.arange(24.0).reshape(8, 3)


def as_json(value, path="in.json", **style):
    Path(path).write_text(json.dumps(value, default=np.ndarray.tolist, **style))
    return path


def as_npz(value, path="in.npz"):
    with open(path, "wb") as file:
        np.savez(file, **value)
    return path


def shards(save, values):
    return [save(value, f"{n}.{'json' if save is as_json else 'bin'}") for n, value in enumerate(values)]


def follow(sources):
    """Convert with the first flags that the refusal advises."""
    drop = re.search(r"--concat(?: --drop (.*?))? gives", refusal(sources))[1]
    return pack(sources, concat=True, **({"drop": words(drop)[0]} if drop else {}))


both = pytest.mark.parametrize("save", [as_json, dump])
all_three = pytest.mark.parametrize("save", [as_json, dump, as_npz])


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "records", "split", "table", "index", "values"])
def test_every_json_layout_of_pandas_gives_the_rows_of_the_frame(orient, indent):
    FRAME.to_json("a.json", orient=orient, indent=indent)
    rows = pack("a.json")
    if orient == "values":
        rows["kind"] = rows.pop("c2")
    if orient == "index":
        assert rows.pop("key") == ["0", "1", "2"]
    same(rows, **ROWS)
    assert columns() == (["c0", "c1"] if orient == "values" else ["n", "share"])


@pytest.mark.parametrize("orient", ["dict", "split", "tight", "records"])
def test_a_frame_that_was_pickled_as_a_dict(orient):
    same(pack(dump(FRAME.to_dict(orient))), **ROWS)


@pytest.mark.parametrize("orient", ["columns", "split", "table"])
@pytest.mark.parametrize(
    "index", [[7, 3, 5], list("pqr"), pd.date_range("2020", periods=3)], ids=["numbers", "words", "days"]
)
def test_a_json_frame_keeps_its_index(orient, index):
    FRAME.set_axis(index).to_json("a.json", orient=orient, date_format="iso")
    rows = pack("a.json")
    assert list(rows.pop("index")) == list(index)
    same(rows, **ROWS)


@pytest.mark.parametrize("orient", ["columns", "split", "table"])
@pytest.mark.parametrize("seed", range(4))
def test_json_shards_of_a_frame_hold_what_pandas_reads(orient, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.integers(0, 64, (150, 1 + seed)) / 8).add_prefix("f")
    paths = [f"{start}.json" for start in (0, 120)]
    for path, part in zip(paths, (frame[:120], frame[120:]), strict=True):
        part.to_json(path, orient=orient)
    read = pd.concat(pd.read_json(path, orient=orient, dtype=False) for path in paths)
    same(pack(paths), data=read.to_numpy(), index=read.index.to_numpy())


def test_a_json_frame_with_lists_and_a_json_series():
    pd.DataFrame({"v": GRID.tolist()}).to_json("a.json")
    same(pack("a.json"), v=GRID)
    for orient in ("index", "split"):
        pd.Series(GRID[:, 0]).to_json("a.json", orient=orient)
        assert np.array_equal(pack("a.json")["data"], GRID[:, :1])


@pytest.mark.parametrize("names", [None, [f"p{n}" for n in range(12)]])
def test_a_frame_that_reads_as_well_turned_needs_a_flag(names):
    grid = GRID.reshape(12, 2)
    pd.DataFrame(grid, names, names and ["a", "b"]).to_json("a.json")
    assert re.search("--concat.*12 rows.*--keyed.*2 rows", refusal("a.json"))
    assert np.array_equal(pack("a.json", concat=True)["data"], grid)
    assert np.array_equal(pack("a.json", keyed=True)["data"], grid.T)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("rows", [2, 3, 8])
def test_a_small_frame_of_one_type_is_told_from_records_by_its_spacing(rows, indent):
    frame = pd.DataFrame(GRID[:rows], list("pqrstuvw")[:rows], ["a", "b", "c"])
    frame.to_json("a.json", indent=indent)
    assert "--concat" in refusal("a.json")
    same(pack("a.json", concat=True), data=GRID[:rows], index=list(frame.index))
    same(pack(as_json(frame.to_dict("index"), indent=indent)), data=GRID[:rows], key=list(frame.index))


def test_a_wide_frame_of_numbered_rows_and_columns_needs_a_flag():
    grid = np.arange(600.0).reshape(3, 200)
    pd.DataFrame(grid).to_json("a.json")
    assert "--concat" in refusal("a.json")
    same(pack("a.json", concat=True), data=grid)


@all_three
def test_the_training_curves_of_several_runs_are_no_parts(save):
    run = {"train_loss": GRID[:, 0], "val_loss": GRID[:2, 1]}
    same(pack(shards(save, [run] * 2)), **{name: np.stack([curve] * 2) for name, curve in run.items()})


def test_json_pairs_of_a_vector_and_a_label_are_two_columns():
    same(pack(as_json([[row, n] for n, row in enumerate(GRID)])), c0=GRID, data=np.arange(8)[:, None])


def test_records_under_a_key_are_rows_with_the_scalars_beside_them():
    pages = [
        {"n": 1, "meta": {"by": "me"}, "result": {"items": items}}
        for items in (FRAME[:2].to_dict("records"), [], FRAME[2:].to_dict("records"))
    ]
    with pytest.warns(h5pack.H5packWarning, match="1.json"):
        same(pack(shards(as_json, pages)), **ROWS, n_2=np.ones(3, int), **{"meta.by": ["me"] * 3})


def test_one_of_several_lists_of_records_must_be_chosen():
    path = as_json({"images": [{"id": 1}, {"id": 2}], "boxes": FRAME.to_dict("records")})
    same(follow(path), **ROWS)


@both
def test_an_array_of_lists_is_rows(save):
    same(pack(save(GRID.tolist())), data=GRID)
    same(pack(shards(save, [GRID.tolist()] * 2), stack=True), data=np.stack([GRID] * 2))
    same(pack(save([[1, 2], [3]])), data=[np.array([1, 2]), np.array([3])])
    same(pack(save([[1, "a"], [2, None]])), data=np.array([[1], [2]]), c1=["a", ""])


@both
def test_a_first_list_of_words_above_numbers_is_a_header(save):
    same(
        pack(shards(save, [[["n", "s"], [1, "a"]], [["s", "n"], ["b", 2]]])),
        data=np.array([[1], [2]]),
        s=["a", "b"],
    )
    assert columns() == ["n"]
    same(pack(save([["a", "b"], ["c", None]])), c0=["a", "c"], c1=["b", ""])
    same(pack(save([["a", "NA"], ["c", 1]])), c0=["a", "c"], data=np.array([[np.nan], [1]]))


def test_records_by_name_under_a_key_are_rows():
    value = {"version": 1, "clips": {f"v{n}": {"seconds": n / 2} for n in range(12)}}
    keys, seconds, version = list(value["clips"]), np.arange(12) / 2, np.ones(12, int)
    same(pack(as_json(value)), key=keys, data=seconds[:, None], version=version)
    same(pack(dump(value)), version=version, **{"clips.key": keys, "clips.seconds": seconds})
    same(pack(dump({"version": 1, "items": [{"n": 0}] * 12})), version=version, **{"items.n": 0 * version})


def test_lines_that_are_matrices_stay_one_row_each():
    Path("a.json").write_text(f"{GRID.tolist()}\n" * 2)
    same(pack("a.json"), data=np.stack([GRID] * 2))
    same(pack(as_json(GRID, "a.jsonl")), data=GRID[None])


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_of_scalars_is_read_as_its_pickle(indent):
    same(pack(as_json([1, 2, 3], indent=indent)), data=np.array([[1, 2, 3]]))
    same(pack("in.json", concat=True), data=np.array([1, 2, 3]))
    same(pack(as_json(["a", "b"], indent=indent)), data=["a", "b"])


def test_a_json_object_of_lists_is_one_sample_among_others_and_unclear_alone():
    value = {"x": GRID, "y": np.arange(8)}
    one_row = {name: values[None] for name, values in value.items()}
    assert "--stack" in refusal(as_json(value))
    same(follow("in.json"), **value)
    same(pack("in.json", stack=True), **one_row)
    same(pack(as_json(value, "in.jsonl")), **one_row)
    same(pack(shards(as_json, [value] * 2)), x=np.stack([GRID] * 2), y=np.stack([value["y"]] * 2))


@both
def test_a_few_like_records_give_a_row_each(save):
    sites = [{name: {"count": n, "share": n / 2} for n, name in enumerate(names)} for names in ("ab", "cd")]
    same(pack(save(sites[0])), key=["a", "b"], data=np.array([[0, 0], [1, 0.5]]))
    assert pack(shards(save, sites))["key"] == list("abcd")


@both
def test_like_records_under_the_same_keys_in_every_file_are_fields(save):
    first, *rest = paths = shards(save, [{"at": {"x": n, "y": 0}, "to": {"x": 1, "y": 2}} for n in range(3)])
    rows = pack(paths)
    assert "key" not in rows and {len(values) for values in rows.values()} == {3}
    pack([first, rest[0]])
    h5pack.convert(rest[1], "out.h5", append=True)
    same(plain.read("out.h5"), **rows)


def test_like_dicts_of_arrays_are_fields():
    assert set(pack(dump({"obs": {"a": GRID}, "next_obs": {"a": GRID}}))) == {"obs.a", "next_obs.a"}


def test_samples_by_name_need_a_flag():
    path = dump({f"s{n}": {"x": GRID[0], "y": n} for n in range(30)})
    assert "--keyed" in refusal(path)
    assert pack(path, keyed=True)["x"].shape == (30, 3)


@both
def test_many_keys_name_fields_only_if_the_sources_share_them(save):
    def scores(prefix):
        return {f"{prefix}{n}": n / 2 for n in range(150)}

    assert {len(values) for values in pack(shards(save, [scores("a")] * 2)).values()} == {2}
    paths = shards(save, [scores("a"), scores("b")])
    assert "--keyed" in refusal(paths) and "--keyed" in refusal(paths[0])
    assert len(pack(paths, keyed=True)["key"]) == 300
    assert {len(values) for values in pack(paths[0], stack=True).values()} == {1}


@all_three
@pytest.mark.parametrize("test_rows", [2, 8])
@pytest.mark.parametrize("spelling", ["{}_{}", "{1}{0}", "{1}.{0}"])
def test_training_and_test_arrays_are_converted_one_at_a_time(save, test_rows, spelling):
    parts = {"train": GRID, "test": GRID[:test_rows]}
    arrays = {spelling.format(f, p): x if f == "X" else x[:, 0] for p, x in parts.items() for f in "Xy"}
    path = save(arrays)
    assert f"'train' with 8 rows and 'test' with {test_rows} rows" in refusal(path)
    same(follow(path), **{name: values for name, values in arrays.items() if "train" in name})


@both
def test_parts_in_nested_dicts(save):
    path = save({"train": {"x": GRID, "y": GRID[:, 0]}, "dev": {"x": GRID[:2], "y": GRID[:2, 0]}})
    assert "--drop dev.* " in " ".join(words(refusal(path).partition("--concat")[2]))
    same(follow(path), **{"train.x": GRID, "train.y": GRID[:, 0]})


def test_parts_in_tuples():
    pairs = [(GRID[:n], np.arange(n)) for n in (8, 2, 2)]
    same(follow(dump(tuple(pairs))), **{"part0.x": GRID, "part0.y": np.arange(8)})
    same(follow(dump((*pairs[0], *pairs[1]))), f0=GRID, f1=np.arange(8))
    same(follow(dump(list(map(list, pairs)))), **{"part0.x": GRID, "part0.y": np.arange(8)})
    same(follow(dump({"train": pairs[0], "test": pairs[1]})), **{"train.x": GRID, "train.y": np.arange(8)})
    same(follow(dump((GRID, GRID[:2]))), x=GRID)
    same(pack(dump(list(pairs[0]))), x=GRID, y=np.arange(8))


def test_the_one_part_that_is_left_is_rows():
    sequences = {"train": [GRID, GRID[:5]], "test": [GRID[:2], GRID, GRID[:1]]}
    path = as_npz({name: np.array(rows, object) for name, rows in sequences.items()})
    same(pack(path, drop="test"), train=sequences["train"])


def test_columns_that_speak_of_parts_are_columns():
    for value in (
        {"train_loss": GRID[:, 0], "val_loss": GRID[:, 1]},
        {"x": GRID, "train": GRID, "test": GRID},
    ):
        same(pack(dump(value)), **value)


@pytest.mark.parametrize("save", [dump, as_npz])
def test_files_of_vectors_and_a_label_need_a_flag(save):
    paths = shards(save, [{"ax": GRID[:, 0], "ay": GRID[:, 1], "label": n} for n in range(9)])
    assert re.search("--stack.*--concat", refusal(paths))
    assert pack(paths, stack=True)["ax"].shape == (9, 8)
    assert pack(paths, concat=True)["ax"].shape == (72,)


@all_three
def test_the_only_source_is_not_one_long_row(save):
    value = {"x": np.ones((200, 2)), "y": np.arange(200), "mean": np.ones(2)}
    same(follow(save(value)), x=value["x"], y=value["y"])
    assert pack(save(value), stack=True)["x"].shape == (1, 200, 2)
    assert pack(shards(save, [value] * 2))["x"].shape == (2, 200, 2)


def test_a_file_of_several_long_rows_is_not_alone():
    Path("a.pkl").write_bytes(pickle.dumps({"x": np.ones(200), "y": 1}) * 2)
    same(pack("a.pkl"), x=np.ones((2, 200)), y=np.array([1, 1]))


def test_a_lone_long_vector_is_one_row_with_a_warning():
    with pytest.warns(h5pack.H5packWarning, match="--concat"):
        assert pack(dump(np.ones(20_000)))["data"].shape == (1, 20_000)


@pytest.mark.parametrize("count", [3, 150])
def test_labels_may_be_a_json_object(count):
    paths = shards(dump, [GRID[0]] * 3)
    labels = as_json({str(n): 10 * n for n in range(count)}, "labels.json")
    same(pack(paths, labels=labels), data=np.stack([GRID[0]] * 3), label=np.array([0, 10, 20]))
