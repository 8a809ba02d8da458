"""What the programs that blockhaul starts may see of its environment."""

import os


def for_users_command() -> dict[str, str]:
    """All but the repositories' passwords. A pre-command may well need the AWS keys."""
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("BLOCKHAUL_") and name.endswith("PASSWORD"))
    }


def for_tool(**settings: str) -> dict[str, str]:
    """For the likes of qemu-img, virsh and lvm, which need none of our secrets."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("BLOCKHAUL_", "AWS_"))}
    return kept | settings
