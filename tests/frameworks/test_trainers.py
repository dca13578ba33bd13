"""Compares Lightning and the Hugging Face Trainer with a dense model under torch's Adagrad."""

import lightning
import pytest
import torch
import transformers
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
