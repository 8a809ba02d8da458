from tests.cli.conftest import bare, cli  # noqa: F401
