"""The doctor, whose checks run in processes of their own."""

import json

from onetrunk.cli.doctor import children, command, trials


def test_the_doctor_tries_the_gpu(monkeypatch, capsys):
    with_device = "import fake_cuda; fake_cuda.install(); from onetrunk"
    monkeypatch.setattr(
        children, "_PROGRAM", children._PROGRAM.replace("from onetrunk", with_device)
    )
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # The device has no kernels of bitsandbytes, and other tests put the engines on it.
    monkeypatch.setattr(command, "PRECISIONS", {"bf16": trials.PRECISIONS["bf16"]})
    monkeypatch.setattr(command, "ENGINES", {})
    assert command.doctor(as_json=True, quick=False)
    report = json.loads(capsys.readouterr().out)
    assert "cuda:0, in bf16" in str(report["devices"])
    assert [finding["status"] for finding in report["precisions"]] == ["ok"]
