// A real OpenID provider on loopback. It prints its issuer, and ends when its input closes.
// Each client's id is its subject, and a token request may add claims as JSON in the header x-claims.
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { createServer } from "node:http";
import Provider from "oidc-provider";

function provider(issuer) {
  const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
  return new Provider(issuer, {
    jwks: { keys: [{ ...key, kid: randomUUID() }] },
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
  server.on("request", (request, response) => {
    if (request.url !== "/new-keys") return answer(request, response);
    answer = provider(issuer);
    response.end();
  });
  console.log(issuer);
});
process.stdin.on("end", () => process.exit()).resume();
