"""An OpenID provider that signs anyone in at once, for a peer that has no other way in. It takes a port."""

import sys
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa
from yarl import URL

PORT = int(sys.argv[1])
ISSUER, KEY = f"http://127.0.0.1:{PORT}", rsa.generate_private_key(65537, 2048)
PERSON = {"sub": "developer", "email": "developer@example.com", "email_verified": True}
routes = web.RouteTableDef()


@routes.get("/.well-known/openid-configuration")
async def describe(request: web.Request) -> web.Response:
    endpoints = {f"{name}_endpoint": f"{ISSUER}/{name}" for name in ("authorization", "token")}
    offers = {"response_types_supported": ["code"], "id_token_signing_alg_values_supported": ["RS256"]}
    return web.json_response({"issuer": ISSUER, "jwks_uri": f"{ISSUER}/keys", **endpoints, **offers})


@routes.get("/keys")
async def keys(request: web.Request) -> web.Response:
    return web.json_response({"keys": [jwt.algorithms.RSAAlgorithm.to_jwk(KEY.public_key(), as_dict=True)]})


@routes.get("/authorization")
async def authorize(request: web.Request) -> web.Response:
    """The code is the nonce, which the token has to repeat."""
    asked = request.query
    raise web.HTTPFound(URL(asked["redirect_uri"]).with_query(code=asked["nonce"], state=asked["state"]))


@routes.post("/token")
async def token(request: web.Request) -> web.Response:
    now, nonce = int(time.time()), (await request.post())["code"]
    claims = {"iss": ISSUER, "aud": "peer", "iat": now, "exp": now + 3600, "nonce": nonce, **PERSON}
    return web.json_response(
        {"access_token": "-", "token_type": "Bearer", "id_token": jwt.encode(claims, KEY, "RS256")}
    )


app = web.Application()
app.add_routes(routes)
web.run_app(app, host="127.0.0.1", port=PORT, print=None)
