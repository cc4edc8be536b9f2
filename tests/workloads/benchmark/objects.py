"""The case that removes object versions."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

from .databases import COPY, sql
from .product import Product
from .report import compare, require, seconds

KEYS, NEIGHBOUR_KEYS = 50_000, 1000
ENDPOINT = os.environ["AWS_ENDPOINT_URL"]
VERSIONING = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"


def put(path: str, body: str = "") -> None:
    user = f"{os.environ['AWS_ACCESS_KEY_ID']}:{os.environ['AWS_SECRET_ACCESS_KEY']}"
    signed = ["--aws-sigv4", f"aws:amz:{os.environ['AWS_REGION']}:s3", "--user", user]
    call = ["curl", "-sSf", "--noproxy", "*", *signed, "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    subprocess.run([*call, "-X", "PUT", "--data-binary", body, f"{ENDPOINT}/{path}"], check=True)


def filled_bucket() -> Path:
    """Creates a bucket with the objects of tenant 1 and its neighbour 10, and returns its folder in MinIO's data.

    It uploads two versions of one key, and copies MinIO's file for that key to all the others. That takes seconds,
    where uploading them would take minutes.
    """
    bucket = Path(sql("postgres", "SHOW data_directory")).parent.with_name("s3") / f"bench-{uuid.uuid4().hex}"
    put(bucket.name)
    put(f"{bucket.name}?versioning=", VERSIONING)
    for body in ("first", "second"):
        put(f"{bucket.name}/model", body)
    model = bucket / "model" / "xl.meta"
    require(model.exists(), "this case needs MinIO; set SERVERS=conda")
    for tenant, keys in (("1", KEYS), ("10", NEIGHBOUR_KEYS)):
        for number in range(keys):
            key = bucket / "workspaces" / tenant / str(number % 100) / str(number)
            key.mkdir(parents=True)
            shutil.copy(model, key)
    os.sync()
    return bucket


def require_only_the_neighbour(bucket: Path) -> None:
    model = (bucket / "model" / "xl.meta").read_bytes()
    left = [(file.parts[-4], file.read_bytes()) for file in (bucket / "workspaces").rglob("xl.meta")]
    require(left == [("10", model)] * NEIGHBOUR_KEYS, f"{len(left)} keys are left")


def s5cmd() -> str:
    folder = Path(sql("postgres", "SHOW data_directory")).parent.with_name("s5cmd")
    if not folder.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, "--prefix", str(folder), "s5cmd"], check=True)
    return str(folder / "bin" / "s5cmd")


def by_hand(bucket: Path) -> float:
    call = [s5cmd(), "--endpoint-url", ENDPOINT, "rm", "--all-versions", f"s3://{bucket.name}/workspaces/1/*"]
    return seconds(lambda: subprocess.run(call, check=True, stdout=subprocess.DEVNULL))


def purge(bucket: Path) -> float:
    sql("postgres", f"DROP DATABASE IF EXISTS {COPY} WITH (FORCE)", f"CREATE DATABASE {COPY}")
    sql(COPY, "CREATE TABLE workspaces (id bigint PRIMARY KEY); INSERT INTO workspaces VALUES (1), (10)")
    files = f"name = 'files'\nkind = 's3'\nbucket = '{bucket.name}'\nprefixes = ['workspaces/{{tenant}}/']"
    done = Product("workspaces", participants=f"[[participants]]\n{files}").delete(["1"])
    require(done.removed == {"app": 1, "files": 2 * KEYS}, f"the totals are {done.removed}")
    return done.seconds


def versions(runs: int) -> None:
    """100,000 versions of 50,000 keys under a prefix, on MinIO"""
    theirs: list[float] = []
    ours: list[float] = []
    for remove, times in [(by_hand, theirs), (purge, ours)] * runs:
        bucket = filled_bucket()
        times.append(remove(bucket))
        require_only_the_neighbour(bucket)
    compare("s5cmd rm --all-versions", theirs, "tenant-purge", ours)
