"""Follows a page of the manual as a reader does: its `sh` blocks, as written, in one bash.

    with following("guides/ceph.md", folder, {"s3://backups": bucket}) as reader:
        reader.run("Set up", "Back up")

Every command must succeed, unless a comment `# exits N` says otherwise. At the end, every block
must have been run and every replacement used.
"""

import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.manual.pages import DOCS, blocks
from tests.support.minio import ACCESS_KEY, SECRET_KEY

_PATIENCE = 240
# The second ends the shell's own process group, should the tests be killed.
_TRAPS = b"trap 'echo $? >&$reports' ERR; trap 'kill 0' EXIT\n"
_STANDS_FOR_A_SERVER = re.compile(r"example\.com|YOUR-")


def on_s3(server, bucket=None):
    """The replacements that every page shares, for a new bucket or the given one."""
    return {
        "https://s3.example.com": server.endpoint,
        "YOUR-ID": ACCESS_KEY,
        "YOUR-SECRET": SECRET_KEY,
        "s3://backups": f"s3://{bucket or server.make_bucket()}",
    }


class Reader:
    def __init__(self, page, folder, replacements, shell, reports):
        self.replacements = dict(replacements)
        self.unused = set(replacements)
        self.left = [each for each in blocks(page) if not each.excuse]
        self._folder, self._shell, self._reports = folder, shell, reports

    def run(self, *headings):
        """The blocks under each heading. Returns what they printed."""
        start = len(self.screen)
        for heading in headings:
            for text in self.take(heading, "sh"):
                self.type(text)
        return self.screen[start:]

    def take(self, heading, language):
        """The text of blocks that the test then uses, such as a file's."""
        found = [each for each in self.left if each[:2] == (heading, language)]
        assert found, f"no {language} block is left under '{heading}'"
        self.left = [each for each in self.left if each not in found]
        return [self._replaced(each.text) for each in found]

    def type(self, text):
        expected = re.findall(r"# exits (\d+)", text)
        (script := self._folder / ".block").write_text(f"{text}\n:\n")
        self._shell.stdin.write(f". '{script}' </dev/null; echo done >&$reports\n".encode())
        while (status := self._report()) != "done":
            assert [status] == expected[:1], f"a command exited {status}:\n{text}"
            del expected[0]
        assert not expected, f"no command exited {expected[0]}:\n{text}"

    def await_output(self, text, count=1):
        """From what runs in the background."""
        deadline = time.monotonic() + _PATIENCE
        while self.screen.count(text) < count:
            assert time.monotonic() < deadline, f"nothing printed '{text}'"
            assert not re.search(r"(?m)^error: .*\n\Z", self.screen), "it has failed"
            time.sleep(0.05)

    @property
    def screen(self):
        return (self._folder / ".screen").read_text(errors="replace")

    def _replaced(self, text):
        def replace(match):
            self.unused.discard(match[0])
            return str(self.replacements[match[0]])

        if self.replacements:
            longest_first = sorted(self.replacements, key=len, reverse=True)
            text = re.sub("|".join(map(re.escape, longest_first)), replace, text)
        assert not _STANDS_FOR_A_SERVER.search(text), f"this names no server of the test's:\n{text}"
        return text

    def _report(self):
        assert select.select([self._reports], [], [], _PATIENCE)[0], "a command did not end"
        line = self._reports.readline()
        assert line, "the shell has ended"
        return line.decode().strip()


@contextlib.contextmanager
def following(page, folder, replacements=(), *, whole=True):
    """`page` is below docs/. The shell has this process's environment, and `folder` as its home."""
    folder.mkdir(exist_ok=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    ours, theirs = os.pipe()
    with open(ours, "rb", 0) as reports, (folder / ".screen").open("ab") as screen:
        shell = subprocess.Popen(
            ["bash", "--noprofile", "--norc", "-o", "pipefail"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=screen,
            stderr=screen,
            cwd=folder,
            env=os.environ | {"PATH": path, "HOME": str(folder), "reports": str(theirs)},
            pass_fds=[theirs],
            start_new_session=True,
        )
        os.close(theirs)
        reader = Reader(DOCS / page, folder, dict(replacements), shell, reports)
        try:
            shell.stdin.write(_TRAPS)
            yield reader
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.communicate()
            print(reader.screen)
    assert not reader.unused, f"not replaced: {reader.unused}"
    assert not (whole and reader.left), f"not run: {[each.heading for each in reader.left]}"


def recover(folder, server, location, key_file, snapshot):
    """Follows the recovery guide on what another guide has stored. Returns the directory."""
    replacements = on_s3(server, location.split("/")[2]) | {
        "s3://backups/site-a": location,
        "$PWD/site.key": key_file,
        "snapshot=db": f"snapshot={snapshot}",
    }
    with following("guides/recovery.md", folder, replacements, whole=False) as reader:
        assert location in reader.run("Find the repositories").splitlines()
        assert snapshot in reader.run("Find the snapshot")
        reader.run("Restore it")
    return folder / "restored"
