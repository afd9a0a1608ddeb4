"""`gs://` workdirs and data, against a storage emulator on loopback."""

import json
import urllib.request

import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import HANDLERS, create_server

from longchar.checkpoints.metrics_file import read_metrics
from tests.helpers import free_port, run_python, small_run, train_flags


def download(request, response, storage):
    """The emulator leaves out a header of the real service, which TensorStore needs."""
    objects.download(request, response, storage)
    if response.status < 300:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]


def get(request, response, storage):
    (download if request.query.get("alt") == ["media"] else objects.get)(request, response, storage)


@pytest.fixture
def emulator(monkeypatch):
    for _, methods in HANDLERS:
        if better := {objects.download: download, objects.get: get}.get(methods.get("GET")):
            monkeypatch.setitem(methods, "GET", better)
    port = free_port()
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    server.start()
    address = f"http://127.0.0.1:{port}"
    yield {
        "STORAGE_EMULATOR_HOST": address,
        "TENSORSTORE_GCS_HTTP_URL": address,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token",
        "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        "GCE_METADATA_HOST": f"127.0.0.1:{port}",
        "GCSFS_DEFAULT_PROJECT": "project",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GS": json.dumps({"token": "anon"}),
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
    }
    server.stop()


@pytest.mark.slow
def test_a_run_lives_in_a_bucket(emulator, pretrained, corpus):
    api = emulator["STORAGE_EMULATOR_HOST"]
    upload = f"{api}/upload/storage/v1/b/bucket/o?uploadType=media&name=texts/a.jsonl"
    urllib.request.urlopen(
        urllib.request.Request(upload, corpus.read_bytes(), {"Content-Type": "text/plain"})
    )
    for steps in 4, 10:
        settings = small_run("gs://bucket/texts") | {"train.steps": steps, "checkpoint.keep": 1}
        result = run_python("train.py", *train_flags(settings, "gs://bucket/run"), **emulator)
    assert "Resuming gs://bucket/run at step 4" in result.stderr
    with urllib.request.urlopen(
        f"{api}/download/storage/v1/b/bucket/o/run%2Fmetrics.jsonl"
    ) as file:
        losses = [json.loads(line)["train/loss"] for line in file]
    assert losses == [row["train/loss"] for row in read_metrics(pretrained)]
    assert "bits_per_byte" in run_python("eval.py", "--model=gs://bucket/run", **emulator).stdout
    assert (
        "context_gain" in run_python("-m", "longchar", "report", "gs://bucket", **emulator).stdout
    )
