# Alerts for weir. They expect its scrape job to be named weir. docs/metrics.md describes each.
groups:
  - name: weir
    rules:
      - alert: WeirUnreadable
        expr: up{job="weir"} == 0 or weir_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No metrics from weir on {{ $labels.instance }}"
          description: Limiting goes on without weir serve. Check its log and weir status.

      - alert: WeirDetached
        expr: weir_attached == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "weir protects no interface on {{ $labels.instance }}"
          description: Run weir attach, or start its service.

      - alert: WeirFlood
        expr: weir_flood == 1
        for: 2m # the metric stays 1 for a minute after a single refusal
        labels: {severity: warning}
        annotations:
          summary: "Rule {{ $labels.rule }} on {{ $labels.instance }} is under a flood"
          description: "Its {{ $labels.level }} limit is refusing packets, and regulars go first. Run weir top."

      - alert: WeirForgedFloodPassing
        expr: |
          rate(weir_new_sources_total[2m]) > 10000
            unless ignoring (level, unit) weir_limit_rate{level="total"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A flood of new addresses is passing rule {{ $labels.rule }} on {{ $labels.instance }}"
          description: A per_source limit cannot stop it. Add a total to the rule.

      - alert: WeirHostEssentialsDropped
        expr: |
          sum without (verdict, reason) (
            rate(weir_packets_total{verdict="dropped", rule=~"weir:.*", rule!~"weir:(deny|ban|unreadable)"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rule }} on {{ $labels.instance }} is over its budget"
          description: Traffic that keeps the host on the network is being flooded. Run weir top.

      - alert: WeirTableErrors
        expr: rate(weir_table_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "weir on {{ $labels.instance }} cannot record some heavy sources"
          description: Raise tables.sources in the policy.

      - alert: WeirLeftObserving
        expr: weir_observe == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: "weir on {{ $labels.instance }} has dropped nothing for a day, because it only observes"
          description: Run weir apply --enforce once the limits are right.

      - alert: WeirFleetOnLocalLimit
        expr: weir_fleet_local_limit == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Fleet rule {{ $labels.rule }} on {{ $labels.instance }} is running on its local limit"
          description: The host is not in sync with the store. weir status says why.

      - alert: WeirFleetBadData
        expr: increase(weir_fleet_bad_entries_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "weir on {{ $labels.instance }} skipped bad entries in the fleet's store"
          description: Something else writes to the fleet's keys.
