import os

import pytest

os.environ["KERAS_BACKEND"] = "jax"
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_itemcollected(item):
    # These warnings are advice about workers and devices, and about each other's internals.
    if "frameworks" in item.path.parts:
        item.add_marker(pytest.mark.filterwarnings(r"ignore:::(lightning|torch\.utils\.data)"))
        # Keras causes this one by itself, when it builds a model from NumPy's int64 under JAX 0.12.
        item.add_marker(pytest.mark.filterwarnings("ignore:.*int64 requested in ShapeDtypeStruct"))
