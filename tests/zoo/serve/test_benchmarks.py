"""That the decoding and serving workloads of scripts/bench run. Their times are not judged."""

from contextlib import nullcontext

import pytest

from benchmarks import decode, serving
from benchmarks.race import Options

OPTIONS = Options("cpu", "fp32", rounds=1, compiled=False, kernels=0, clients=2)


def test_the_serve_workload(stage, monkeypatch, capsys):
    monkeypatch.setattr(serving, "running_server", lambda *_: nullcontext(stage))
    assert serving.serve(OPTIONS)
    assert "first token" in capsys.readouterr().out
    assert stage.metrics()["zoo_generated_tokens_total"] == 2 + 3 * serving.NEW_TOKENS


@pytest.mark.exhaustive
def test_the_decode_workload_checks_its_results(server, loaded, monkeypatch):
    monkeypatch.setattr(decode, "language_model", lambda *_: loaded)
    monkeypatch.setattr(decode, "Runner", lambda *_: server.runner)
    monkeypatch.setattr(decode, "COPY_BYTES", 1024)
    assert decode.decode(OPTIONS)
    monkeypatch.setattr(type(loaded[0]), "forward", lambda self, x: self.head(-self.features(x)))
    assert not decode.decode(OPTIONS)
