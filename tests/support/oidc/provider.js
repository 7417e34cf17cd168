// A real OpenID provider on loopback. It prints its issuer, and ends when its input closes.
// Each client's id is its subject, and a token request may add claims as JSON in the header x-claims.
// POST /sign signs any claims, for the tokens of providers that depart from the standard.
import { generateKeyPairSync, randomUUID, sign } from "node:crypto";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

let key, kid;

function signed(claims) {
  const content = [JSON.stringify({ alg: "RS256", kid }), claims].map((part) => Buffer.from(part).toString("base64url")).join(".");
  return `${content}.${sign("sha256", Buffer.from(content), key).toString("base64url")}`;
}

function provider(issuer) {
  key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
  kid = randomUUID();
  return new Provider(issuer, {
    jwks: { keys: [{ ...key.export({ format: "jwk" }), kid }] },
    clients: ["alice", "admin", "role:admin"].map((client_id) => ({
      client_id,
      client_secret: "made-up",
      token_endpoint_auth_method: "client_secret_post",
      grant_types: ["client_credentials"],
      response_types: [],
    })),
    ttl: { ClientCredentials: 600 },
    extraTokenClaims: (context) => JSON.parse(context.get("x-claims") || "{}"),
    features: {
      devInteractions: { enabled: false },
      clientCredentials: { enabled: true },
      resourceIndicators: {
        enabled: true,
        getResourceServerInfo: (context, audience) => ({ scope: "", audience, accessTokenFormat: "jwt" }),
      },
    },
  }).callback();
}

const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  let answer = provider(issuer);
  server.on("request", async (request, response) => {
    if (request.url === "/sign") return response.end(signed(await text(request)));
    if (request.url !== "/new-keys") return answer(request, response);
    answer = provider(issuer);
    response.end();
  });
  console.log(issuer);
});
process.stdin.on("end", () => process.exit()).resume();
