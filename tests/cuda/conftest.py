import logging

import pytest


@pytest.fixture(autouse=True)
def _offline(request, monkeypatch):
    """As on a cluster's compute node."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def warnings(caplog):
    """What onetrunk has warned of so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("onetrunk") and record.levelno >= logging.WARNING
    ]
