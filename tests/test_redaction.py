"""What counts as a secret, and how it is taken out of text."""

import json
import shlex
from urllib.parse import quote

import pytest

from pytest_hwbench import redaction
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.redaction import learn, redact, redact_command

VALUE = "Zq7vK2mXw9Lp4Rt8Yb3N"
COMMIT = "3f2a9c1d" * 5


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", set())
    monkeypatch.setattr(redaction, "_unread", [])


@pytest.mark.parametrize(
    "command",
    [
        "--auth @@",
        "--passwd @@ --lr 0.1",
        "--credentials=@@",
        "--hub_token @@",
        "--apiKey @@",
        "--key @@",
        "--wandb-key=@@",
        "--db-pass @@",
        "--hf-token-write @@",
        "--override=hub.token=@@",
        "+hub.token=@@ lr=0.1",
        "HUB.TOKEN @@",
        "--opts lr=0.1,token=@@,epochs=3",
        "--data https://me:@@@example.com/train.tar",
        "--data s3://key:@@@bucket/train.tar",
        "--repo https://@@@example.com/repo.git",
        "--data 'https://example.com/a?X-Amz-Signature=@@&X-Amz-Expires=60'",
        "--data 'https://example.com/a?sv=2024&sig=@@'",
        "--data 'https://example.com/a?token=@@#part'",
        "--store 'AccountName=me;AccountKey=@@;Suffix=net'",
        "--header 'Authorization: Bearer @@'",
        "--header 'Authorization: Basic @@'",
        "-H 'X-Api-Key: @@'",
        """--config '{"token": "@@", "lr": 0.1}'""",
        """--config '{"auth": {"user": "me", "password": "@@"}}'""",
        """--config "{'token': '@@'}" """,
        "--config '{token: @@, lr: 0.1}'",
        "'--hw-launcher=env HF_TOKEN=@@ ssh {host}'",
        "--hw-launcher 'sshpass -p @@ ssh {host}'",
        "--hw-launcher 'enter --token @@ {host}'",
    ],
)
def test_only_the_secret_leaves_a_command_and_then_any_text(command):
    words = shlex.split(command.replace("@@", VALUE, 1))
    assert redact_command(words) == shlex.split(command.replace("@@", "SECRET", 1))
    assert redact(f"got {VALUE}, and failed") == "got SECRET, and failed"


@pytest.mark.parametrize(
    "command",
    [
        "--pad-token '<pad>' --eos_token '</s>' --mask-token MASK --my-token '[CLS]'",
        "--label-key label --text-key sentence1 --key state_dict --metric_key eval/top1",
        "--max-tokens 512 --max-token 4096 --token-budget 100000 --token-mixer attention",
        "--tokenizer gpt2 --author someone --forward-pass fused --monkey Patch-9000",
        f"--revision {COMMIT} --cache-key {COMMIT}",
        "--use_auth_token --fp16 --auth none --token true --no-auth train",
        "--token-file /run/secrets/hub --credentials keys/gcp.json --ssh-key ~/.ssh/id_rsa",
        "--data https://example.com:8080/a@v2?split=train git@example.com:me/repo.git",
        "--data hf://datasets/me/text@main tests/test_auth.py::test_token::test_key",
        """--config '{"pad_token": "PAD", "max_new_tokens": 64}'""",
    ],
)
def test_ordinary_arguments_stay(command):
    assert redact_command(shlex.split(command)) == shlex.split(command)


def test_the_environment_gives_its_secrets_and_nothing_else(monkeypatch):
    secret = {"HF_TOKEN": "first-4cc1", "PGPASSWORD": "second-81ad", "X_KEY": "Third-77Be"}
    ordinary = {
        "TOKENIZERS_PARALLELISM": "false",
        "SSH_AUTH_SOCK": "/tmp/ssh-Ab12Cd34Ef56/agent.7",
        "PWD": "/no/longer/there",
        "GITHUB_SHA": COMMIT,
        "GIT_AUTHOR_NAME": "Someone Else",
        "TOKEN": "1",
        "Y_KEY": "true",
    }
    for name, value in (secret | ordinary).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:fourth%4099x@example.com/simple")
    assert redact(" ".join([*secret.values(), "fourth@99x"])) == "SECRET SECRET SECRET SECRET"
    assert redact(str(ordinary)) == str(ordinary)


def test_a_factorys_arguments_give_theirs():
    learn({"hub": {"token": "first-4cc1"}, "flags": ["--auth", "me:second-81ad"], "name": "net-50"})
    assert str(HwbenchError("first-4cc1 second-81ad net-50")) == "SECRET SECRET net-50"


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        repr,
        shlex.quote,
        lambda text: quote(text, safe=""),
        lambda text: json.dumps(repr([text])),
        lambda text: shlex.quote(json.dumps([json.dumps(text)])),
    ],
)
def test_an_escaped_secret_is_found(spell):
    secret = "Ab1'c\"d\\é $Yz9"
    learn(["--password", secret])
    assert redact(spell(secret)).strip("'\"\\[]") == "SECRET"


def test_what_is_left_of_a_cut_secret_is_found():
    learn(["--token", VALUE])
    assert (
        redact(f"its last output\n{VALUE[9:]} was refused") == "its last output\nSECRET was refused"
    )
    assert redact(f'login("{VALUE[:11]}') == 'login("SECRET'
    assert redact(f"words = '{VALUE[:8]}...{VALUE[-8:]}'") == "words = 'SECRET...SECRET'"


def test_each_line_of_a_private_key_is_found():
    lines = [VALUE * 2, VALUE[::-1] * 2, VALUE.lower() * 2]
    learn({"PRIVATE_KEY": "\n".join(["-----BEGIN-----", *lines, "-----END-----"])})
    assert redact(f"line 2: {lines[1]} is wrong") == "line 2: SECRET is wrong"


def test_a_weak_secret_goes_only_where_it_stands_for_itself():
    assert redact_command(["--password", "cpu", "--token=training", "--secret", "123456"]) == [
        *("--password", "SECRET", "--token=SECRET", "--secret", "SECRET")
    ]
    printed = "['--password', 'cpu'] password='cpu', and training, 123456."
    assert redact(printed) == "['--password', 'SECRET'] password='SECRET', and SECRET, SECRET."
    case = {
        "task": "training",
        "error": "training/test_training.py::test_a[cpu-fp32-ws1] took 0.123456 s on a cpu",
    }
    assert redact(case) == case


def test_a_well_known_shape_goes_even_if_it_came_from_a_file():
    token = "hf_" + "aB" * 17
    text = f"{token} at https://me:pw@example.com needs Bearer authentication"
    assert redact(text) == "SECRET at https://me:SECRET@example.com needs Bearer authentication"
