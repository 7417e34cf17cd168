"""The three clouds' front doors and token services on loopback, in front of a scripted provider."""

import hashlib
import hmac
import json
import re
import ssl
import struct
import threading
from base64 import b64decode, b64encode
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import parse_qsl, quote, unquote
from zlib import crc32

import httpx2
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

KEY = "made-up-cloud-key-0123456789"
AWS = {
    "access_key_id": "AKIAMADEUP0000000000",
    "secret_access_key": "made-up-secret-01",
    "session_token": "made-up/t0k=",
}
AZURE = {"tenant_id": "made-up-tenant", "client_id": "made-up-client", "client_secret": "made-up-client-secret-01"}
PRIVATE_KEY = rsa.generate_private_key(65537, 2048)
PEM = PRIVATE_KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)
VERTEX = r"/v1(?:beta1)?/projects/[^/]+/locations/[^/]+"


@dataclass
class Received:
    """One request, as it came."""

    target: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def scope(self):
        """The region and the service that it was signed for."""
        return re.search(r"Credential=\w+/\d+/([^,]+)/aws4_request", self.headers["authorization"])[1]


class Cloud(ThreadingHTTPServer):
    """Checks credentials as a cloud does, and has the scripted provider answer."""

    def __init__(self, provider, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.provider, self.received, self.tokens, self.token_requests = provider, [], [], []
        self.token_life_s, self.refusal, self.aws_secrets = 3600, None, {AWS["access_key_id"]: AWS["secret_access_key"]}
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def service_account(self, path):
        account = {"type": "service_account", "project_id": "acme", "client_email": "broker@acme.example"}
        path.write_text(json.dumps(account | {"private_key": PEM.decode(), "token_uri": f"{self.url}/token"}))
        return str(path)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        tenant = f"{self.server.url}/{AZURE['tenant_id']}"
        if not self.path.endswith("/.well-known/openid-configuration"):
            return self.reply(404, {"message": "Not found"})
        addresses = {"token_endpoint": f"{tenant}/oauth2/v2.0/token", "authorization_endpoint": f"{tenant}/authorize"}
        return self.reply(200, addresses | {"issuer": f"{tenant}/v2.0"})

    def do_POST(self):
        cloud, headers = self.server, {name.lower(): value for name, value in self.headers.items()}
        got = Received(self.path, headers, self.rfile.read(int(headers["content-length"])))
        if self.path.endswith("/token"):
            cloud.token_requests.append(dict(parse_qsl(got.raw.decode())))
            cloud.tokens.append(f"made-up-token-{len(cloud.tokens)}")
            token = {"access_token": cloud.tokens[-1], "expires_in": cloud.token_life_s, "token_type": "Bearer"}
            return self.reply(200, token)
        cloud.received.append(got)
        given = {headers.get(name) for name in ("api-key", "x-api-key", "x-goog-api-key")}
        given.add(headers.get("authorization", "").removeprefix("Bearer "))
        if headers.get("authorization", "").startswith("AWS4-HMAC-SHA256"):
            if not is_signed(got, cloud.aws_secrets):
                message = f"The request signature we calculated does not match. The Canonical String was {headers}"
                return self.reply(403, {"message": message}, {"x-amzn-ErrorType": "InvalidSignatureException"})
        elif not given & {KEY, *cloud.tokens}:
            return self.reply(401, {"error": {"code": "401", "message": "Access denied."}})
        return self.reply(*cloud.refusal) if cloud.refusal else self.forward(got)

    def forward(self, got):
        path, body = got.target.removeprefix("/bedrock-mantle").partition("?")[0], got.body
        invoked = re.fullmatch(r"/model/([^/]+)/(invoke|invoke-with-response-stream|count-tokens)", path)
        if invoked:
            path = "/v1/messages/count_tokens" if invoked[2] == "count-tokens" else "/v1/messages"
            if invoked[2] == "count-tokens":
                body = json.loads(b64decode(body["input"]["invokeModel"]["body"]))
            if body.keys() & {"model", "stream"} or not body.keys() >= {"anthropic_version", "max_tokens"}:
                return self.reply(400, {"message": "Malformed input"}, {"x-amzn-ErrorType": "ValidationException"})
            body["model"] = unquote(invoked[1])
            body |= {"stream": True} if invoked[2].endswith("stream") else {}
            if invoked[2] == "count-tokens":
                del body["max_tokens"]
        elif found := re.fullmatch(VERTEX + r"/publishers/anthropic/models/(.+):(streamR|r)awPredict", path):
            path = "/v1/messages/count_tokens" if found[1] == "count-tokens" else "/v1/messages"
            body.setdefault("model", found[1])
        elif found := re.fullmatch(VERTEX + r"/publishers/google(/models/.+)", got.target):
            path = "/v1beta" + found[1]
        elif found := re.fullmatch(r"/anthropic(/v1/.+)", path):
            path = found[1]
        elif found := re.fullmatch(rf"(?:/openai/(?:v1|deployments/[^/]+)|{VERTEX}/publishers/openai/v1)(/.+)", path):
            path = "/v1" + found[1]
        else:
            return self.reply(404, {"message": "Not found"})
        body = {name: value for name, value in body.items() if not name.startswith("anthropic_")}
        provider = self.server.provider
        headers = {"authorization": f"Bearer {provider.api_key}", "anthropic-version": "2023-06-01"}
        answer = httpx2.post(provider.url + path, json=body, headers=headers, trust_env=False)
        kind, content = answer.headers["content-type"], answer.content
        if invoked and kind == "text/event-stream":
            kind, content = (
                "application/vnd.amazon.eventstream",
                b"".join(map(frame, re.findall(rb"data: (.+)", content))),
            )
        elif invoked and invoked[2] == "count-tokens" and answer.is_success:
            content = {"inputTokens": answer.json()["input_tokens"]}
        return self.reply(answer.status_code, content, {"Content-Type": kind})

    def reply(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (
            {"Content-Type": "application/json", "Content-Length": len(content)} | (headers or {})
        ).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


def frame(event):
    """One of Anthropic's events as Bedrock streams it. An error is taken for throttling."""
    if json.loads(event)["type"] == "error":
        names, payload = {":message-type": "exception", ":exception-type": "throttlingException"}, {"message": "Slow."}
    else:
        names, payload = {":message-type": "event", ":event-type": "chunk"}, {"bytes": b64encode(event).decode()}
    names[":content-type"], data = "application/json", json.dumps(payload).encode()
    headers = b"".join(
        bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in names.items()
    )
    lengths = struct.pack(">II", 16 + len(headers) + len(data), len(headers))
    message = lengths + crc32(lengths).to_bytes(4) + headers + data
    return message + crc32(message).to_bytes(4)


def is_signed(got, secrets):
    """Signature Version 4, worked out from what arrived, without AWS's library."""
    pattern = r"Credential=(\w+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)"
    key_id, scope, names, signature = re.search(pattern, got.headers["authorization"]).groups()
    path, _, query = got.target.partition("?")
    pairs = sorted(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in parse_qsl(query))
    headers = "".join(f"{name}:{' '.join(got.headers[name].split())}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", quote(path), "&".join(pairs), headers, names, hashlib.sha256(got.raw).hexdigest()])
    text = f"AWS4-HMAC-SHA256\n{got.headers['x-amz-date']}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    key = f"AWS4{secrets.get(key_id)}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature and "host" in names.split(";")


def certificate(path):
    """Microsoft's library asks for tokens only over TLS."""
    name, now = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "loopback")]), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, PRIVATE_KEY.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    path.write_bytes(PEM + builder.sign(PRIVATE_KEY, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    return str(path)
