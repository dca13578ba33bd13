import os

import pytest

os.environ["KERAS_BACKEND"] = "jax"
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_itemcollected(item):
    if (
        "frameworks" in item.path.parts
    ):  # Advice about workers and devices, and each other's internals.
        item.add_marker(pytest.mark.filterwarnings(r"ignore:::(lightning|torch\.utils\.data)"))
