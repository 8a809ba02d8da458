"""A fake of the EBS direct APIs and of EC2's DescribeSnapshots, on loopback, for real botocore.

Routes, parameters, their limits and the errors' statuses come from botocore's service model. Where
AWS does not say what happens, the fake does what is worst for a client.
"""

import base64
import bisect
import functools
import hashlib
import json
import random
import re
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from botocore.session import Session

BLOCK = 512 << 10
PER_GIB = 2048
ZEROS = bytes(BLOCK)
REGION, KEY_ID, SECRET = "eu-north-1", "AKIAFAKEEBS", "fake-ebs-secret"
KMS_KEY = f"arn:aws:kms:{REGION}:123456789012:key/1234abcd-12ab"
NO_VOLUME = "vol-ffffffff"
LOST, CUT, FLIPPED, HTML = "lost", "cut", "flipped", "html"  # what may become of a good reply


class ApiError(Exception):
    def __init__(self, code, reason=None, message="refused by the fake", status=None):
        self.code, self.reason, self.message = code, reason, message
        shape = _model().shape_for_error_code(code)
        self.status = status or (shape.metadata["error"]["httpStatusCode"] if shape else 400)


def invalid(reason="INVALID_PARAMETER_VALUE", message="refused by the fake"):
    return ApiError("ValidationException", reason, message)


def checksum(data):
    return base64.b64encode(hashlib.sha256(data).digest()).decode()


@functools.cache
def _model():
    return Session().get_service_model("ebs")


