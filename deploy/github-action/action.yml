name: Harness Broker task
description: Runs a task on the broker, waits for it, and fails if it does. It needs curl and jq.
inputs:
  url: {description: "The broker's address", required: true}
  key: {description: "A key of the broker, from a secret", required: true}
  input: {description: "What to do. A playbook needs none", default: ""}
  kind: {description: "A playbook", default: general}
  repository: {description: "What the task works on. Leave it empty for none", default: "${{ github.server_url }}/${{ github.repository }}"}
  ref: {description: "Its branch or commit", default: "${{ github.head_ref || github.ref_name }}"}
  deliver: {description: "pull_request or none", default: none}
  request: {description: "More of the request, as JSON, such as checks or fields", default: "{}"}
outputs:
  id: {description: "The task's id", value: "${{ steps.task.outputs.id }}"}
  pull-request: {description: "The address of its pull request", value: "${{ steps.task.outputs.pull-request }}"}
  task: {description: "The whole task, as JSON", value: "${{ steps.task.outputs.task }}"}
runs:
  using: composite
  steps:
    - id: task
      shell: bash
      # Inputs reach the script as variables, so that text from an issue is never run.
      env:
        BROKER_URL: ${{ inputs.url }}
        BROKER_KEY: ${{ inputs.key }}
        INPUT: ${{ inputs.input }}
        KIND: ${{ inputs.kind }}
        REPOSITORY: ${{ inputs.repository }}
        REF: ${{ inputs.ref }}
        DELIVER: ${{ inputs.deliver }}
        REQUEST: ${{ inputs.request }}
      run: |
        reply=$(mktemp)
        call() {
          curl -sS --fail-with-body --retry 8 --retry-connrefused -o "$reply" -H "Authorization: Bearer $BROKER_KEY" \
            "${@:2}" "${BROKER_URL%/}$1" || { jq -c . "$reply" >&2; exit 1; }
        }
        request=$(mktemp)
        jq -n '{input: env.INPUT, kind: env.KIND, deliver: env.DELIVER}
          * (if env.REPOSITORY == "" then {} else {workspace: {git: env.REPOSITORY, ref: env.REF}} end)
          * (env.REQUEST | fromjson)' >"$request"
        key="$GITHUB_RUN_ID/$GITHUB_RUN_ATTEMPT/$GITHUB_JOB/$GITHUB_ACTION/$(git hash-object "$request")"
        call /v1/tasks --data-binary "@$request" -H 'Content-Type: application/json' -H "Idempotency-Key: $key"
        id=$(jq -r .id "$reply")
        trap 'call "/v1/tasks/$id/cancel" -X POST' INT TERM
        while [ "$(jq .ended_at "$reply")" = null ]; do
          if [ "$(jq .waiting_for "$reply")" != null ]; then sleep 5; fi
          call "/v1/tasks/$id?wait=5"
        done
        jq -r '"id=\(.id)", "pull-request=\(.pull_request.url // "")", "task=\(tojson)"' "$reply" >>"$GITHUB_OUTPUT"
        jq -c '{id, status, stop_reason, outcome, cost_usd, pull_request}' "$reply"
        [ "$(jq -r .status "$reply")" = succeeded ]
