"""The loader under Lightning and accelerate with their default settings, in one process and in two."""

import json
import os
import re
import socket
import subprocess
import sys
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from shell import QUICKEST_START

import h5pack

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = 43  # neither ranks nor batches divide it
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def store():
    with h5pack.Writer("a.h5") as writer:
        writer.extend({"n": np.arange(ROWS)})
    with h5pack.open("a.h5") as store:
        yield store


def expected(store, *epochs, shuffle=True, **options):
    batches = (store.batches(8, shuffle=shuffle, epoch=epoch, **options) for epoch in epochs)
    return [rows for epoch in batches for rows in rows_of(epoch)]


def rows_of(batches):
    return [batch["n"].tolist() for batch in batches]


def make_loader(shuffle=True, size=8, **options):
    return h5pack.torch.loader(h5pack.open("a.h5"), size, shuffle=shuffle, **options)


def make_model():
    """It notes the rows of its steps, and makes its own loaders if it is given none."""

    class Model(pytest.importorskip("lightning").LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.trained, self.validated = torch.nn.Linear(1, 1), [], []

        def train_dataloader(self):
            return make_loader(num_workers=1, multiprocessing_context=QUICKEST_START)

        def val_dataloader(self):
            return make_loader(shuffle=False)

        def training_step(self, batch, number):
            self.trained.append(rows_of(batch) if isinstance(batch, list) else batch["n"].tolist())
            return self.layer(torch.ones(1)).sum()

        def validation_step(self, batch, number):
            if not self.trainer.sanity_checking:
                self.validated.append(batch["n"].tolist())

        def predict_step(self, batch, number):
            return batch["n"].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Model()


def fit(loader, resume=None, **options):
    """Three epochs, with checkpoints within and after each."""
    lightning, model = pytest.importorskip("lightning"), make_model()
    checkpoint = lightning.pytorch.callbacks.ModelCheckpoint
    callbacks = [
        checkpoint("saved", "{epoch}", save_top_k=-1),
        checkpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=2),
    ]
    trainer = lightning.Trainer(max_epochs=3, callbacks=callbacks, **QUIET, **options)
    trainer.fit(model, loader, ckpt_path=resume and f"saved/{resume}.ckpt")
    return model


def test_lightning_resumes_with_the_batches_of_an_unbroken_run(store):
    unbroken = fit(make_loader())
    assert unbroken.trained == expected(store, 0, 1, 2)
    assert unbroken.validated == expected(store, 0, 1, 2, shuffle=False)
    for checkpoint, done in {"epoch=0": 6, "epoch=1": 12, "step=2": 2, "step=8": 8, "step=12": 12}.items():
        assert fit(make_loader(), checkpoint).trained == unbroken.trained[done:], checkpoint


def test_lightning_resumes_a_loader_that_it_goes_round_twice_in_an_epoch(store):
    unbroken = fit([make_loader(), make_loader(size=16)]).trained
    for step in (4, 6, 10):
        assert fit([make_loader(), make_loader(size=16)], f"step={step}").trained == unbroken[step:]


def test_lightning_resumes_under_another_size_with_every_row_or_refuses(store):
    first = fit(make_loader()).trained[:2]
    rest = fit(make_loader(size=4), "step=2").trained[:7]
    assert sorted(row for rows in first + rest for row in rows) == list(range(ROWS))
    with pytest.raises(h5pack.UsageError, match="same batch_size="):
        fit(make_loader(size=16), "step=2")


def test_lightning_predicts_every_row_and_overfits_the_same_ones(store):
    trainer = pytest.importorskip("lightning").Trainer(enable_checkpointing=False, **QUIET)
    loader = make_loader(shuffle=False, drop_last=True)
    assert trainer.predict(make_model(), loader) == expected(store, 0, shuffle=False)
    assert fit(make_loader(), overfit_batches=1).trained == [list(range(8))] * 3


def test_accelerate_gives_the_same_batches(store):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    loader = accelerator.prepare(make_loader())
    assert len(loader) == 6 and rows_of(loader) + rows_of(loader) == expected(store, 0, 1)
    loader.set_epoch(5)
    assert rows_of(accelerator.skip_first_batches(loader, 2)) == expected(store, 5)[2:]
    skipping = accelerator.skip_first_batches(loader, 2)
    next(iter(skipping))
    assert skipping.state_dict()["batches"] == 3


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("framework", ["accelerate", "Fabric"])
def test_a_state_is_saved_and_loaded_on_either_side_of_wrapping(store, framework, workers):
    if framework == "accelerate":
        wrap = pytest.importorskip("accelerate").Accelerator(cpu=True).prepare
    else:
        wrap = pytest.importorskip("lightning").Fabric(accelerator="cpu", devices=1).setup_dataloaders
    loader, unbroken = make_loader(num_workers=workers), expected(store, 3, 4)
    loader.set_epoch(3)
    wrapped = wrap(loader)
    states = [loader.state_dict() for _ in wrapped]
    assert loader.epoch == 4 and [state["batches"] for state in states[:5]] == [1, 2, 3, 4, 5]
    loader.load_state_dict(states[1])
    assert rows_of([*wrapped, *wrapped]) == unbroken[2:]
    for done, state in [(3, states[2]), (6, states[5]), (6, states[4] | {"batches": 6})]:
        before, after = make_loader(), make_loader()
        before.load_state_dict(state)
        both = wrap(before), wrap(after)
        after.load_state_dict(state)
        for wrapped in both:
            assert rows_of([*wrapped, *wrapped])[: 12 - done] == unbroken[done:]


