"""A real Gitea on loopback: a REST API, and an OpenID provider that registers no clients by itself."""

import base64
import json
import os
import pwd
import shutil
import subprocess
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from tests.support.running import free_port

PASSWORD = "a-password-for-tests"
ADMIN = "boss"

SETTINGS = """
RUN_USER = {user}
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[oauth2]
JWT_SIGNING_ALGORITHM = ES256
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[log]
LEVEL = Warn
"""


class Gitea:
    """A context manager. Gitea refuses to run as root, so root runs it as nobody, in a folder of its own."""

    def __enter__(self):
        self.folder, port = Path(tempfile.mkdtemp(prefix="gitea-")), free_port()
        self.url = f"http://127.0.0.1:{port}"
        user = pwd.getpwuid(os.getuid()) if os.getuid() else pwd.getpwnam("nobody")
        settings = SETTINGS.format(user=user.pw_name, folder=self.folder, port=port)
        (self.folder / "app.ini").write_text(settings)
        for path in (self.folder, self.folder / "app.ini"):
            os.chown(path, user.pw_uid, user.pw_gid)
        program = shutil.which("gitea")
        assert program, "These tests need `gitea` on the PATH."
        # Root's own copy may lie in a folder that nobody else can enter.
        command = [shutil.copy(program, self.folder), "--config", self.folder / "app.ini"]
        options = {
            "user": user.pw_uid,
            "cwd": self.folder,
            "env": {"HOME": str(self.folder), "USER": user.pw_name, "PATH": os.defpath},
            "stdout": (log := (self.folder / "output.log").open("wb")),
            "stderr": log,
        }
        with log:
            self.process = subprocess.Popen([*command, "web"], **options)
            try:
                self._wait_until_it_answers()
                account = ["--username", ADMIN, "--password", PASSWORD, "--email", f"{ADMIN}@example.com"]
                create = ["admin", "user", "create", "--admin", "--must-change-password=false", *account]
                subprocess.run([*command, *create], check=True, **options)
            except BaseException:
                self.__exit__()
                raise
        return self

    def _wait_until_it_answers(self):
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                return self.api("GET", "/version", user=None)
            time.sleep(0.05)
        raise AssertionError((self.folder / "output.log").read_text())

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)

    def api(self, method, path, body=None, user=ADMIN):
        """The JSON answer of a path under /api/v1."""
        headers = {"Content-Type": "application/json"}
        if user:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{user}:{PASSWORD}".encode()).decode()
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/api/v1{path}", data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
            return json.loads(answer.read() or "null")

    def add_user(self, name):
        account = {"username": name, "email": f"{name}@example.com", "password": PASSWORD}
        return self.api("POST", "/admin/users", {**account, "must_change_password": False})

    def token(self, name):
        """A new personal access token with every scope."""
        wanted = {"name": os.urandom(4).hex(), "scopes": ["all"]}
        return self.api("POST", f"/users/{name}/tokens", wanted, user=name)["sha1"]

    def add_app(self, *redirect_uris):
        """Register an OAuth client by hand, as a company's administrator does."""
        wanted = {"name": os.urandom(4).hex(), "redirect_uris": redirect_uris, "confidential_client": True}
        app = self.api("POST", "/user/applications/oauth2", wanted)
        return {"issuer": self.url, "client_id": app["client_id"], "client_secret": app["client_secret"]}
