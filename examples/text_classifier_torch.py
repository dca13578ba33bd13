"""Trains the text classifier in PyTorch, with the `EmbeddingBag` and `Adam` of `jaxsparse_torch`."""

import statistics
import time

import torch
from torch import Tensor, nn
from tqdm import tqdm

import jaxsparse_torch
from common import text_task
from common.text_task import LEARNING_RATE, ROWS, WIDTH, Split


class Classifier(nn.Module):
    """Averages the rows of a text's n-grams, and scores each label with a linear layer."""

    def __init__(
        self, classes: int, layer: type[nn.EmbeddingBag] = jaxsparse_torch.EmbeddingBag
    ) -> None:
        super().__init__()
        zeros = torch.zeros(ROWS, WIDTH)
        self.bag = layer.from_pretrained(zeros, freeze=False, mode="mean", sparse=True)
        self.head = nn.Linear(WIDTH, classes)

    def forward(self, ids: Tensor) -> Tensor:
        real = ids >= 0
        lengths = real.sum(1)
        return self.head(self.bag(ids[real], lengths.cumsum(0) - lengths))


def backward(model: Classifier, batch: Split) -> None:
    """Replaces the model's gradients with those of the batch's cross-entropy."""
    ids, labels = (
        torch.tensor(x, dtype=torch.int64, device=model.head.weight.device) for x in batch
    )
    model.zero_grad()
    nn.functional.cross_entropy(model(ids), labels).backward()


@torch.no_grad()
def accuracy(model: Classifier, split: Split) -> float:
    guesses = [model(torch.tensor(ids)).argmax(-1) for ids, _ in text_task.chunks(split)]
    return float((torch.cat(guesses).numpy() == split.labels).mean())


def main() -> None:
    task = text_task.from_command_line(__doc__, "out/text_classifier_torch.png")
    steps = task.epochs * task.steps_per_epoch
    torch.manual_seed(0)
    model = Classifier(task.classes)
    optimizer = jaxsparse_torch.Adam(model.parameters(), lr=LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    curve, seconds = [], []
    with tqdm(total=steps, unit="step") as bar:
        for epoch in range(task.epochs):
            for batch in text_task.batches(task.train, epoch):
                start = time.perf_counter()
                backward(model, batch)
                optimizer.step()
                scheduler.step()
                seconds.append(time.perf_counter() - start)
                bar.update()
            curve.append(accuracy(model, task.test))
            bar.set_postfix_str(f"held-out accuracy {curve[-1]:.1%}")
    print(f"held-out accuracy: {curve[-1]:.1%}")
    print(f"a step: {statistics.median(seconds) * 1e3:.2f} ms")
    text_task.save_plot({"jaxsparse_torch.Adam": curve}, task.plot)


if __name__ == "__main__":
    main()
