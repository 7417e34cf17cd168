"""Real PostgreSQL, Temporal and S3 servers on free loopback ports."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from broker.util.ids import new_id

PROGRAMS = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "harness-broker" / "servers" / "bin"


def find(program):
    folders = [str(PROGRAMS), *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), os.environ["PATH"]]
    return shutil.which(program, path=os.pathsep.join(folders))


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    program = ""
    stop_signal = signal.SIGKILL

    @classmethod
    def problem(cls):
        return None if find(cls.program) else f"`{cls.program}` is missing. Run `make servers`."

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"broker-{Path(self.program).name}-"))
        self.port, *self.other_ports = free_ports(9)
        self.options = {"cwd": self.folder, "env": {"PATH": os.environ["PATH"], "HOME": str(self.folder)}}
        self.prepare()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        pass

    def start(self):
        with (self.folder / "log").open("ab") as log:
            argv = [find(self.program), *map(str, self.arguments())]
            self.process = subprocess.Popen(argv, stdout=log, stderr=log, **self.options)
        deadline = time.monotonic() + 90
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                return self.probe()
            time.sleep(0.1)
        self.stop()
        raise RuntimeError(f"{self.program} did not start: {(self.folder / 'log').read_text()[-2000:]}")

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()


class Postgres(Server):
    program = "postgres"
    # An immediate shutdown, after which it recovers as from a crash.
    stop_signal = signal.SIGQUIT

    @classmethod
    def problem(cls):
        return None if find(cls.program) else "PostgreSQL is missing. Install the `postgresql` package."

    def prepare(self):
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self.options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        # A language's collation, as most installations have, under which ids and names would sort differently.
        locale = ["--locale=C.UTF-8", "--locale-provider=icu", "--icu-locale=en"]
        command = [find("initdb"), "-D", "data", "-U", "broker", "-A", "trust", "-E", "UTF8", "--no-sync", *locale]
        subprocess.run(command, check=True, capture_output=True, **self.options)

    def arguments(self):
        return ["-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", ""]

    def url(self, name):
        return f"postgresql://broker@127.0.0.1:{self.port}/{name}"

    def probe(self):
        self.execute("SELECT 1")

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def new_database(self):
        self.execute(f"CREATE DATABASE {(name := new_id('db'))}")
        return self.url(name)


class Temporal(Server):
    program = "temporal"

    def __init__(self, *, in_memory=False, fairness=True):
        self.fairness = fairness
        self.kept_in = [] if in_memory else ["--db-filename", "temporal.db"]

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def arguments(self):
        place = ["--ip", "127.0.0.1", "--port", self.port, *self.kept_in]
        # Fairness holds within a partition, and one is enough for a small cluster.
        partitions = (f"matching.numTaskqueue{use}Partitions=1" for use in ("Read", "Write"))
        settings = (
            "history.transferProcessorMaxPollRPS=1000",
            f"matching.enableFairness={str(self.fairness).lower()}",
            *partitions,
        )
        tuning = [f"--dynamic-config-value={setting}" for setting in settings]
        return ["server", "start-dev", "--headless", "--log-level", "error", *place, *tuning]

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        command = [find("temporal"), "workflow", "count", "--address", self.address]
        subprocess.run(command, check=True, capture_output=True, timeout=20, **self.options)


class S3(Server):
    program = "weed"
    KEY_ID, SECRET = "made-up-key-id", "made-up-storage-secret"

    def prepare(self):
        self.options["env"] |= {"AWS_ACCESS_KEY_ID": self.KEY_ID, "AWS_SECRET_ACCESS_KEY": self.SECRET}

    def arguments(self):
        names = ["master.port", "master.port.grpc", "volume.port", "volume.port.grpc", "filer.port"]
        names += ["filer.port.grpc", "s3.port.grpc"]
        ports = [f"-{name}={port}" for name, port in zip(names, self.other_ports, strict=False)]
        quiet = ["-master.telemetry=false", "-s3.port.iceberg=0"]
        small = ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-master.peers=none"]
        place = ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-s3.port={self.port}"]
        return ["server", "-s3", *place, *ports, *quiet, *small]

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        # A folder under /buckets is a bucket.
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.other_ports[4]}/buckets/broker/made", b"x", method="PUT"
        )
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20).close()

    def config(self):
        return {
            "url": f"s3://broker/{new_id('test')}",
            "endpoint": f"http://127.0.0.1:{self.port}",
            "region": "us-east-1",
            "access_key_id": self.KEY_ID,
            "secret_access_key": self.SECRET,
        }
