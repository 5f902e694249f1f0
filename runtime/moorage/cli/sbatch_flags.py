"""What to write for the flags of `sbatch` that `moorage run` does not have."""

from typing import Any

from typer.core import TyperCommand

from moorage_protocol.errors import InvalidValue

_INSTEAD = {
    "--mem": "--needs mem=32G",
    "--mem-per-cpu": "--needs mem=32G, for all CPUs together",
    "--gpus-per-node": "--needs gpu:8",
    "--gpus": "--needs gpu, or --needs h100:8",
    "--gres": "--needs gpu:h100:8",
    "--cpus-per-task": "--needs cpus=8",
    "--nodes": "--needs gpus=16",
    "--partition": "--needs label=KEY=VALUE",
    "--constraint": "--needs label=KEY=VALUE",
    "--time": "--timeout",
    "--job-name": "--name",
    "--account": "--tenant",
    "--begin": "--start-at",
    "--dependency": "--after or --after-any",
    "--chdir": "--cwd",
    "--export": "--env",
}


class WithSbatchHints(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if (flag := getattr(error, "option_name", "")) not in _INSTEAD:
                raise
            raise InvalidValue(f"{flag} is a flag of sbatch. Here, use {_INSTEAD[flag]}.") from None
