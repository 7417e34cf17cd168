// A real OpenID provider for a browser's sign-in. It prints its issuer, and ends when its input closes.
// Its one argument is the client's redirect address. Whoever types a name is that person, in the group Finance.
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import Provider from "oidc-provider";

const FORM = '<link rel="icon" href="data:,"><form method="post"><input name="login"><button>Go on</button></form>';

const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://localhost:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "console", client_secret: "made up:+secret", redirect_uris: [process.argv[2]] }],
    pkce: { required: () => true },
    claims: { openid: ["sub"], profile: ["groups"], email: ["email"] },
    conformIdTokenClaims: false,
    findAccount: (context, sub) => ({ accountId: sub, claims: () => ({ sub, groups: ["Finance"] }) }),
    features: { devInteractions: { enabled: false } },
  });
  const answer = provider.callback();
  server.on("request", async (request, response) => {
    if (!request.url.startsWith("/interaction/")) return answer(request, response);
    if (request.method === "GET") return response.setHeader("content-type", "text/html").end(FORM);
    const accountId = new URLSearchParams(await text(request)).get("login");
    const grant = new provider.Grant({ accountId, clientId: "console" });
    grant.addOIDCScope("openid email profile");
    await provider.interactionFinished(request, response, { login: { accountId }, consent: { grantId: await grant.save() } });
  });
  console.log(issuer);
});
process.stdin.on("end", () => process.exit()).resume();
