# A Prometheus rule file. With monitoring.rules.enabled, the chart installs it as a PrometheusRule.
groups:
  - name: warmset
    rules:
      - alert: WarmsetHasNoLeader
        expr: absent(warmset_operator_leading == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Warmset's operator leads, so no job is placed.
          description: >-
            Work that has a GPU goes on. Read the operator's log, and check that it reaches the API
            server. If jobs do start, check that Prometheus scrapes every replica.

      - alert: WarmsetWritesFail
        expr: sum by (outcome) (rate(warmset_operator_writes_total{outcome=~"Refused|Unanswered"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Writes by Warmset's operator keep ending as {{ $labels.outcome }}.
          description: >-
            Its log names each one, after "cannot". Lift the quota or the admission policy that
            refuses them, or check the API server's health.

      - alert: WarmsetPluginNotReady
        expr: sum(warmset_gpus{state="PluginNotReady"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} GPUs take no work, because their device plugin is not ready."
          description: >-
            Find the pod of the DaemonSet warmset-device-plugin that is not running, and read its
            log. Check that its node still has the label in devicePlugin.nodeSelector.

      - alert: WarmsetNodeHasNoGpu
        expr: max by (node) (warmset_node_gpus) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Warmset's device plugin offers no GPU on {{ $labels.node }}.
          description: >-
            Its log says why. Install the driver, set devices.runtimeClassName, or name the GPUs in
            devices.include. If the node has none, take Warmset's label off it.

      - alert: WarmsetGpuUnhealthy
        expr: max by (node, gpu, reason) (warmset_gpu_state{state="Unhealthy"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} is Unhealthy ({{ $labels.reason }}), and takes no work.
          description: >-
            `kubectl describe gpu {{ $labels.gpu }}` has the fault. Drain {{ $labels.node }}, and
            reset or replace the GPU. It comes back when a probe passes.

      - alert: WarmsetGpuKeepsDegrading
        expr: max by (node, gpu) (max_over_time(warmset_gpu_state{state="Degraded"}[15m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Tasks keep failing on GPU {{ $labels.gpu }}, each time that it has rested.
          description: >-
            Set its spec.unschedulable. Then check the driver and the kernel log on
            {{ $labels.node }}, and look for other processes on the GPU.

      - alert: WarmsetGpuRunsOutOfMemory
        expr: sum by (node, gpu) (increase(warmset_gpu_ooms_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Tasks keep running out of memory on GPU {{ $labels.gpu }}.
          description: >-
            Its status.recentOoms names their namespaces. Stop the other processes on the GPU, or
            have those jobs raise model.gpuMemory or lower model.contextLength.

      - alert: WarmsetCacheOverBudget
        expr: max by (node) (warmset_node_cache_bytes - warmset_node_cache_budget_bytes) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The models in use on {{ $labels.node }} take more disk than its cache's budget.
          description: >-
            None of them can be removed, so the disk may fill. Raise devicePlugin.cacheBudget if
            there is room, or lower worker.maxResidentModels.

      - alert: WarmsetAttemptsFail
        expr: >-
          sum by (reason) (increase(warmset_attempts_failed_total{
            reason=~"HubUnavailable|CacheUnavailable|Storage(Full|Unavailable)|Worker(Crashed|Hung|Lost|NotStarted)|DeviceError|CudaContextLost|HostOutOfMemory"
          }[15m])) >= 5
        labels: {severity: warning}
        annotations:
          summary: Attempts at jobs keep failing with {{ $labels.reason }}.
          description: >-
            `kubectl get events -A --field-selector reason={{ $labels.reason }}` names the jobs, and
            each message has its cause and its fix.

      - alert: WarmsetWorkersStuck
        expr: sum by (namespace) (warmset_jobs{reason="WorkerStuck"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Workers in {{ $labels.namespace }} cannot start.
          description: >-
            `kubectl -n {{ $labels.namespace }} get ij -o wide` names the cause, such as a missing
            image, Secret or volume. Fix it, or suspend the jobs.

      - alert: WarmsetJobWaitsLong
        expr: max by (namespace) (warmset_oldest_pending_job_seconds) > 3600
        labels: {severity: info}
        annotations:
          summary: A job in {{ $labels.namespace }} has been Pending for over an hour.
          description: >-
            `kubectl -n {{ $labels.namespace }} get ij -o wide` says why. Fix what it names, or
            raise the job's priority or its team's maxGpus.

      - alert: WarmsetShortOfGpus
        expr: sum(warmset_unmet_demand_gpus) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Jobs have waited for GPUs for an hour, and could use {{ $value }} more.
          description: Add nodes, or bring back the GPUs that are cordoned or sick.
