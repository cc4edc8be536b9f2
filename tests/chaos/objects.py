"""Direct access to the buckets, which bypasses the proxy that injects S3 faults."""

import json
from typing import Any

import boto3
from botocore.config import Config

# Maps an object key and a version id to that version's ETag, or to None for a delete marker.
Versions = dict[tuple[str, str], str | None]


class Objects:
    def __init__(self) -> None:
        self.client = boto3.client("s3", config=Config(proxies={}, s3={"addressing_style": "path"}))
        for bucket in "files", "ledger":
            self.client.create_bucket(Bucket=bucket)
            self.client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})

    def put(self, key: str, body: str) -> Versions:
        answer = self.client.put_object(Bucket="files", Key=key, Body=body.encode())
        return {(key, answer["VersionId"]): answer["ETag"]}

    def populate(self, tenant: int, versions: int) -> None:
        for number in range(versions):
            self.put(f"w/{tenant}/{number // 3}", str(number))
        self.client.delete_object(Bucket="files", Key=f"w/{tenant}/0")
        for number in 1, 2, 3, 3:
            self.put(f"named/{tenant}-{number}", "named by a row")

    def versions(self) -> Versions:
        found: Versions = {}
        for page in self.client.get_paginator("list_object_versions").paginate(Bucket="files"):
            found |= {(entry["Key"], entry["VersionId"]): entry["ETag"] for entry in page.get("Versions", [])}
            found |= {(entry["Key"], entry["VersionId"]): None for entry in page.get("DeleteMarkers", [])}
        return found

    def ledger(self) -> list[dict[str, Any]]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="ledger", Prefix="purges/tenants/")
        keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return [json.load(self.client.get_object(Bucket="ledger", Key=key)["Body"]) for key in keys]
