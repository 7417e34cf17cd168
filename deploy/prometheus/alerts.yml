groups:
  - name: harness-broker
    rules:
      - alert: BrokerDown
        expr: >-
          up{job="broker"} == 0 or absent(up{job="broker"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A broker node does not answer Prometheus."
          action: "Check the process, its /readyz, and that the scrape key is still valid."

      - alert: BrokerReloadFailing
        expr: >-
          broker_reload_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An edit to the config or policy is not in force."
          action: "The last good version stays. The console's policy page shows the error."

      - alert: BrokerExecutorFailing
        expr: >-
          sum by (executor) (max by (executor, stop_reason, outcome) (broker_ledger_endings{window="15m",stop_reason=~"error|interrupted|timeout"}))
          / sum by (executor) (max by (executor, stop_reason, outcome) (broker_ledger_endings{window="15m"})) > 0.25
          and sum by (executor) (max by (executor, stop_reason, outcome) (broker_ledger_endings{window="15m"})) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a quarter of attempts on {{ $labels.executor }} break off."
          action: "Open its failed tasks in the console."

      - alert: BrokerWorkRejected
        expr: >-
          sum by (executor) (max by (executor, stop_reason, outcome) (broker_ledger_endings{window="1h",outcome="rejected"}))
          / sum by (executor) (max by (executor, stop_reason, outcome) (broker_ledger_endings{window="1h"})) > 0.5
          and sum by (executor) (max by (executor, stop_reason, outcome) (broker_ledger_endings{window="1h"})) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over half of the work of {{ $labels.executor }} fails its checks."
          action: "Compare executors on the console's outcomes page."

      - alert: BrokerModelCallsFailing
        expr: >-
          sum by (model) (rate(broker_model_calls_total{result="released"}[15m]))
          / sum by (model) (rate(broker_model_calls_total[15m])) > 0.2
          and sum by (model) (increase(broker_model_calls_total[15m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a fifth of calls to {{ $labels.model }} get no answer."
          action: "Check the provider's status, key and quota."

      - alert: BrokerSpendEstimated
        expr: >-
          sum(max by (team, basis) (broker_ledger_spend_usd{window="1h",basis="estimated"}))
          > 0.05 * sum(max by (team, basis) (broker_ledger_spend_usd{window="1h"}))
          and sum(max by (team, basis) (broker_ledger_spend_usd{window="1h",basis="estimated"})) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of spend is estimated."
          action: "Replies are being lost or cut. Check the network, then reconcile with the invoice."

      - alert: BrokerSpendSpike
        expr: >-
          sum by (team) (max by (team, basis) (broker_ledger_spend_usd{window="1h"})) > 20
          and sum by (team) (max by (team, basis) (broker_ledger_spend_usd{window="1h"})) > 5 * (
          sum by (team) (max by (team, basis) (broker_ledger_spend_usd{window="24h"}))
          - sum by (team) (max by (team, basis) (broker_ledger_spend_usd{window="1h"}))) / 23
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The team {{ $labels.team }} spends over five times as fast as in the last day."
          action: "Split its spend by task in the console."

      - alert: BrokerQueueStuck
        expr: >-
          max by (executor) (broker_queue_age_seconds) > 600
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A task has been queued for {{ $labels.executor }} for over ten minutes."
          action: "Check that Temporal and a node with this executor are up, or give it more slots."

      - alert: BrokerNotificationsLost
        expr: >-
          broker_notifications_total{result="given_up"} > 0
          unless broker_notifications_total{result="given_up"} == broker_notifications_total{result="given_up"} offset 1h
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "A notification has been given up."
          action: "The console's notifications page shows its target and the error."
