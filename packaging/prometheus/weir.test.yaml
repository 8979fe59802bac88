# promtool test rules weir.test.yaml
rule_files: [weir.rules.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="weir", instance="a"}', values: 0x20}
      - {series: 'up{job="node", instance="b"}', values: 0x20}
      - {series: 'weir_up{job="weir", instance="c"}', values: 0x20}
      - {series: 'weir_up{job="weir", instance="d"}', values: 1x20}
    alert_rule_test:
      - {alertname: WeirUnreadable, eval_time: 4m}
      - alertname: WeirUnreadable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: weir, instance: a}
            exp_annotations:
              summary: "No metrics from weir on a"
              description: Limiting goes on without weir serve. Check its log and weir status.
          - exp_labels: {severity: warning, job: weir, instance: c}
            exp_annotations:
              summary: "No metrics from weir on c"
              description: Limiting goes on without weir serve. Check its log and weir status.

  - interval: 1m
    input_series:
      - {series: 'weir_attached{instance="a"}', values: 0x20}
      - {series: 'weir_attached{instance="b"}', values: 1 1 1 0 0 1x15}
    alert_rule_test:
      - {alertname: WeirDetached, eval_time: 4m}
      - alertname: WeirDetached
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "weir protects no interface on a"
              description: Run weir attach, or start its service.

  - interval: 1m
    input_series:
      - {series: 'weir_flood{instance="a", rule="dns", level="total"}', values: 1x9}
      - {series: 'weir_flood{instance="a", rule="brief", level="total"}', values: 0 0 0 1 0 0}
    alert_rule_test:
      - {alertname: WeirFlood, eval_time: 1m}
      - alertname: WeirFlood
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, rule: dns, level: total}
            exp_annotations:
              summary: "Rule dns on a is under a flood"
              description: "Its total limit is refusing packets, and regulars go first. Run weir top."

  - interval: 1m
    input_series:
      - {series: 'weir_new_sources_total{instance="a", rule="open"}', values: 0+6000000x9}
      - {series: 'weir_limit_rate{instance="a", rule="open", level="per_source", unit="packets"}', values: 100x9}
      - {series: 'weir_new_sources_total{instance="a", rule="held"}', values: 0+6000000x9}
      - {series: 'weir_limit_rate{instance="a", rule="held", level="total", unit="packets"}', values: 100x9}
      - {series: 'weir_limit_rate{instance="a", rule="held", level="total", unit="bytes"}', values: 100x9}
      - {series: 'weir_new_sources_total{instance="a", rule="quiet"}', values: 0+600x9}
    alert_rule_test:
      - {alertname: WeirForgedFloodPassing, eval_time: 2m}
      - alertname: WeirForgedFloodPassing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, rule: open}
            exp_annotations:
              summary: "A flood of new addresses is passing rule open on a"
              description: A per_source limit cannot stop it. Add a total to the rule.

  - interval: 1m
    input_series:
      - {series: 'weir_packets_total{instance="a", rule="weir:arp", verdict="dropped", reason="source_rate"}', values: 0+60x20}
      - {series: 'weir_packets_total{instance="a", rule="weir:ban", verdict="dropped", reason="banned"}', values: 0+60x20}
      - {series: 'weir_packets_total{instance="a", rule="dns", verdict="dropped", reason="source_rate"}', values: 0+60x20}
    alert_rule_test:
      - {alertname: WeirHostEssentialsDropped, eval_time: 9m}
      - alertname: WeirHostEssentialsDropped
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, rule: weir:arp}
            exp_annotations:
              summary: "weir:arp on a is over its budget"
              description: Traffic that keeps the host on the network is being flooded. Run weir top.

  - interval: 1m
    input_series:
      - {series: 'weir_table_errors_total{instance="a"}', values: 0+60x20}
      - {series: 'weir_table_errors_total{instance="b"}', values: 7x20}
    alert_rule_test:
      - {alertname: WeirTableErrors, eval_time: 9m}
      - alertname: WeirTableErrors
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "weir on a cannot record some heavy sources"
              description: Raise tables.sources in the policy.

  - interval: 4m
    input_series:
      - {series: 'weir_observe{instance="a"}', values: 1x400}
      - {series: 'weir_observe{instance="b"}', values: 0x400}
    alert_rule_test:
      - {alertname: WeirLeftObserving, eval_time: 23h}
      - alertname: WeirLeftObserving
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations:
              summary: "weir on a has dropped nothing for a day, because it only observes"
              description: Run weir apply --enforce once the limits are right.

  - interval: 1m
    input_series:
      - {series: 'weir_fleet_local_limit{instance="a", rule="dns"}', values: 1x9}
      - {series: 'weir_fleet_local_limit{instance="b", rule="dns"}', values: 0x9}
    alert_rule_test:
      - {alertname: WeirFleetOnLocalLimit, eval_time: 1m}
      - alertname: WeirFleetOnLocalLimit
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, rule: dns}
            exp_annotations:
              summary: "Fleet rule dns on a is running on its local limit"
              description: The host is not in sync with the store. weir status says why.

  - interval: 1m
    input_series:
      - {series: 'weir_fleet_bad_entries_total{instance="a"}', values: 0 0 0 2x9}
    alert_rule_test:
      - {alertname: WeirFleetBadData, eval_time: 2m}
      - alertname: WeirFleetBadData
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations:
              summary: "weir on a skipped bad entries in the fleet's store"
              description: Something else writes to the fleet's keys.
