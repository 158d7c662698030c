# A Prometheus rule file. With monitoring.rules.enabled, the chart installs it as a PrometheusRule.
groups:
  - name: warmset
    rules:
      - alert: WarmsetHasNoLeader
        expr: absent(warmset_operator_leading == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Warmset's operator has no leader, so no jobs are being placed.
          description: >-
            Jobs that already have a GPU keep running. Read the operator's log, and check that it can
            reach the API server. If new jobs do start, check that Prometheus scrapes every replica.

      - alert: WarmsetWritesFail
        expr: sum by (outcome) (rate(warmset_operator_writes_total{outcome=~"Refused|Unanswered"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Writes by Warmset's operator keep ending as {{ $labels.outcome }}.
          description: >-
            Search the operator's log for "cannot" to find the failed writes. Change the quota or the
            admission policy that refuses them, or check the API server's health.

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
            The plugin's log says why. Install the driver, set devices.runtimeClassName, or name the GPUs in
            devices.include. If the node has no GPU, remove Warmset's label from it.

      - alert: WarmsetGpuUnhealthy
        expr: max by (node, gpu, reason) (warmset_gpu_state{state="Unhealthy"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} is Unhealthy ({{ $labels.reason }}), and takes no work.
          description: >-
            `kubectl describe gpu {{ $labels.gpu }}` shows the fault. Drain {{ $labels.node }}, and
            reset or replace the GPU. It returns to service when a health probe passes.

      - alert: WarmsetGpuKeepsDegrading
        expr: max by (node, gpu) (max_over_time(warmset_gpu_state{state="Degraded"}[15m]))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Tasks fail on GPU {{ $labels.gpu }} every time that it returns to service.
          description: >-
            Run `kubectl warmset cordon {{ $labels.gpu }}`. Then check the driver and the kernel log
            on {{ $labels.node }}, and look for other processes on the GPU.

      - alert: WarmsetGpuRunsOutOfMemory
        expr: sum by (node, gpu) (increase(warmset_gpu_ooms_total[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Tasks keep running out of memory on GPU {{ $labels.gpu }}.
          description: >-
            The GPU's status.recentOoms names the jobs' namespaces. Stop other processes on the GPU,
            or ask those teams to raise model.gpuMemory or lower model.contextLength.

      - alert: WarmsetCacheOverBudget
        expr: max by (node) (warmset_node_cache_bytes - warmset_node_cache_budget_bytes) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The models in use on {{ $labels.node }} exceed the model cache's budget.
          description: >-
            Models in use cannot be evicted, so the disk may fill. Raise devicePlugin.cacheBudget if
            the disk has space, or lower worker.maxResidentModels.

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
          description: Add nodes, or restore the GPUs that are cordoned or unhealthy.
