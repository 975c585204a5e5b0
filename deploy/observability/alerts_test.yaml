# Each alert stays quiet at first, and then fires. Run with `promtool test rules alerts_test.yaml`.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="j", instance="a"}'
        values: 1 0x10
      - series: 'triggerd_build_info{job="j", instance="a"}'
        values: 1 stale
      - series: 'up{job="another", instance="b"}'
        values: 0x11
    alert_rule_test:
      - {alertname: TriggerdDown, eval_time: 4m}
      - alertname: TriggerdDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: j, instance: a}
            exp_annotations:
              summary: "a does not answer scrapes."

  - interval: 1m
    input_series:
      - series: 'triggerd_connection_up{connection="c"}'
        values: 1 0 1 0x5
    alert_rule_test:
      - {alertname: TriggerdConnectionDown, eval_time: 3m}
      - alertname: TriggerdConnectionDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, connection: c}
            exp_annotations:
              summary: "The broker of the connection c cannot take messages."

  - interval: 1m
    input_series:
      - series: 'triggerd_metrics_source_up{source="shared_state"}'
        values: 1 0x5
      - series: 'triggerd_metrics_source_up{source="machine"}'
        values: 0x6
    alert_rule_test:
      - {alertname: TriggerdSharedStateDown, eval_time: 2m}
      - alertname: TriggerdSharedStateDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, source: shared_state}
            exp_annotations:
              summary: "PostgreSQL is away; serial triggers, joins and duplicate detection wait for it."

  - interval: 1m
    input_series:
      - series: 'triggerd_receivers{taker="trigger", name="t", state="retrying"}'
        values: 1x10
      - series: 'triggerd_receivers{taker="trigger", name="u", state="running"}'
        values: 1x10
    alert_rule_test:
      - {alertname: TriggerdReceiverRetrying, eval_time: 4m}
      - alertname: TriggerdReceiverRetrying
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, taker: trigger, name: t, state: retrying}
            exp_annotations:
              summary: "The trigger t cannot subscribe; its status says why."

  - interval: 1m
    input_series:
      - series: 'triggerd_sent_messages_total{connection="c", outcome="confirmed"}'
        values: 0+100x30
      - series: 'triggerd_sent_messages_total{connection="c", outcome="refused"}'
        values: 0+1x10 30+20x19
    alert_rule_test:
      - {alertname: TriggerdSendsFailing, eval_time: 10m}
      - alertname: TriggerdSendsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, connection: c}
            exp_annotations:
              summary: "Over 5% of the sends on the connection c fail."

  - interval: 1m
    input_series:
      - series: 'triggerd_trigger_state{trigger="t", state="suspended"}'
        values: 1x20
      - series: 'triggerd_trigger_state{trigger="u", state="suspended"}'
        values: 0x20
    alert_rule_test:
      - {alertname: TriggerdTriggerSuspended, eval_time: 14m}
      - alertname: TriggerdTriggerSuspended
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, trigger: t, state: suspended}
            exp_annotations:
              summary: "The trigger t is suspended; its status says why."

  - interval: 1m
    input_series:
      - series: 'triggerd_trigger_messages_total{trigger="t", outcome="succeeded"}'
        values: 0+100x40
      - series: 'triggerd_trigger_errors_total{trigger="t", kind="transient"}'
        values: 0+1x15 65+50x24
    alert_rule_test:
      - {alertname: TriggerdTriggerFailing, eval_time: 15m}
      - alertname: TriggerdTriggerFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, trigger: t}
            exp_annotations:
              summary: "The trigger t has an error for every ten messages, or more."

  - interval: 1m
    input_series:
      - series: 'triggerd_trigger_pending_messages{trigger="t"}'
        values: 5x40
      - series: 'triggerd_trigger_state{trigger="t", state="enabled"}'
        values: 1x40
      - series: 'triggerd_trigger_messages_total{trigger="t", outcome="succeeded"}'
        values: 0+1x15 15x24
    alert_rule_test:
      - {alertname: TriggerdTriggerStalled, eval_time: 15m}
      - alertname: TriggerdTriggerStalled
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: critical, trigger: t}
            exp_annotations:
              summary: "The trigger t has messages and finishes none; is its service running?"

  - interval: 1m
    input_series:
      - series: 'triggerd_dead_letters{destination="dead.trigger.t"}'
        values: 0x9 1x10
    alert_rule_test:
      - {alertname: TriggerdDeadLetters, eval_time: 9m}
      - alertname: TriggerdDeadLetters
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, destination: dead.trigger.t}
            exp_annotations:
              summary: "dead.trigger.t holds dead letters; replay or purge them."

  - interval: 1m
    input_series:
      - series: 'triggerd_backlog_oldest_age_seconds{destination="q"}'
        values: 0+60x30
    alert_rule_test:
      - {alertname: TriggerdBacklogOld, eval_time: 15m}
      - alertname: TriggerdBacklogOld
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, destination: q}
            exp_annotations:
              summary: "A message has waited in q for over 15 minutes."

  - interval: 1m
    input_series:
      - series: 'triggerd_backlog_messages{destination="q"}'
        values: 20000+100x40
      - series: 'triggerd_backlog_messages{destination="draining"}'
        values: 90000-100x40
    alert_rule_test:
      - {alertname: TriggerdBacklogGrowing, eval_time: 20m}
      - alertname: TriggerdBacklogGrowing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, destination: q}
            exp_annotations:
              summary: "q is deep, and has grown for half an hour."

  - interval: 1m
    input_series:
      - series: 'triggerd_forward_oldest_age_seconds{connection="c"}'
        values: 0+60x30
      - series: 'triggerd_forward_over_threshold{connection="c"}'
        values: 0x30
    alert_rule_test:
      - {alertname: TriggerdForwardingBehind, eval_time: 15m}
      - alertname: TriggerdForwardingBehind
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, connection: c}
            exp_annotations:
              summary: "The agent c has an old or a large backlog."

  - interval: 1m
    input_series:
      - series: 'triggerd_disk_available_bytes{directory="data"}'
        values: 20-1x19
      - series: 'triggerd_disk_size_bytes{directory="data"}'
        values: 100x19
    alert_rule_test:
      - {alertname: TriggerdDiskLow, eval_time: 10m}
      - alertname: TriggerdDiskLow
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, directory: data}
            exp_annotations:
              summary: "Under 10% of the data disk is free; a full one refuses sends."

  - interval: 1m
    input_series:
      - series: 'triggerd_memory_used_bytes{direction="incoming"}'
        values: 50x4 95x20
      - series: 'triggerd_memory_budget_bytes{direction="incoming"}'
        values: 100x25
    alert_rule_test:
      - {alertname: TriggerdMemoryBudgetFull, eval_time: 16m}
      - alertname: TriggerdMemoryBudgetFull
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, direction: incoming}
            exp_annotations:
              summary: "The incoming memory budget is used up, which slows messages down."
