"""A config of any usual kind becomes JSON values, and keeps no secret."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppx_hooks._support.config import as_config
from ppx_hooks._support.console.secrets import Masker
from tests.support import make_trainer

KEY = "q7Zr2mK9xT4bW8nL5vC1"  # Made up, like every secret here.


@pytest.fixture(autouse=True)
def _nothing_is_known(monkeypatch):
    """A secret that one test has shown would be masked in the next, whatever its name there."""
    monkeypatch.setattr(Masker, "_known", set())


@dataclasses.dataclass
class Optimizer:
    lr: float = 0.1
    betas: tuple = (0.9, 0.99)


@pytest.mark.parametrize(
    "holder",
    [dict, argparse.Namespace, types.SimpleNamespace, collections.namedtuple("C", "width adam")],
)
def test_every_usual_holder_gives_the_same_config(holder):
    config = make_trainer(config=holder(width=8, adam=Optimizer())).manager.config
    assert config == {"width": 8, "adam": {"lr": 0.1, "betas": [0.9, 0.99]}}


def test_values_become_json_that_is_the_same_in_the_next_process():
    given = {
        "path": Path("a/b"),
        "colour": enum.Enum("Colour", "RED").RED,
        "float32": np.float32(0.1),
        "count": np.int64(3),
        "flag": np.True_,
        "tensor": torch.tensor([1, 2]),
        "large": torch.zeros(50, 50),
        "limit": float("inf"),
        "dtype": torch.bfloat16,
        "class": torch.nn.ReLU,
        "partial": functools.partial(torch.optim.SGD, lr=1),
        "object": object(),
        "set": {"b", "a"},
        7: None,
    }
    given["itself"] = given
    assert json.loads(json.dumps(as_config(given), allow_nan=False)) == {
        **{"path": "a/b", "colour": "RED", "float32": 0.1, "count": 3, "flag": True},
        **{"tensor": [1, 2], "large": "Tensor of shape (50, 50)", "limit": "inf"},
        **{"dtype": "torch.bfloat16", "class": "ReLU", "partial": "SGD"},
        **{"object": "<object object>", "set": ["a", "b"], "7": None, "itself": "..."},
    }


def test_a_long_list_is_kept_as_a_digest_that_shows_a_change():
    first, second = (as_config({"ids": [*range(5000), last]})["ids"] for last in (0, 1))
    assert first.startswith("5001 items (")
    assert first != second


@pytest.mark.parametrize("wrong", ["config.yaml", [1], Optimizer])
def test_what_holds_no_settings_is_refused(wrong):
    with pytest.raises(TypeError, match="config must map names to values"):
        make_trainer(config=wrong)


@pytest.mark.parametrize(
    ("name", "value", "masked"),
    [
        *((name, "short", "***") for name in ("hf_token", "apiKey", "db.password", "AWS_SECRET")),
        ("token", KEY, "***"),
        ("key", KEY, "***"),
        ("github_token", "t0p-s3cret", "***"),
        ("token", "supersecret", "***"),
        ("token", "super_secret", "***"),
        ("search_key", "123e4567-e89b-12d3-a456-426614174000", "***"),
        ("password", 1234, "***"),
        ("api_keys_secret", [KEY, "b"], ["***", "***"]),
        ("credentials", {"user": "me"}, "***"),
        ("note", f"use hf_{KEY}!", "use ***!"),
        ("uri", "postgres://me:p@ss@db:5432/x", "postgres://***@db:5432/x"),
        ("data", f"https://host/a?x=1&token={KEY}&y=2", "https://host/a?x=1&token=***&y=2"),
        ("data", "https://host/a?sv=1&sig=a%2Bb", "https://host/a?sv=1&sig=***"),
        ("header", "Bearer abc.def", "Bearer ***"),
        ("options", '{"api_key": "abc", "n": 1}', '{"api_key": "***", "n": 1}'),
        ("PGPASSWORD", "short", "***"),
        ("db_pass", "short", "***"),
        ("api_key", 1234, "***"),
        ("api_keys", ["a", "b"], ["***", "***"]),
        ("api_key", {"openai": "short"}, {"openai": "***"}),
        ("tokens", {"hub": KEY, "pad": "[PAD]"}, {"hub": "***", "pad": "[PAD]"}),
        ("api_key_openai", "a-long-enough-one", "***"),
        ("TOKEN_OF_THE_BOT", KEY, "***"),
        ("arguments", ["--password", "a", "--lr", "1"], ["--password", "***", "--lr", "1"]),
        ("command", "get --api-key a --secret --n 2", "get --api-key *** --secret --n 2"),
        ("error", "['get', '--api-key', 'a b'] failed", "['get', '--api-key', '***'] failed"),
        ("header", "Authorization: Basic bWU6cHc=", "Authorization: Basic ***"),
        ("headers", [["X", f"Token {KEY}"]], [["X", "Token ***"]]),
        ("client", "Client(password = 'a b', n=1)", "Client(password = '***', n=1)"),
        ("uri", "postgres://me:a/b@db/x", "postgres://***@db/x"),
        *((name, "short", "***") for name in ("smtp_pass", "ftpPass", "MAILPASS", "redis.pw")),
        *((name, "a=b; c=d", "***") for name in ("Cookie", "Set-Cookie", "jwt")),
        ("session_id", KEY, "***"),
        ("cookies", {"sid": "abc"}, {"sid": "***"}),
        ("auth", ("me", "mine"), ["***", "***"]),
        ("curl", "curl -H 'Cookie: a=b; c=d' host", "curl -H 'Cookie: ***' host"),
        ("env", [{"name": "HF_TOKEN", "value": "x"}], [{"name": "HF_TOKEN", "value": "***"}]),
        ("tag", {"Value": "x", "Key": "db-password"}, {"Value": "***", "Key": "db-password"}),
        ("headers", [("Cookie", "x"), ("Host", "y")], [["Cookie", "***"], ["Host", "y"]]),
        ("pod", "{'name': 'HF_TOKEN', 'value': 'x'}", "{'name': 'HF_TOKEN', 'value': '***'}"),
        ("yaml", "- name: HF_TOKEN\n  value: x\n", "- name: HF_TOKEN\n  value: ***\n"),
        ("data", "GET /a?token=abc&key=d&page=2", "GET /a?token=***&key=***&page=2"),
        ("data", "/a?X-Amz-Security-Token=a&code=b", "/a?X-Amz-Security-Token=***&code=***"),
    ],
)
def test_secrets_are_masked(name, value, masked):
    assert as_config({"outer": {name: value}}) == {"outer": {name: masked}}


def test_the_settings_of_machine_learning_are_no_secrets():
    settings = {"eos_token": "<|endoftext|>", "pad_token": "[PAD]", "max_tokens": 512}
    settings |= {"tokenizer": "google-t5/t5-small", "label_key": "coarse_label_of_the_sample"}
    settings |= {"key": "val/loss", "use_auth_token": True, "hub_token": None, "sort_key": "length"}
    settings |= {"revision": "3f786850e387550fdab836ed7e6dc881de23001b", "task": "task-a-long-name"}
    settings |= {"password_file": "/run/db", "url": "s3://bucket/user@host/run", "author": "me"}
    settings |= {"special_tokens": ["additional_special_token"], "ignore_keys": ["past_key_values"]}
    settings |= {"hf_token_column": "words", "forward_pass": "fused", "api_tokens": 4096}
    settings |= {"token_cache": "/data/3f786850e387550fdab836ed7e", "secretion": 0.5}
    settings |= {"prompt": "Keep the secret safe", "server": "http://localhost:80/a@b"}
    settings |= {"unk_token": "eos_token", "mask_token": "<extra_id_0>", "stop_token": "128001"}
    settings |= {"n_pass": "2", "lowpass": "butterworth", "pass_rate": 0.5, "pin_memory": True}
    settings |= {"env": [{"name": "LANG", "value": "C"}], "columns": ["token", "sentiment"]}
    settings |= {"session_id": "ses-01", "note": "It replays the pass: afterwards it goes on."}
    assert as_config(settings) == settings


def test_a_secret_is_masked_wherever_else_it_turns_up(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", KEY)
    config = as_config({"login": KEY, "copy": "x correct-horse y", "password": "correct-horse"})
    assert config == {"login": "***", "copy": "x *** y", "password": "***"}


def test_a_secret_of_the_command_line_is_masked_under_any_name_in_the_config(monkeypatch):
    monkeypatch.setattr("sys.orig_argv", ["python", "a.py", "--api-keys", "first-one", "other-one"])
    assert as_config({"logins": ["first-one", "other-one"]}) == {"logins": ["***", "***"]}


def test_a_command_line_is_masked_in_each_spelling():
    words = [
        "--lr",
        "1",
        "--hf-token",
        "a",
        "--password=a b",
        "+hub.api_key=c",
        "--secret",
        "--n=2",
    ]
    masked = ["--lr", "1", "--hf-token", "***", "--password=***", "+hub.api_key=***"]
    assert Masker().command(words) == [*masked, "--secret", "--n=2"]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
VALUES = st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)


@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_any_config_is_strict_json(settings):
    config = as_config(settings)
    assert json.loads(json.dumps(config, allow_nan=False)) == config
