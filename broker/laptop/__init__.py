"""What runs on a developer's own machine. It uses only the standard library, so it installs and starts quickly."""

COMMANDS = {
    "login": "Sign this machine in through the browser, in place of a key.",
    "logout": "End this machine's sign-in.",
    "launch": "Start your own Claude Code, Codex, Gemini CLI, OpenCode or Pi under the broker.",
    "managed-settings": "Print the settings that put Claude Code or Codex under the broker on every laptop.",
    "token": "Print a current access token, for a program that takes a command for its key.",
    "hook": "Put an agent's tool call to the broker. Managed settings run this.",
}
AGENTS = ("claude", "codex", "gemini", "opencode", "pi")
