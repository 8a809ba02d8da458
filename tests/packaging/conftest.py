from tests.packaging.installs import built, install, installer  # noqa: F401
