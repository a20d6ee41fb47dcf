"""A Fargate node whose AWS is on loopback."""

import json
from pathlib import Path

from tests.support.node import Node, container

IMAGE = "registry.example/app:1"
ROLE = "arn:aws:iam::123456789012:role/team/reader"
LOG_GROUP = "/wagid/pods"
SETTINGS = {
    "Region": "us-east-1",
    "ClusterName": "pods",
    "Subnets": ["subnet-1"],
    "ExecutionRoleArn": "arn:aws:iam::123456789012:role/execution",
    "CloudWatchLogGroupName": LOG_GROUP,
    "AllowedTaskRoleArns": [ROLE],
    "PollInterval": "50ms",
}


def environment(url):
    """What every process that loads boto3 gets, so that it can reach nothing but `url`."""
    assert url.startswith("http://127.0.0.1:")
    return {
        **dict.fromkeys(
            ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_ECS", "AWS_ENDPOINT_URL_CLOUDWATCH_LOGS"), url
        ),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "*"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
    }


def write_settings(path, **changes):
    values = {key: value for key, value in {**SETTINGS, **changes}.items() if value is not None}
    Path(path).write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items()))
    return Path(path)


def app(*words, name="main", **fields):
    return container(IMAGE, name=name, args=list(map(str, words)), **fields)


class FargateNode(Node):
    def __init__(self, scratch, url, cluster=None, flags=(), name=None, **settings):
        super().__init__(scratch, cluster, flags, name=name, env=environment(url))
        self.settings = write_settings(self.directory / "fargate.toml", **settings)
        self.flags += ["--runtime", "fargate", "--runtime-config", str(self.settings)]

    def place(self, spec):
        toleration = {"key": "virtual-kubelet.io/provider", "value": "aws", "effect": "NoSchedule"}
        return {**super().place(spec), "tolerations": [toleration]}
