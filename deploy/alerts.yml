groups:
  - name: tailcause
    rules:
      - alert: TailcauseIncident
        expr: tailcause_open_incidents{cause!~"unknown|application|cold_start"} > 0
        for: 5s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} is slow because of {{ $labels.cause }}"
          description: The agent's log on {{ $labels.instance }} has the culprit and what to try.
      - alert: TailcauseNodeInterference
        expr: tailcause_node_interference > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Jobs on {{ $labels.instance }} keep losing time to neighbours or hardware"
      - alert: TailcauseGpuFault
        expr: >-
          increase(tailcause_incidents_total{cause="gpu_fault"}[10m]) > 0
          or (tailcause_incidents_total{cause="gpu_fault"}
          unless tailcause_incidents_total{cause="gpu_fault"} offset 10m)
        labels: {severity: critical}
        annotations:
          summary: "A GPU on {{ $labels.instance }} reported an Xid error or was lost"
      - alert: TailcauseDropsEvents
        expr: rate(tailcause_dropped_events_total[10m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "The agent on {{ $labels.instance }} keeps losing {{ $labels.what }}"
