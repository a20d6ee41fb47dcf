import json
import re
import sys

import pytest

from tests.fargate.support import write_settings
from tests.support.tools import ROOT
from wagid.builtin.fargate import aws, settings
from wagid.builtin.fargate.settings import Settings
from wagid.hookspecs import WagidError

PROVIDERS = """\
# Every key that the provider has.
Region = "eu-north-1"
ClusterName = "default"
Subnets = [
  "subnet-1",
  "subnet-2",
]
SecurityGroups = ["sg-1"]
AssignPublicIPv4Address = true
ExecutionRoleArn = ""
CloudWatchLogGroupName = ""
PlatformVersion = "1.4.0"
OperatingSystem = "Linux"
CPU = "250m"
Memory = "512Mi"
Storage = "1Gi"
Pods = "3"
"""


@pytest.mark.parametrize(
    "data",
    [
        PROVIDERS.encode(),
        PROVIDERS.replace("\n", "\r\n").encode("utf-8-sig"),
        PROVIDERS.encode("utf-16"),
        PROVIDERS.replace("Region", "region").replace('"3"', "3").encode(),
    ],
    ids=["plain", "bom-crlf", "utf-16", "other spelling"],
)
def test_the_old_providers_file(tmp_path, caplog, data):
    (path := tmp_path / "fargate.toml").write_bytes(data)
    assert settings.load(path) == Settings(
        "eu-north-1",
        ("subnet-1", "subnet-2"),
        security_groups=("sg-1",),
        public_ip=True,
        platform_version="1.4.0",
        cpu="250m",
        memory="512Mi",
        storage="1Gi",
        pods="3",
    )
    assert caplog.messages == []


def test_the_example_states_the_defaults_and_the_manual_has_every_key():
    assert settings.load(ROOT / "etc/fargate.toml") == Settings("us-east-1", ("subnet-0123456789abcdef0",))
    manual = (ROOT / "docs/fargate.md").read_text()
    assert [key for key in settings.KEYS if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("Region", None),
        ("Region", "Ohio"),
        ("Subnets", None),
        ("Subnets", []),
        ("Subnets", "subnet-1"),
        ("SecurityGroups", ["sg-1"] * 6),
        ("ClusterName", "a.b"),
        ("AssignPublicIPv4Address", "yes"),
        ("ExecutionRoleArn", ""),
        ("OperatingSystem", "Windows"),
        ("CPU", "249m"),
        ("Memory", "511Mi"),
        ("Storage", "lots"),
        ("Pods", "0"),
        ("Pods", "1.5"),
        ("Pods", True),
        ("AllowedTaskRoleArns", ["*"]),
        ("PollInterval", "0s"),
        ("region", "us-west-2"),
    ],
)
def test_a_bad_value_names_the_file_and_the_key(tmp_path, key, value):
    path = write_settings(tmp_path / "fargate.toml", **{key: value})
    with pytest.raises(WagidError, match=f"(?i)^{path}: {key}"):
        settings.load(path)


@pytest.mark.parametrize("text", ["Region = us-east-1", "Subnets = " + "[" * 100_000], ids=["bare", "deep"])
def test_a_file_that_is_not_toml(tmp_path, text):
    (path := tmp_path / "fargate.toml").write_text(text)
    with pytest.raises(WagidError, match=f"^{path}: not valid TOML"):
        settings.load(path)


def test_an_unknown_key_is_ignored_with_a_hint(tmp_path, caplog):
    assert settings.load(write_settings(tmp_path / "f.toml", SecurityGroup=["sg-1"])).security_groups == ()
    assert "did you mean SecurityGroups?" in caplog.text


def test_the_taint_can_be_changed_or_left_out():
    plain = Settings("us-east-1", ())
    changed = {
        "VKUBELET_TAINT_KEY": "cloud",
        "VKUBELET_TAINT_VALUE": "",
        "VKUBELET_TAINT_EFFECT": "NoExecute",
    }
    assert settings.taints(plain, changed) == [{"key": "cloud", "value": "", "effect": "NoExecute"}]
    assert settings.taints(Settings("us-east-1", (), disable_taint=True), {}) == []
    with pytest.raises(WagidError, match="VKUBELET_TAINT_EFFECT"):
        settings.taints(plain, {"VKUBELET_TAINT_EFFECT": "Never"})


def test_the_region_may_come_from_the_sdks_settings(tmp_path, monkeypatch):
    (config := tmp_path / "config").write_text("[default]\nregion = eu-west-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    assert (
        settings.load(write_settings(tmp_path / "f.toml", Region=None), aws.load_sdk()).region == "eu-west-1"
    )
    assert settings.load(write_settings(tmp_path / "f.toml"), aws.load_sdk()).region == "us-east-1"
    monkeypatch.setenv("AWS_REGION", "sa-east-1")
    assert aws.load_sdk() == "sa-east-1"


def test_without_boto3_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(WagidError, match=r"wagid\[fargate\]"):
        aws.load_sdk()


def test_the_manuals_policy_allows_exactly_the_calls_that_are_made():
    source = "".join(path.read_text() for path in (ROOT / "wagid/builtin/fargate").glob("*.py"))
    policy = json.loads(re.search(r"```json(.*?)```", (ROOT / "docs/fargate.md").read_text(), re.DOTALL)[1])
    allowed = set(re.findall(r'"\w+:(\w+)"', json.dumps([each["Action"] for each in policy["Statement"]])))
    # RunTask implies these two.
    assert allowed == {*re.findall(r'call\(\s*"(\w+)"', source), "PassRole", "TagResource"}
