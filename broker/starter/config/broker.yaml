# Unknown keys are errors. Paths are relative to this file.
# A value can read the environment, as api_key does below, or a file, with `file:PATH` in the braces.

data_dir: ../data              # the database and the workspaces
policies: ../policies          # every *.csv in it

providers:
  openai:
    api: [openai-responses, openai-chat]
    base_url: https://api.openai.com/v1
    api_key: ${OPENAI_API_KEY}

models:
  fast:
    provider: openai
    name: gpt-6.1-terra
    # price: {input: 0, output: 0}    # USD per million tokens; default: the provider's list price
    # context_tokens: 32000           # what the server was started with; default: as listed

# connectors:                  # MCP servers whose tools join the catalogue as NAME.TOOL
#   crm: {command: [python, crm_server.py], reads: [get_*], data: [customer]}

executors:
  loop: {adapter: loop, model: fast}
  # claude: {adapter: claude-code, model: fast}    # needs `broker install claude-code`
  # triage: {adapter: mcp, url: "https://triage.example.com/mcp", tool: run, argument: prompt, cost_usd: 0.05}
  # script: {adapter: command, command: [python3, /opt/agent/run.py], mounts: [/opt/agent], model: fast}

routes:                        # the first that matches; its executors in order of preference
  # - {kind: code, executors: [claude, loop]}
  - {executors: [loop]}

budgets:                       # a call is sent only if its worst case fits every budget that covers it
  company: {for: "*", limit_usd: 50, per: month, timezone: UTC}

limits: {max_cost_usd: 1, max_steps: 50, timeout_s: 900}           # a task's defaults
max_limits: {max_cost_usd: 20, max_steps: 500, timeout_s: 7200}    # the most that a request may ask for
