"""Checkpoints as Lightning and transformers' Trainer write them.

The files in `trainer` are from two steps of Trainer 5.27 on a tiny GPT-2. They are stored because
it takes long to import.
"""

import argparse
import random
import warnings
from pathlib import Path

import numpy as np
import pytest

import storage_core as sc
from tests.support.parts import need_module

torch = need_module("torch")
TRAINER = Path(__file__).with_name("trainer")


@pytest.fixture(scope="module")
def lightning_run(tmp_path_factory):
    """Give a folder with one checkpoint, and what torch reads from that."""
    folder = tmp_path_factory.mktemp("lightning")
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        lightning, omegaconf = need_module("pytorch_lightning"), need_module("omegaconf")

        class Model(lightning.LightningModule):
            def __init__(self, options, root, config, loss, mean):
                super().__init__()
                self.save_hyperparameters(logger=False)
                self.layer = torch.nn.Linear(3, 2)

            def training_step(self, batch):
                return self.hparams.loss(self.layer(batch), torch.tensor([1]))

            def configure_optimizers(self):
                optimizer = torch.optim.Adam(self.parameters())
                return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

        model = Model(
            argparse.Namespace(lr=0.1),
            Path("data"),
            omegaconf.OmegaConf.create({"model": {"layers": [{"width": 2}]}}),
            torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0])),
            np.arange(3.0),
        )
        lightning.Trainer(
            accelerator="cpu",
            max_steps=2,
            logger=False,
            enable_progress_bar=False,
            callbacks=[lightning.callbacks.ModelCheckpoint(folder)],
        ).fit(model, torch.utils.data.DataLoader(torch.ones(2, 3)))
    [file] = folder.iterdir()
    return folder, torch.load(file, weights_only=False)


def test_a_lightning_folder_loads(lightning_run):
    folder, theirs = lightning_run
    tensors = sc.load(folder)
    expected = {
        "state_dict.layer.weight": theirs["state_dict"]["layer.weight"],
        "optimizer_states.0.state.1.exp_avg": theirs["optimizer_states"][0]["state"][1]["exp_avg"],
        "hyper_parameters.loss.weight": [1, 2],
        "hyper_parameters.mean": [0, 1, 2],
    }
    for name, values in expected.items():
        assert np.array_equal(tensors[name].numpy(), values), name


def test_a_lightning_checkpoint_keeps_its_tree(lightning_run):
    folder, theirs = lightning_run
    ours = sc.load(folder, nested=True)
    assert list(ours) == list(theirs)
    for key in ("global_step", "loops", "lr_schedulers"):
        assert ours[key] == theirs[key]
    settings = ours["hyper_parameters"]
    assert (settings["options"].state, settings["root"].args) == ({"lr": 0.1}, ("data",))
    assert settings["config"].name == "omegaconf.dictconfig.DictConfig"


def test_a_trainers_random_state_is_restored():
    state = sc.load(TRAINER / "rng_state.pth", nested=True)
    theirs = torch.load(TRAINER / "rng_state.pth", weights_only=False)
    random.Random().setstate(state["python"])
    assert state["python"] == theirs["python"]
    assert np.array_equal(state["numpy"][1].numpy(), theirs["numpy"][1])
    assert np.array_equal(state["cpu"].numpy(), theirs["cpu"])


def test_a_trainers_arguments_are_read_without_transformers():
    arguments = sc.load(TRAINER / "training_args.bin", nested=True)
    assert arguments.name == "transformers.training_args.TrainingArguments"
    assert arguments.state["max_steps"] == 2
    assert arguments.state["lr_scheduler_type"].args == ("linear",)
