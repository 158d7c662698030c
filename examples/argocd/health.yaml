# A patch for Argo CD's ConfigMap argocd-cm, which adds a health check for InferenceJobs.
data:
  resource.customizations.health.warmset.dev_InferenceJob: |
    local status = obj.status or {}
    local byPhase = {Succeeded = "Healthy", Failed = "Degraded", Suspended = "Suspended"}
    local health = {status = byPhase[status.phase] or "Progressing", message = "waiting for Warmset's operator"}
    for _, condition in ipairs(status.conditions or {}) do
      if condition.type == "Complete" then
        health.message = condition.reason .. ": " .. condition.message
      end
    end
    return health
