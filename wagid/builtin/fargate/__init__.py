"""The Fargate runtime: each pod as one AWS Fargate task. It uses the public hook API and nothing else."""

from wagid.hookspecs import Runtime, hookimpl


@hookimpl
def wagid_runtimes() -> list[Runtime]:
    from wagid.builtin.fargate.runtime import FargateRuntime

    return [FargateRuntime()]
