import hashlib
import http.client
import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import requests
import yaml

from benchmarks.service.server import free_port, server_environment, serving
from tests.support import (
    BIN,
    EXAMPLES,
    ROOT,
    lvqserve,
    wait_for,
)

SEVEN = (EXAMPLES / "seven.png").read_bytes()
OTHER_MODEL = ROOT / "tests/data/format-1/model.onnx"
OTHER_HASH = hashlib.sha256(OTHER_MODEL.read_bytes()).hexdigest()


def test_lvqserve_serve_survives_a_killed_worker_and_finishes_on_sigterm(tmp_path, monkeypatch):
    monkeypatch.setenv("BENTOML_CONTAINERIZED", "true")
    shutil.copy(OTHER_MODEL, tmp_path / "mine.onnx")
    with serving(tmp_path, ("lvqserve", "serve", "--model", "mine.onnx"), cwd=tmp_path) as server:
        [worker] = server.process.children()
        (tmp_path / "mine.onnx").write_text("replaced")
        worker.kill()
        assert (
            requests.post(f"{server.url}/predict", SEVEN, timeout=90).json()["model"] == OTHER_HASH
        )
        taken = lvqserve("serve", "--port", server.port)
        assert (taken.returncode, "cannot listen" in taken.stderr) == (2, True)

        with closing(
            http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
        ) as connection:
            headers = {"Content-Length": str(len(SEVEN)), "Expect": "100-continue"}
            connection.request("POST", "/predict", headers=headers)
            assert b"100 Continue" in connection.sock.recv(100)
            [worker] = server.process.children()
            server.process.terminate()
            wait_for(lambda: not any(c.status == "LISTEN" for c in worker.net_connections()))
            connection.send(SEVEN)
            assert json.load(connection.getresponse())["model"] == OTHER_HASH
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "nowhere.onnx"}, "no such model file"),
        ({"workers": "many"}, "LVQSERVE_WORKERS=many"),
        ({"api_key": ""}, "not empty"),
        ({"apikey": "x"}, "did you mean LVQSERVE_API_KEY"),
        ({"model_path": "x"}, "did you mean LVQSERVE_MODEL?"),
        ({"device": "cuda"}, "CUDA was asked for"),
    ],
)
def test_a_bad_start_gives_one_message(tmp_path, settings, cause):
    command = [BIN / "bentoml", "serve", "--host", "127.0.0.1", "--port", str(free_port())]
    environment = server_environment(tmp_path, settings) | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, (done.stdout + done.stderr).count("\n")) == (2, 1)
    assert cause in done.stderr


def test_a_bento_holds_the_chosen_model_and_serves_from_the_store(tmp_path):
    model = shutil.copy(OTHER_MODEL, tmp_path / "mine.onnx")
    environment = server_environment(tmp_path, {"model": model})
    subprocess.run(
        [BIN / "bentoml", "build", "--version", "1"], cwd=ROOT, env=environment, check=True
    )
    model.unlink()
    with serving(tmp_path, ("bentoml", "serve", "lvqserve:1"), cwd=tmp_path) as server:
        assert requests.post(f"{server.url}/predict", SEVEN).json()["model"] == OTHER_HASH

    bento = tmp_path / "bentos/lvqserve/1"
    assert {path.name for path in (bento / "src").iterdir()} == {"bentofile.yaml", "lvqserve"}
    assert "/predict" in yaml.safe_load((bento / "apis/openapi.yaml").read_text())["paths"]
    assert "onnxruntime-gpu[cuda,cudnn]" in (bento / "env/python/requirements.txt").read_text()
    dockerfile = (bento / "env/docker/Dockerfile").read_text()
    assert all(name in dockerfile for name in ("NVIDIA_VISIBLE_DEVICES", "BENTOML_DO_NOT_TRACK"))


def test_the_image_pins_what_the_tests_ran_with():
    pinned = set((ROOT / "constraints.txt").read_text().lower().replace("_", "-").split())
    packages = yaml.safe_load((ROOT / "bentofile.yaml").read_text())["python"]["packages"]
    assert {package.replace("[cuda,cudnn]", "") for package in packages} <= pinned


def test_usage_reports_are_off_even_if_bentoml_looked_first(tmp_path):
    program = """
import os
from bentoml._internal.utils.analytics.usage_stats import do_not_track
before = do_not_track()
import lvqserve.service.bento
print(before, do_not_track(), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    environment = server_environment(tmp_path, {})
    del environment["BENTOML_DO_NOT_TRACK"], environment["ORT_DISABLE_TELEMETRY"]
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == ["False", "True", "1"]
