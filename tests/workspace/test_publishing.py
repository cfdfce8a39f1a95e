"""Real clients, in processes of their own, against servers on loopback."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from mock_servers import S3, Hub, Mlflow, Server, Wandb

from pytest_hwbench.worker import private as workspace
from pytest_hwbench.worker.private import trackers, uploads
from pytest_hwbench.worker.private.addresses import is_allowed

# As in a launch, the package is loaded by its path, under another name.
PRELUDE = f"""
import importlib, importlib.util, os, sys

spec = importlib.util.spec_from_file_location("elsewhere", {workspace.__file__!r})
sys.modules["elsewhere"] = importlib.util.module_from_spec(spec)
importlib.import_module("elsewhere.uploads").install()
URL = os.environ["MOCK_URL"]
"""


class Job:
    """Runs scripts whose every client points at one mock, with none of the user's settings."""

    def __init__(self, tmp_path, server):
        self.server = server
        self.home = tmp_path / "home"
        self.folder = tmp_path / "private"
        self.home.mkdir()
        self.folder.mkdir()
        self.environ = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "HOME": str(self.home),
            "MOCK_URL": server.url,
            "DO_NOT_TRACK": "1",
            "AWS_ACCESS_KEY_ID": "fake",
            "AWS_SECRET_ACCESS_KEY": "fake",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": server.url,
            "HF_ENDPOINT": server.url,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "hf_fake",
            "HF_XET_TELEMETRY_ENABLED": "0",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": server.url,
            "WANDB_API_KEY": "0" * 40,
            "WANDB_BASE_URL": server.url,
            "WANDB_ERROR_REPORTING": "false",
            "WANDB__DISABLE_MACHINE_INFO": "true",
            "WANDB__DISABLE_META": "true",
            "WANDB__DISABLE_STATS": "true",
            # Its default is a cloud's metadata address.
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": server.url,
        }

    def run(self, *scripts, **variables):
        source = "\n".join(map(textwrap.dedent, [PRELUDE, *scripts]))
        done = subprocess.run(
            [sys.executable, "-c", source],
            env=self.environ | variables,
            cwd=self.home,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def launch(self, *scripts, allowed=(), **variables):
        variables |= trackers.offline_variables(self.environ | variables, self.folder, allowed)
        variables |= uploads.variables(self.folder, allowed)
        return self.run(*scripts, **variables)

    def held_back(self):
        addresses = uploads.held_back(self.folder)
        return [uploads.check_address(address) for address in addresses]


@pytest.fixture
def job(request, tmp_path):
    with Server(request.cls.mock) as server:
        yield Job(tmp_path, server)


@pytest.mark.slow
class TestHub:
    mock = Hub
    UPLOADS = """
        import huggingface_hub as hub
        from pathlib import Path

        Path("out").mkdir(exist_ok=True)
        Path("out/model.bin").write_bytes(b"half trained")
        hub.create_repo("org/real", exist_ok=True)
        hub.upload_file(path_or_fileobj=b"new", path_in_repo="config.json", repo_id="org/real")
        hub.upload_folder(folder_path="out", repo_id="org/real")
        hub.delete_file("config.json", "org/real")
        hub.create_branch("org/real", branch="next")
        hub.create_tag("org/real", tag="v1")
        with hub.HfFileSystem().open("org/real/notes.txt", "w") as file:
            file.write("notes")
        hub.delete_repo("org/real")
        assert Path(hub.hf_hub_download("org/real", "config.json")).read_text() == "real"
    """

    def test_changes_reach_the_hub_outside_a_launch(self, job):
        job.run(self.UPLOADS, HF_HUB_DISABLE_XET="1")
        assert set(job.server.writes) == {
            "POST /api/repos/create",
            "POST /api/models/org/real/preupload/main",
            "POST /org/real.git/info/lfs/objects/batch",
            "PUT /storage",
            "POST /api/models/org/real/commit/main",
            "POST /api/models/org/real/branch/next",
            "POST /api/models/org/real/tag/main",
            "DELETE /api/repos/delete",
        }

    @pytest.mark.parametrize("without_xet", ["0", "1"])
    def test_changes_are_held_back_and_reads_go_on(self, job, without_xet):
        checks = """
            assert hub.revision_exists("org/real", "next")
            assert hub.revision_exists("org/real", "v1")
            assert not hub.revision_exists("org/real", "never-made")
            assert hub.get_paths_info("org/real", ["config.json"])[0].size == 4
        """
        job.launch(self.UPLOADS, checks, allowed=["hf://org/re"], HF_HUB_DISABLE_XET=without_xet)
        assert job.server.writes == []
        assert job.held_back() == ["hf://org/real"]

    @pytest.mark.parametrize("address", ["hf://org/real", "https://huggingface.co/org/real"])
    def test_only_an_allowed_repository_is_changed(self, job, address):
        others = """
            hub.create_tag("org/real", tag="v1", repo_type="dataset")
            hub.move_repo("org/real", "org/moved")
            hub.duplicate_repo("org/real", "org/copy")
        """
        job.launch(self.UPLOADS, others, allowed=[address], HF_HUB_DISABLE_XET="1")
        assert "PUT /storage" in job.server.writes
        assert job.server.writes[-1] == "DELETE /api/repos/delete"
        assert job.held_back() == ["hf://datasets/org/real", "hf://org/copy", "hf://org/moved"]

    def test_a_job_can_fill_what_it_created(self, job):
        job.launch("""
            import datasets, huggingface_hub as hub

            assert hub.create_repo("model").repo_id == "ada/model"
            assert hub.list_repo_files("ada/model") == []
            assert not hub.repo_exists("ada/other")
            branch = hub.create_pull_request("ada/model", "Title").git_reference
            hub.upload_file(
                path_or_fileobj=b"1", path_in_repo="a", repo_id="ada/model", revision=branch
            )
            datasets.Dataset.from_dict({"x": [1]}).push_to_hub("org/data")
            hub.create_bucket("org/files")
            hub.batch_bucket_files("org/files", add=[(b"weights", "model.bin")])
            hub.get_session().post(f"{URL}/api/not-invented-yet").raise_for_status()
        """)
        assert job.server.writes == []
        assert job.held_back() == [
            "hf://ada/model",
            "hf://buckets/org/files",
            "hf://datasets/org/data",
            job.server.url,
        ]


@pytest.mark.slow
class TestS3:
    mock = S3
    BOTO3 = """
        import io, boto3

        s3 = boto3.client("s3")
        large = os.urandom(9 << 20)  # Over the size at which an upload goes in parts.
        s3.put_object(Bucket="bucket", Key="run/small", Body=b"small", Metadata={"step": "7"})
        s3.upload_fileobj(io.BytesIO(large), "bucket", "run/deep/large")
        s3.copy_object(Bucket="bucket", Key="run/copy", CopySource="bucket/data/real")
        s3.delete_object(Bucket="bucket", Key="data/old")
        s3.put_bucket_policy(Bucket="bucket", Policy="{}")
        assert s3.get_object(Bucket="bucket", Key="data/real")["Body"].read() == b"real"
    """
    S3FS = """
        import fsspec

        large = os.urandom(11 << 20)
        with fsspec.open("s3://bucket/run/small", "wb") as file:
            file.write(b"small")
        fs = fsspec.filesystem("s3")
        with fs.open("bucket/run/deep/large", "wb", block_size=5 << 20) as file:
            file.write(large[: 6 << 20])
            file.write(large[6 << 20 :])
        fs.copy("bucket/data/real", "bucket/run/copy")
        fs.rm("bucket/data/old")
        assert fs.cat("bucket/data/real") == b"real"
    """
    KEYS = ("data/old", "run/copy", "run/deep/large", "run/small")

    @pytest.mark.parametrize("script", [BOTO3, S3FS], ids=["boto3", "s3fs"])
    def test_writes_reach_the_bucket_outside_a_launch(self, job, script):
        job.run(script)
        for key in self.KEYS:
            assert any(key in write for write in job.server.writes)

    def test_boto3_reads_back_what_was_held_back(self, job):
        checks = """
            def read(key, **options):
                return s3.get_object(Bucket="bucket", Key=key, **options)["Body"].read()

            assert read("run/copy") == b"real"
            assert read("run/small", Range="bytes=1-2") == b"ma"
            assert read("run/small", Range="bytes=-2") == b"ll"
            assert s3.head_object(Bucket="bucket", Key="run/small")["Metadata"] == {"step": "7"}
            s3.copy({"Bucket": "bucket", "Key": "run/deep/large"}, "bucket", "run/deep/large")
            s3.download_fileobj("bucket", "run/deep/large", back := io.BytesIO())
            assert back.getvalue() == large
            listing = s3.list_objects_v2(Bucket="bucket")["Contents"]
            print(*(entry["Key"] for entry in listing))
            try:
                read("data/old")
            except s3.exceptions.NoSuchKey:
                print("deleted")
        """
        output = job.launch(self.BOTO3, checks)
        assert output == "data/real run/copy run/deep/large run/small\ndeleted\n"
        assert job.server.writes == []
        assert job.held_back() == ["s3://bucket", *(f"s3://bucket/{key}" for key in self.KEYS)]

    def test_s3fs_reads_back_what_was_held_back(self, job):
        checks = """
            fs = fsspec.filesystem("s3", skip_instance_cache=True)
            with fs.open("bucket/run/deep/large") as file:
                assert file.read() == large
            assert not fs.exists("bucket/data/old")
            fs.mv("bucket/run/small", "bucket/run/copy")
            assert fs.cat("bucket/run/copy") == b"small"
            assert sorted(fs.ls("bucket/run")) == ["bucket/run/copy", "bucket/run/deep"]
        """
        job.launch(self.S3FS, checks)
        assert job.server.writes == []
        assert job.held_back() == [f"s3://bucket/{key}" for key in self.KEYS]

    def test_only_an_allowed_prefix_is_written(self, job):
        script = """
            import boto3

            s3 = boto3.client("s3")
            s3.put_object(Bucket="bucket", Key="run/a", Body=b"1")
            s3.put_object(Bucket="bucket", Key="run2/a", Body=b"1")
            targets = [{"Key": "run/b"}, {"Key": "data/real"}]
            s3.delete_objects(Bucket="bucket", Delete={"Objects": targets})
            try:
                s3.copy_object(Bucket="bucket", Key="run/c", CopySource="bucket/run2/a")
            except PermissionError as error:
                print(error)
        """
        assert "--hw-writable s3://bucket/run2/a" in job.launch(script, allowed=["s3://bucket/run"])
        put, delete = job.server.writes
        assert put == "PUT /bucket/run/a"
        assert "run/b" in delete
        assert "data/real" not in delete
        assert job.held_back() == ["s3://bucket/data/real", "s3://bucket/run2/a"]

    def test_a_write_whose_bucket_comes_from_a_handler_is_refused(self, job):
        script = """
            import boto3

            def add_bucket(params, **_):
                params["Bucket"] = "bucket"

            s3 = boto3.client("s3")
            s3.meta.events.register("provide-client-params.s3", add_bucket)
            s3.put_object(Key="key")
        """
        with pytest.raises(AssertionError, match="refuses S3's PutObject without a Bucket"):
            job.launch(script)
        assert job.server.writes == []

    def test_a_forked_launch_starts_without_the_last_ones_writes(self, job):
        script = """
            import boto3, shutil

            for launch in range(2):
                shutil.rmtree(os.environ["FOLDER"])
                os.mkdir(os.environ["FOLDER"])
                if os.fork() == 0:
                    s3 = boto3.client("s3")
                    print("Contents" in s3.list_objects_v2(Bucket="bucket", Prefix="run"))
                    s3.put_object(Bucket="bucket", Key=f"run/{launch}")
                    sys.exit()
                os.wait()
        """
        assert job.launch(script, FOLDER=str(job.folder)).split() == ["False", "False"]
        assert job.held_back() == ["s3://bucket/run/1"]


@pytest.mark.slow
class TestMlflow:
    mock = Mlflow
    RUN = """
        import mlflow

        with mlflow.start_run():
            mlflow.log_metric("loss", 0.5)
    """

    def test_a_run_reaches_the_server_outside_a_launch(self, job):
        job.run(self.RUN)
        assert "/api/2.0/mlflow/runs/create" in job.server.writes

    def test_the_variables_alone_keep_a_run_in_the_folder(self, job):
        job.environ |= {"MLFLOW_EXPERIMENT_ID": "42", "MLFLOW_RUN_ID": "a" * 32}
        job.run(self.RUN, **trackers.offline_variables(job.environ, job.folder, []))
        assert job.server.writes == []
        assert len(list(job.folder.rglob("metrics/loss"))) == 1

    def test_a_script_that_names_the_server_stays_offline(self, job):
        from_variable = "os.environ['MLFLOW_TRACKING_URI'] = URL"
        from_call = "mlflow.set_tracking_uri(URL.replace('//', '//ada:password@'))"
        from_client = """
            client = mlflow.MlflowClient(URL, registry_uri=URL)
            client.log_metric(client.create_run("42").info.run_id, "loss", 0.5)
            experiment = client.create_experiment("new", artifact_location=f"{URL}/artifacts")
            client.log_text(client.create_run(experiment).info.run_id, "text", "notes.txt")
            client.create_registered_model("model")
        """
        job.launch(from_variable, self.RUN, from_call, self.RUN, from_client)
        assert job.server.writes == []
        assert len(list(job.folder.rglob("metrics/loss"))) == 3
        assert job.held_back() == [job.server.url]

    def test_an_allowed_server_gets_the_run(self, job):
        job.launch(self.RUN, allowed=[job.server.url])
        assert "/api/2.0/mlflow/runs/create" in job.server.writes
        assert job.held_back() == []


@pytest.mark.slow
class TestWandb:
    mock = Wandb
    RUN = """
        import wandb

        def train(**options):
            with wandb.init(project="project", **options) as run:
                run.log({"loss": 0.5})
                print(run.settings.mode)
    """

    def test_a_run_reaches_the_server_outside_a_launch(self, job):
        job.run(self.RUN, "train()")
        assert "/graphql" in job.server.writes

    def test_the_variables_alone_keep_a_run_in_the_folder(self, job):
        job.run(self.RUN, "train()", **trackers.offline_variables(job.environ, job.folder, []))
        assert job.server.writes == []
        assert len(list(job.folder.glob("wandb/offline-run-*/*.wandb"))) == 1

    def test_a_script_that_asks_to_be_online_stays_offline(self, job):
        script = """
            os.environ["WANDB_MODE"] = "online"
            train()
            train(mode="online")
            train(settings=wandb.Settings(mode="shared"))
            train(settings=wandb.Settings(mode="disabled"))
            os.environ["WANDB_MODE"] = "disabled"
            train(settings=wandb.Settings(quiet=True))
        """
        assert job.launch(self.RUN, script).split() == ["offline"] * 3 + ["disabled"] * 2
        assert job.server.writes == []
        assert job.held_back() == [job.server.url]

    def test_an_allowed_server_gets_the_run(self, job):
        job.launch(self.RUN, "train()", allowed=[job.server.url])
        assert "/graphql" in job.server.writes


@pytest.mark.slow
class TestInstalling:
    mock = S3

    def test_no_client_is_imported(self, job):
        modules = json.loads(job.launch("import json; print(json.dumps(list(sys.modules)))"))
        clients = {"aiobotocore", "botocore", "huggingface_hub", "mlflow", "wandb"}
        assert clients.isdisjoint(modules)
        assert "pytest_hwbench" not in modules

    def test_beside_the_finder_of_another_ref(self, job):
        boot = Path(workspace.__file__).parents[1] / "boot.py"
        script = f"""
            import runpy

            imports = dict(moved=["/tree", "/checkout"], copied=dict(), renamed=dict())
            imports["entry"] = dict(view=dict(checkout="/checkout", real=[]))
            sys.meta_path.insert(0, runpy.run_path({str(boot)!r})["ProjectFinder"](imports))
            import boto3

            boto3.client("s3").put_object(Bucket="bucket", Key="key")
        """
        job.launch(script)
        assert job.server.writes == []
        assert job.held_back() == ["s3://bucket/key"]

    def test_a_client_that_cannot_be_patched_is_not_imported(self, job):
        (job.home / "botocore").mkdir()
        (job.home / "botocore" / "__init__.py").touch()
        (job.home / "botocore" / "client.py").touch()
        with pytest.raises(AssertionError, match="can't hold back what this version of botocore"):
            job.launch("import botocore.client")


@pytest.mark.parametrize("name", ["NEPTUNE_MODE", "SWANLAB_MODE", "WANDB_MODE"])
def test_a_disabled_tracker_stays_disabled(name, tmp_path):
    assert name not in trackers.offline_variables({name: "disabled"}, tmp_path, [])
    assert trackers.offline_variables({name: "online"}, tmp_path, [])[name] == "offline"


def test_only_the_named_tracker_stays_online(tmp_path):
    variables = trackers.offline_variables({}, tmp_path, ["https://wandb.ai"])
    assert "WANDB_MODE" not in variables
    assert variables["CLEARML_OFFLINE_MODE"] == "1"
    assert variables["MLFLOW_TRACKING_URI"].startswith(tmp_path.as_uri())


@pytest.mark.parametrize(
    ("address", "prefix", "expected"),
    [
        ("s3://bucket/run/a", "s3://bucket/run/", True),
        ("s3://bucket/run2", "s3://bucket/run", False),
        ("s3://bucket2/a", "s3://bucket", False),
        ("s3://bucket/run/../a", "s3://bucket/run", False),
        ("hf://org/repo", "hf://models/org", True),
        ("hf://datasets/org/repo", "https://hf.co/datasets/org/repo", True),
        ("hf://datasets/org/repo", "hf://org/repo", False),
        ("https://ada:password@Host:443/?token=1", "https://host", True),
        ("http://host:5001", "http://host:500", False),
        ("postgresql+psycopg2://ada:password@host/runs", "postgresql://host/runs", True),
    ],
)
def test_what_an_address_allows(address, prefix, expected):
    assert is_allowed(address, [uploads.check_address(prefix)]) is expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bucket/key", "starts with s3://"),
        ("gs://bucket", "gs:// is not an address"),
        ("s3://", "needs a bucket"),
        ("http://ada:password@host:port", "host or port"),
        ("hf://datasets", "whole or not at all"),
        ("hf://org/repo@main", "whole or not at all"),
        ("https://huggingface.co/org/repo/tree/main", "whole or not at all"),
    ],
)
def test_an_address_that_allows_nothing_is_refused(text, message):
    with pytest.raises(ValueError, match=message) as refusal:
        uploads.check_address(text)
    assert "password" not in str(refusal.value)