@dataclass
class Snapshot:
    id: str
    gibibytes: int
    blocks: dict
    volume_id: str
    lineage: object
    state: str = "completed"
    tier: str = "standard"
    encrypted: bool = False
    started_with: dict | None = None  # if by StartSnapshot
    digests: dict = field(default_factory=dict)
    outcome: str | None = None  # its state once `polls` descriptions have been given
    polls: int = 0

    @property
    def locator(self):
        return f"ebs:{self.id}"

    def block(self, index):
        """As a volume made from it would read."""
        if index in self.blocks or not self.encrypted:
            return self.blocks.get(index, ZEROS)
        return random.Random(index).randbytes(BLOCK)

    def read(self, length):
        return b"".join(self.block(index) for index in range(-(-length // BLOCK)))[:length]


class FakeEbs:
    def __init__(self):
        self.snapshots = {}
        self.calls = Counter()
        self.fetched = Counter()  # by block index
        self.faults = defaultdict(deque)  # by operation: ApiError, LOST etc., a function, or None
        self.denied = set()
        self.page_sizes = lambda most: most
        self.listing_voids_tokens = False
        self.encrypts_by_default = False
        self.polls_to_complete = 1
        self.on_request = lambda operation: None  # outside the lock
        self.block_epoch = self.page_epoch = 0  # raise one to expire the tokens
        self._serial = 0
        self._lock = threading.RLock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake = self
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.environment = {
            **{f"AWS_ENDPOINT_URL{each}": url for each in ("", "_EBS", "_EC2", "_STS")},
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add(self, blocks, volume_id="vol-0a1", gibibytes=1, lineage=None, **more):
        with self._lock:
            self._serial += 1
            name = f"snap-{self._serial:017x}"
            lineage = lineage or (name if volume_id == NO_VOLUME else volume_id)
            self.snapshots[name] = Snapshot(name, gibibytes, blocks, volume_id, lineage, **more)
            return self.snapshots[name]

    def answer(self, operation, parameters):
        """Returns the result, and what is to become of it."""
        self.on_request(operation)
        with self._lock:
            self.calls[operation] += 1
            fault = self.faults[operation].popleft() if self.faults[operation] else None
            fault = fault() if callable(fault) else fault
            if isinstance(fault, ApiError):
                raise fault
            if operation in self.denied or operation == "AssumeRole":
                codes = {"DescribeSnapshots": "UnauthorizedOperation", "AssumeRole": "AccessDenied"}
                raise ApiError(codes.get(operation, "AccessDeniedException"), status=403)
            method = re.sub("(?=[A-Z])", "_", operation).lower()
            return getattr(self, method)(parameters), fault

    def _find(self, name, state="completed"):
        if name not in self.snapshots:
            raise ApiError("ResourceNotFoundException", "SNAPSHOT_NOT_FOUND")
        snapshot = self.snapshots[name]
        if (snapshot.state, snapshot.tier) != (state, "standard") or snapshot.outcome:
            raise invalid("INVALID_SNAPSHOT_ID", f"{name} is {snapshot.state}, {snapshot.tier}")
        return snapshot

    def _token(self, snapshot, index):
        return checksum(f"{snapshot.id} {index} {self.block_epoch}".encode())

    def _page(self, given, snapshot, indexes, scope):
        start = given.get("StartingBlockIndex", 0)
        if "NextToken" in given:
            *issued, start, _ = json.loads(base64.b64decode(given["NextToken"]))
            if issued != [scope, self.page_epoch]:
                raise invalid("INVALID_PAGE_TOKEN")
        self.block_epoch += self.listing_voids_tokens
        first = bisect.bisect_left(indexes, start)
        last = first + self.page_sizes(given.get("MaxResults", 10000))
        page = {"BlockSize": BLOCK, "VolumeSize": snapshot.gibibytes, "ExpiryTime": 2e9}
        if last < len(indexes):
            token = [scope, self.page_epoch, indexes[last], self.calls.total()]
            page["NextToken"] = base64.b64encode(json.dumps(token).encode()).decode()
        return indexes[first:last], page

    def _list_snapshot_blocks(self, given):
        snapshot = self._find(given["SnapshotId"])
        indexes, page = self._page(given, snapshot, sorted(snapshot.blocks), snapshot.id)
        blocks = [{"BlockIndex": n, "BlockToken": self._token(snapshot, n)} for n in indexes]
        return {**page, "Blocks": blocks}

    def _list_changed_blocks(self, given):
        first, second = (self._find(given[f"{each}SnapshotId"]) for each in ("First", "Second"))
        if first.lineage != second.lineage or first is second:
            raise invalid("UNRELATED_SNAPSHOTS")
        # A page counts the blocks that were compared, so one may be empty.
        written = sorted({*first.blocks, *second.blocks})
        indexes, page = self._page(given, second, written, first.id + second.id)
        sides = {"FirstBlockToken": first, "SecondBlockToken": second}
        page["ChangedBlocks"] = [
            {"BlockIndex": n} | {k: self._token(s, n) for k, s in sides.items() if n in s.blocks}
            for n in indexes
            if first.blocks.get(n) is not second.blocks.get(n)
        ]
        return page

    def _get_snapshot_block(self, given):
        snapshot, index = self._find(given["SnapshotId"]), given["BlockIndex"]
        if index not in snapshot.blocks or given["BlockToken"] != self._token(snapshot, index):
            raise invalid("INVALID_BLOCK_TOKEN")
        self.fetched[index] += 1
        data = snapshot.blocks[index]
        sums = {"Checksum": checksum(data), "ChecksumAlgorithm": "SHA256"}
        return {"BlockData": data, "DataLength": len(data), **sums}

    def _start_snapshot(self, given):
        if given["VolumeSize"] > 65536:
            raise invalid("INVALID_VOLUME_SIZE")
        if "KmsKeyArn" in given and not given.get("Encrypted"):
            raise invalid()
        earlier = (s for s in self.snapshots.values() if s.started_with)
        token = given["ClientToken"]
        snapshot = next((s for s in earlier if s.started_with["ClientToken"] == token), None)
        if snapshot and snapshot.started_with != given:
            raise ApiError("ConflictException")
        if snapshot is None:
            snapshot = self.add({}, NO_VOLUME, given["VolumeSize"], state="pending")
            snapshot.started_with = given
            snapshot.encrypted = self.encrypts_by_default or given.get("Encrypted", False)
        key = {name: given[name] for name in ("KmsKeyArn", "VolumeSize") if name in given}
        return {"SnapshotId": snapshot.id, "Status": "pending", "BlockSize": BLOCK, **key}

    def _put_snapshot_block(self, given):
        snapshot, index = self._find(given["SnapshotId"], "pending"), given["BlockIndex"]
        data = given["BlockData"]
        if index >= snapshot.gibibytes * PER_GIB or not len(data) == given["DataLength"] == BLOCK:
            raise invalid("INVALID_BLOCK")
        if checksum(data) != given["Checksum"]:
            raise invalid(message="the checksum does not match")
        snapshot.blocks[index] = ZEROS if data == ZEROS else data
        snapshot.digests[index] = base64.b64decode(given["Checksum"])
        return {"Checksum": given["Checksum"], "ChecksumAlgorithm": "SHA256"}

    def _complete_snapshot(self, given):
        snapshot = self._find(given["SnapshotId"], "pending")
        aggregate = checksum(b"".join(digest for _, digest in sorted(snapshot.digests.items())))
        names = "ChangedBlocksCount", "Checksum", "ChecksumAlgorithm", "ChecksumAggregationMethod"
        is_right = [*map(given.get, names)] == [len(snapshot.blocks), aggregate, "SHA256", "LINEAR"]
        snapshot.outcome = "completed" if is_right else "error"
        snapshot.polls = self.polls_to_complete
        return {"Status": "pending"}

    def _describe_snapshots(self, given):
        if given.get("DryRun") == "true":
            raise ApiError("DryRunOperation", status=412)
        following = ""
        if name := given.get("SnapshotId.1"):
            if name not in self.snapshots:
                raise ApiError("InvalidSnapshot.NotFound", message=f"{name} does not exist.")
            found = [self.snapshots[name]]
        else:
            assert given["Filter.1.Name"] == "volume-id"
            found = [s for s in self.snapshots.values() if s.volume_id == given["Filter.1.Value.1"]]
            found.sort(key=lambda snapshot: checksum(snapshot.id.encode()))
            first = int(given.get("NextToken", 0))
            last = first + self.page_sizes(int(given["MaxResults"]))
            following = f"<nextToken>{last}</nextToken>" if last < len(found) else ""
            found = found[first:last]
        items = "".join(map(self._item, found))
        return f"<Response><snapshotSet>{items}</snapshotSet>{following}</Response>"

    def _item(self, snapshot):
        if snapshot.outcome and not snapshot.polls:
            snapshot.state, snapshot.outcome = snapshot.outcome, None
        snapshot.polls = max(0, snapshot.polls - 1)
        fields = {
            "snapshotId": snapshot.id,
            "volumeId": snapshot.volume_id,
            "status": snapshot.state,
            "startTime": f"2024-01-01T00:00:00.{int(snapshot.id[5:], 16):06}Z",
            "volumeSize": snapshot.gibibytes,
            "encrypted": str(snapshot.encrypted).lower(),
            "storageTier": snapshot.tier,
            "fullSnapshotSizeInBytes": len(snapshot.blocks) * BLOCK,
        }
        return f"<item>{''.join(f'<{k}>{v}</{k}>' for k, v in fields.items())}</item>"


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        scope = re.search(r"Credential=(\w+)/\d+/([\w-]+)/(\w+)/", self.headers["Authorization"])
        key_id, region, service = scope.groups()
        try:
            if (key_id, region) != (KEY_ID, REGION):
                code = "UnrecognizedClientException" if service == "ebs" else "AuthFailure"
                raise ApiError(code, message=f"bad signature\n{self.headers}", status=403)
            if service == "ebs":
                self._serve_ebs(body)
            else:
                given = dict(parse_qsl(body.decode()))
                text, fate = self.server.fake.answer(given["Action"], given)
                self._reply(200, {}, text.encode(), fate)
        except ApiError as error:
            self._refuse(service, error)

    do_POST = do_PUT = do_GET  # noqa: N815

    def _serve_ebs(self, body):
        url = urlsplit(self.path)
        for operation in map(_model().operation_model, _model().operation_names):
            route = re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", operation.http["requestUri"])
            if operation.http["method"] == self.command and (path := re.fullmatch(route, url.path)):
                break
        else:
            raise ApiError("UnknownOperationException", status=404)
        places = {"uri": path.groupdict(), "querystring": dict(parse_qsl(url.query))}
        places["header"] = self.headers
        is_block = operation.has_streaming_input
        places[None] = {"BlockData": body} if is_block else json.loads(body or "{}")
        given = {}
        for name, shape in operation.input_shape.members.items():
            place = places[shape.serialization.get("location")]
            value = place.get(shape.serialization.get("name", name))
            if value is not None:
                given[name] = _checked(name, shape, value)
            elif name in operation.input_shape.required_members:
                raise invalid(message=f"{name} is missing")
        result, fate = self.server.fake.answer(operation.name, given)
        headers = {
            shape.serialization["name"]: result.pop(name)
            for name, shape in operation.output_shape.members.items()
            if shape.serialization.get("location") == "header"
        }
        payload = result.get("BlockData") or json.dumps(result).encode()
        self._reply(operation.http.get("responseCode", 200), headers, payload, fate)

    def _refuse(self, service, error):
        if service == "ebs":
            text = json.dumps({"Message": error.message, "Reason": error.reason})
        else:
            text = f"<Error><Code>{error.code}</Code><Message>{error.message}</Message></Error>"
            text = f"<Errors>{text}</Errors>" if service == "ec2" else text
            text = f"<Response>{text}<RequestID>1</RequestID></Response>"
        self._reply(error.status, {"x-amzn-ErrorType": error.code}, text.encode())

    def _reply(self, status, headers, body, fate=None):
        self.close_connection = fate in (LOST, CUT)
        if fate == LOST:
            return
        if fate in (FLIPPED, HTML):
            body = b"<html>Sign in" if fate == HTML else body[:-1] + bytes([body[-1] ^ 1])
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fate == CUT else body)


def _checked(name, shape, value):
    limits = shape.metadata
    if shape.type_name in ("integer", "long"):
        value = amount = int(value)
    elif shape.type_name == "string":
        amount = len(value)
        is_known = value in limits.get("enum", [value])
        if not (is_known and re.search(limits.get("pattern", ""), value)):
            raise invalid(message=f"{name} is malformed")
    else:
        return value
    if not limits.get("min", amount) <= amount <= limits.get("max", amount):
        raise invalid(message=f"{name} is out of range")
    return value