@pytest.mark.parametrize("library", ["jax", "keras"])
def test_the_recipes_of_the_manual_learn(library):
    """They are fenced as `py`, which test_docs.py leaves alone, because neither library is required."""
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    page = (Path(__file__).parent.parent / "docs/training.md").read_text(encoding="utf-8")
    setup = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0]
    [recipe] = re.findall(rf"^```py\n(import {library}\n.*?)^```", page, re.M | re.S)
    guess = {"jax": "w.sum()", "keras": "model.predict(np.ones((1, 8))).item()"}[library]
    script = f"{setup}{recipe}assert abs({guess} - store['y'].stats().mean) < 0.2"
    backend = {"KERAS_BACKEND": "jax" if find_spec("jax") else "torch", "KERAS_HOME": os.getcwd()}
    subprocess.run([sys.executable, "-c", script], env=os.environ | backend, check=True)


@pytest.mark.posix("under Wine it does not finish in five minutes, for a cause that is not known")
def test_two_processes(store):
    """Starting them is slow, so one pair runs everything in `run_rank`."""
    for library in ("lightning", "accelerate"):
        pytest.importorskip(library)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, __file__], env=os.environ | shared | {"RANK": n, "LOCAL_RANK": n})
        for n in "01"
    ]
    try:
        assert [each.wait(240) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    for rank in range(2):
        own = {"rank": rank, "world_size": 2}
        even = {epoch: expected(store, epoch, **own) for epoch in (0, 1, 4)}
        for epoch, batches in even.items() if rank == 0 else ():  # it is a row short
            batches[-1].append(expected(store, epoch, rank=1, world_size=2)[-1][-1])
        assert json.loads(Path(f"{rank}.json").read_text()) == {
            "by hand, made before": expected(store, 0, **own),
            "by hand, resumed": expected(store, 0, 1, **own),
            "accelerate, made before": even[0] + even[1],
            "accelerate, made after": even[0] + even[1],
            "accelerate, skipping": even[4][1:],
            "accelerate, resumed": even[4][2:],
            "accelerate, uneven": expected(store, 0, **own),
            "Fabric, resumed": expected(store, 4, 5, **own)[2:],
            "Lightning, made before": expected(store, 0, 1, 2, **own),
            "Lightning, made in hooks": expected(store, 0, 1, 2, **own),
            "Lightning, validation": expected(store, 0, 1, 2, shuffle=False, **own),
            "Lightning, resumed": expected(store, 0, 1, 2, **own)[4:],
            "Lightning, predictions": expected(store, 0, shuffle=False, **own),
        }


def run_rank():
    import accelerate
    import lightning

    early, seen = [make_loader() for _ in range(4)], {}
    accelerator = accelerate.Accelerator(cpu=True)
    seen["by hand, made before"] = rows_of(early.pop())

    loader = make_loader(num_workers=1, multiprocessing_context=QUICKEST_START)
    first, state = next(iter(loader)), [loader.state_dict()]
    torch.distributed.broadcast_object_list(state)
    loader = make_loader()
    loader.load_state_dict(state[0])
    seen["by hand, resumed"] = rows_of([first, *loader, *loader])

    later = make_loader(num_workers=2, multiprocessing_context=QUICKEST_START, persistent_workers=True)
    for made, loader in {"before": early.pop(), "after": later}.items():
        loader = accelerator.prepare(loader)
        assert len(loader) == 3
        seen[f"accelerate, made {made}"] = rows_of([*loader, *loader])
    for each in (loader, *(accelerator.prepare(make_loader(size=size)) for size in (1, 7))):
        tensors = [accelerator.gather_for_metrics(batch["n"]).tolist() for batch in each]
        objects = [accelerator.gather_for_metrics(batch["n"].tolist()) for batch in each]
        for gathered in (tensors, objects):
            assert sorted(row for rows in gathered for row in rows) == list(range(ROWS))
    loader.set_epoch(4)
    seen["accelerate, skipping"] = rows_of(accelerator.skip_first_batches(loader, 1))
    list(islice(loader, 2))
    state, resumed = later.state_dict(), make_loader()
    loader = accelerator.prepare(resumed)
    resumed.load_state_dict(state)
    seen["accelerate, resumed"] = rows_of(loader)
    prepare = accelerate.data_loader.prepare_data_loader
    seen["accelerate, uneven"] = rows_of(prepare(make_loader(), even_batches=False))
    if accelerator.is_main_process:  # which alone reads
        with pytest.raises(h5pack.UsageError, match="dispatch_batches"):
            list(prepare(make_loader(), accelerator.device, put_on_device=True, dispatch_batches=True))

    fabric, resumed = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2), make_loader()
    fabric.launch()
    loader = fabric.setup_dataloaders(resumed)
    resumed.load_state_dict(state)
    seen["Fabric, resumed"] = rows_of([*loader, *loader])
    assert resumed.epoch == 6

    ddp = {"strategy": "ddp", "devices": 2}
    seen["Lightning, made before"] = fit(early.pop(), **ddp).trained
    seen["Lightning, resumed"] = fit(early.pop(), "step=4", **ddp).trained
    model = fit(None, **ddp)
    seen["Lightning, made in hooks"], seen["Lightning, validation"] = model.trained, model.validated
    trainer = lightning.Trainer(**QUIET, **ddp)
    seen["Lightning, predictions"] = trainer.predict(make_model(), make_loader(shuffle=False))
    Path(f"{accelerator.process_index}.json").write_text(json.dumps(seen))
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    run_rank()
