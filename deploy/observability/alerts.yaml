groups:
  - name: triggerd
    rules:
      - alert: TriggerdDown
        expr: up == 0 and on (job, instance) last_over_time(triggerd_build_info[1h])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: TriggerdConnectionDown
        expr: triggerd_connection_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The broker of the connection {{ $labels.connection }} cannot take messages."

      - alert: TriggerdSharedStateDown
        expr: triggerd_metrics_source_up{source="shared_state"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "PostgreSQL is away; serial triggers, joins and duplicate detection wait for it."

      - alert: TriggerdReceiverRetrying
        expr: triggerd_receivers{state="retrying"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.taker }} {{ $labels.name }} cannot subscribe; its status says why."

      - alert: TriggerdSendsFailing
        expr: |
          sum without (destination, outcome) (rate(triggerd_sent_messages_total{outcome!="confirmed"}[5m]))
          / sum without (destination, outcome) (rate(triggerd_sent_messages_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the sends on the connection {{ $labels.connection }} fail."

      - alert: TriggerdTriggerSuspended
        expr: triggerd_trigger_state{state="suspended"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The trigger {{ $labels.trigger }} is suspended; its status says why."

      - alert: TriggerdTriggerFailing
        expr: |
          sum without (kind) (rate(triggerd_trigger_errors_total[5m]))
          > 0.1 * sum without (outcome) (rate(triggerd_trigger_messages_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The trigger {{ $labels.trigger }} has an error for every ten messages, or more."

      - alert: TriggerdTriggerStalled
        expr: |
          triggerd_trigger_pending_messages > 0
          and sum without (outcome) (rate(triggerd_trigger_messages_total[5m])) == 0
          and ignoring (state) triggerd_trigger_state{state="enabled"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The trigger {{ $labels.trigger }} has messages and finishes none; is its service running?"

      - alert: TriggerdDeadLetters
        expr: triggerd_dead_letters > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} holds dead letters; replay or purge them."

      - alert: TriggerdBacklogOld
        expr: triggerd_backlog_oldest_age_seconds > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A message has waited in {{ $labels.destination }} for over 15 minutes."

      - alert: TriggerdBacklogGrowing
        expr: triggerd_backlog_messages > 10000 and deriv(triggerd_backlog_messages[15m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.destination }} is deep, and has grown for half an hour."

      - alert: TriggerdForwardingBehind
        expr: triggerd_forward_oldest_age_seconds > 900 or triggerd_forward_over_threshold == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent {{ $labels.connection }} has an old or a large backlog."

      - alert: TriggerdDiskLow
        expr: triggerd_disk_available_bytes / triggerd_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Under 10% of the {{ $labels.directory }} disk is free; a full one refuses sends."

      - alert: TriggerdMemoryBudgetFull
        expr: triggerd_memory_used_bytes / triggerd_memory_budget_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.direction }} memory budget is used up, which slows messages down."
