"""Compares runs of Lightning and the Hugging Face Trainer with those of a dense model."""

import accelerate
import lightning
import pytest
import torch
import transformers
from lightning.pytorch import callbacks
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import nn

import jaxsparse_torch
from tests.bridge.helpers import assert_close

IDS = torch.tensor([[1, 1], [3, 1], [4, 0], [3, 3]] * 2)


class Model(lightning.LightningModule):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 1)

    def forward(self, input_ids):
        return {"loss": (self.head(self.table(input_ids)) - 3).square().sum()}

    def training_step(self, ids):
        return self(ids)

    def configure_optimizers(self):
        module = jaxsparse_torch if self.table.sparse else torch.optim
        return module.Adagrad(self.parameters(), lr=0.5, initial_accumulator_value=1.0)


class DenseRowWiseAdagrad(torch.optim.Optimizer):
    """Steps a dense table by the formula, as an oracle that shares no code with the bridge."""

    def __init__(self, table, lr):
        super().__init__([table], {"lr": lr})
        self.table, self.sums = table, torch.zeros(len(table), 1)

    @torch.no_grad()
    def step(self):
        self.sums += self.table.grad.square().mean(1, keepdim=True)
        self.table -= self.param_groups[0]["lr"] * self.table.grad / (self.sums.sqrt() + 1e-8)


def falling(count):
    return 1 - count / 4


class CombinedModel(Model):
    def configure_optimizers(self):
        optimizer = jaxsparse_torch.CombinedOptimizer(
            [
                jaxsparse_torch.RowWiseAdagrad(self.table.parameters(), lr=0.5),
                torch.optim.Adam(self.head.parameters(), lr=0.1),
            ]
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, falling)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


def four_clipped_steps_by_hand():
    """Returns the weights of a dense model that two separate optimizers train on all of IDS."""
    model = Model(False)
    optimizers = [
        DenseRowWiseAdagrad(model.table.weight, lr=0.5),
        torch.optim.Adam(model.head.parameters(), lr=0.1),
    ]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(own, falling) for own in optimizers]
    for _ in range(4):
        model.zero_grad()
        model(IDS)["loss"].backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        for stepper in optimizers + schedulers:
            stepper.step()
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.fixture(autouse=True)
def _clipping():
    jaxsparse_torch.enable_sparse_clipping()


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightning_clips_and_accumulates(algorithm):
    models = Model(True), Model(False)
    for model in models:
        clipping = {"gradient_clip_val": 0.5, "gradient_clip_algorithm": algorithm}
        trainer = lightning.Trainer(
            max_epochs=2, accumulate_grad_batches=2, barebones=True, **clipping
        )
        trainer.fit(model, torch.utils.data.DataLoader(IDS, batch_size=2))
    assert not models[0].table.weight.equal(Model(True).table.weight)
    assert_close(*(nn.utils.parameters_to_vector(model.parameters()) for model in models))


class DecayingModel(Model):
    """Trains with AdamW, and records what each validation reads."""

    def configure_optimizers(self):
        self.validated = []
        if not self.table.sparse:
            return torch.optim.AdamW(self.parameters(), lr=0.1, weight_decay=0.5)
        optimizer = jaxsparse_torch.ExactAdamW(self.parameters(), lr=0.1, weight_decay=0.5)
        optimizer.attach(self)
        return optimizer

    def validation_step(self, ids):
        self.validated.append(self.table(ids))


AVERAGERS = {
    "every step": callbacks.WeightAveraging,
    "every third step": lambda: callbacks.EMAWeightAveraging(decay=0.5, update_every_n_steps=3),
    "every epoch": lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=1),
}


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("name", AVERAGERS)
def test_lightning_averages_the_weights_of_dense_adamw(name, validates):
    found = []
    for model in DecayingModel(True), DecayingModel(False):
        trainer = lightning.Trainer(
            max_epochs=3,
            callbacks=AVERAGERS[name](),
            limit_val_batches=int(validates),
            barebones=True,
        )
        data = torch.utils.data.DataLoader(IDS, batch_size=2)
        trainer.fit(model, data, torch.utils.data.DataLoader(torch.arange(9), batch_size=9))
        assert len(model.validated) == 3 * validates
        found.append(torch.cat([*model.validated, model.state_dict()["table.weight"]]))
    assert_close(*found, 1e-4)


