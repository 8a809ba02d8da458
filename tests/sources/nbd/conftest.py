from tests.sources.nbd.fixtures import servers, site  # noqa: F401
