// A real OpenID provider for a browser's sign-in. It prints its issuer, and ends when its input closes.
// Its one argument is the client's redirect address. Whoever types a name is that person, in the group Finance.
// POST /accounts with {NAME: GROUPS} changes that, and null for the groups says that the person has left.
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const FORM = '<link rel="icon" href="data:,"><form method="post"><input name="login"><button>Go on</button></form>';

const accounts = {};

function findAccount(context, sub) {
  if (accounts[sub] !== null) return { accountId: sub, claims: () => ({ sub, groups: accounts[sub] ?? ["Finance"] }) };
}

const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://localhost:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{
      client_id: "console",
      client_secret: "made up:+secret",
      redirect_uris: [process.argv[2]],
      grant_types: ["authorization_code", "refresh_token"],
    }],
    rotateRefreshToken: true,
    pkce: { required: () => true },
    claims: { openid: ["sub"], profile: ["groups"], email: ["email"] },
    conformIdTokenClaims: false,
    findAccount,
    features: { devInteractions: { enabled: false } },
  });
  const answer = provider.callback();
  server.on("request", async (request, response) => {
    if (request.url === "/accounts") return response.end(JSON.stringify(Object.assign(accounts, JSON.parse(await text(request)))));
    if (!request.url.startsWith("/interaction/")) return answer(request, response);
    if (request.method === "GET") return response.setHeader("content-type", "text/html").end(FORM);
    const accountId = new URLSearchParams(await text(request)).get("login");
    const grant = new provider.Grant({ accountId, clientId: "console" });
    grant.addOIDCScope("openid email profile offline_access");
    await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
  });
  console.log(issuer);
});
process.stdin.on("end", () => process.exit()).resume();
