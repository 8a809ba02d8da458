"""The slow tests share one hub on each kind of database. Each test brings its own spokes."""

import http.server
import json
import shutil
import threading
from urllib.parse import quote

import pytest

from tests.fleet.hub.scripted import ScriptedSpoke
from tests.support.hub import running_hub
from tests.support.postgres import running_postgres


@pytest.fixture(scope="session")
def postgres():
    with running_postgres(password="the database's p@ss:word/") as server:
        yield server


@pytest.fixture(scope="session")
def password_options(postgres, tmp_path_factory):
    path = tmp_path_factory.mktemp("secret") / "password"
    path.write_bytes(b"\xef\xbb\xbf" + postgres.password.encode() + b"\r\n")
    return ["--database-password-file", path]


@pytest.fixture(scope="session")
def webhook(tmp_path_factory):
    """It refuses as many events as `refusals` says, and keeps the others in `events`."""

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            refuses = server.refusals.get(event["spoke_name"], 0)
            server.refusals[event["spoke_name"]] = max(0, refuses - 1)
            server.events += [] if refuses else [event]
            self.send_response(500 if refuses else 204)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.events, server.refusals = [], {}
        server.file = tmp_path_factory.mktemp("secret") / "webhook"
        server.file.write_text(f"http://127.0.0.1:{server.server_port}/secret-path\n")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def sqlite_hub(tmp_path_factory, webhook):
    with running_hub(tmp_path_factory.mktemp("hub"), "--webhook-file", webhook.file) as hub:
        yield hub
        assert "Traceback" not in hub.log()


@pytest.fixture(scope="session")
def postgres_hub(tmp_path_factory, webhook, postgres, password_options):
    options = ["--webhook-file", webhook.file, *password_options]
    database = postgres.new_database()
    with running_hub(tmp_path_factory.mktemp("hub"), *options, database=database) as hub:
        yield hub
        assert "Traceback" not in hub.log()


@pytest.fixture(params=["sqlite", "postgres"])
def hub(request):
    return request.getfixturevalue(f"{request.param}_hub")


@pytest.fixture
def spoke(hub):
    return ScriptedSpoke(hub, sources=["a", "b", "c"])


@pytest.fixture(scope="session")
def empty_sqlite(tmp_path_factory):
    from dbos import run_dbos_database_migrations

    path = tmp_path_factory.mktemp("empty") / "hub.sqlite"
    run_dbos_database_migrations(f"sqlite:///{path}")
    return path


@pytest.fixture(scope="session")
def empty_postgres(postgres):
    from dbos import run_dbos_database_migrations

    url = postgres.new_database()
    run_dbos_database_migrations(url.replace("@", f":{quote(postgres.password, safe='')}@"))
    return url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def desk(request, tmp_path, monkeypatch):
    from tests.fleet.hub.desk import Desk

    empty, settings = request.getfixturevalue(f"empty_{request.param}"), {"data": tmp_path}
    if request.param == "sqlite":
        shutil.copy(empty, tmp_path)
    else:
        postgres = request.getfixturevalue("postgres")
        with postgres.connect(empty) as connection:
            connection.execute("DROP SCHEMA IF EXISTS blockhaul CASCADE")
            connection.execute("DELETE FROM dbos.workflow_status")
        settings |= {"database": empty, "database_password": postgres.password}
    desk = Desk(monkeypatch, **settings)
    yield desk
    desk.database.engine.dispose()