@pytest.mark.parametrize("limit", [0.5, 0])
def test_the_trainer_logs_the_dense_norms_and_resumes(limit, tmp_path):
    def train(sparse, **resume):
        model = Model(sparse)
        arguments = transformers.TrainingArguments(
            tmp_path / str(sparse),
            max_steps=4,
            max_grad_norm=limit,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_steps=2,
            report_to=[],
            use_cpu=True,
        )
        data, optimizers = [{"input_ids": ids} for ids in IDS], (model.configure_optimizers(), None)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(**resume)
        norms = torch.tensor([entry["grad_norm"] for entry in trainer.state.log_history[:4]])
        return torch.cat([norms, nn.utils.parameters_to_vector(model.parameters())])

    expected = train(False)
    assert_close(train(True), expected)
    assert_close(train(True, resume_from_checkpoint=str(tmp_path / "True/checkpoint-2")), expected)


def test_lightning_clips_schedules_and_resumes_a_combined_optimizer(tmp_path):
    def fit(epochs, **resume):
        model = CombinedModel(True)
        trainer = lightning.Trainer(max_epochs=epochs, gradient_clip_val=0.5, barebones=True)
        trainer.fit(model, torch.utils.data.DataLoader(IDS, batch_size=len(IDS)), **resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return nn.utils.parameters_to_vector(model.parameters())

    expected = four_clipped_steps_by_hand()
    assert_close(fit(4), expected)
    assert not fit(2).allclose(expected)
    assert_close(fit(4, ckpt_path=tmp_path / "2.ckpt", weights_only=True), expected)


def test_the_trainer_clips_schedules_and_resumes_a_combined_optimizer(tmp_path):
    def train(**resume):
        model = CombinedModel(True)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=4,  # The Trainer's own schedule then equals `falling`.
            max_grad_norm=0.5,
            per_device_train_batch_size=len(IDS),
            save_steps=2,
            report_to=[],
            use_cpu=True,
        )
        data = [{"input_ids": ids} for ids in IDS]
        optimizers = model.configure_optimizers()["optimizer"], None
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(**resume)
        assert isinstance(trainer.optimizer, accelerate.optimizer.AcceleratedOptimizer)
        return nn.utils.parameters_to_vector(model.parameters())

    expected = four_clipped_steps_by_hand()
    assert_close(train(), expected)
    assert_close(train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), expected)


WRAPPERS = pytest.mark.parametrize(
    "wrap",
    [LightningOptimizer, lambda x: lightning.Fabric(accelerator="cpu").setup_optimizers(x)],
    ids=["Trainer", "Fabric"],
)


def train_rows(table, optimizer, *ids):
    for row in ids:
        optimizer.zero_grad()
        table(torch.tensor([row])).sum().backward()
        optimizer.step()


def ones():
    return jaxsparse_torch.Embedding.from_pretrained(torch.ones(4, 1), freeze=False)


@WRAPPERS
def test_trackers_and_fuse_reach_the_optimizer_behind_lightnings_wrapper(wrap):
    table = ones()
    optimizer = jaxsparse_torch.SGD(table.parameters(), lr=1.0)
    wrap(optimizer).track_average(0.75), wrap(optimizer).track_changes()
    wrap(optimizer).fuse(table), wrap(optimizer).take_changes()
    train_rows(table, optimizer, 1)
    table.weight.data[2] = 5
    wrap(optimizer).reset_rows(table.weight, [2])
    (changes,) = wrap(optimizer).take_changes()["optimizers"]
    assert (changes["optimizer"], changes["params"][0]["rows"].tolist()) == ("SGD", [1, 2])
    with wrap(optimizer).averaged():
        assert_close(table.weight.detach().flatten(), torch.tensor([1, 0.75, 5, 1]))
    table.weight = nn.Parameter(torch.ones(4, 1))
    with pytest.raises(RuntimeError, match=r"replaced after optimizer\.fuse"):
        optimizer.step()


@WRAPPERS
def test_weights_that_are_loaded_take_no_pending_steps_behind_lightnings_wrapper(wrap):
    table = ones()
    optimizer = jaxsparse_torch.ExactAdamW(table.parameters(), lr=0.1)
    wrap(optimizer).attach(table)
    train_rows(table, optimizer, 0, 1, 2)
    table.load_state_dict(ones().state_dict())
    optimizer.catch_up()
    assert table.weight.equal(ones().weight)
