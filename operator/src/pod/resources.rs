//! The CPU and memory of a worker's container.
//!
//! The job's `spec.resources` comes first, then the runtime's `memory`, and then the chart's
//! `worker.resources`. A CPU amount that the job does not state is for each of the worker's GPUs, and
//! is adapted to the namespace.

use k8s_openapi::api::core::v1::{LimitRange, ResourceQuota, ResourceRequirements};
use warmset_core::{Profile, Runtime, WorkerSize};

use super::quota;
use crate::quantity::{self, thousandths_of, whole_of};

const CORE: u64 = 1000;
/// The CPU limit where a namespace needs one. It is enough to keep a GPU busy.
const CPU_LIMIT: u64 = 4 * CORE;
/// What a worker may do without is taken from a quota as if this many workers shared it.
const WORKERS_PER_QUOTA: u64 = 8;
/// The request that goes with such a limit if the chart has none. It would otherwise equal the limit.
const CPU_REQUEST: u64 = 100;

/// What a namespace's `LimitRange`s and quotas ask of a worker. CPU is in thousandths of a core.
#[derive(Clone, Copy, Debug, Default)]
pub struct NamespaceLimits {
    default_cpu_limit: Option<u64>,
    min_cpu: Option<u64>,
    max_cpu: Option<u64>,
    /// The most that a limit may be, in thousandths of the request.
    max_cpu_ratio: Option<u64>,
    cpu_limit_quota: Option<u64>,
    memory_quota_bytes: Option<u64>,
    /// Under both kinds of limit.
    pub max_memory_bytes: Option<u64>,
}

impl NamespaceLimits {
    /// The `quotas` are those that count workers.
    pub fn new<'a>(
        ranges: impl Iterator<Item = &'a LimitRange>,
        quotas: impl Iterator<Item = &'a ResourceQuota>,
    ) -> Self {
        fn lower(bound: &mut Option<u64>, other: Option<u64>) {
            *bound = bound.iter().copied().chain(other).min();
        }
        let mut limits = Self::default();
        let items = ranges.flat_map(|range| range.spec.iter().flat_map(|spec| &spec.limits));
        for item in items.filter(|item| ["Container", "Pod"].contains(&&*item.type_)) {
            let cpu = |quantities: &Option<_>| thousandths_of(quantities.as_ref(), "cpu");
            limits.default_cpu_limit = limits.default_cpu_limit.max(cpu(&item.default));
            limits.min_cpu = limits.min_cpu.max(cpu(&item.min));
            lower(&mut limits.max_cpu, cpu(&item.max));
            lower(
                &mut limits.max_cpu_ratio,
                cpu(&item.max_limit_request_ratio),
            );
            lower(
                &mut limits.max_memory_bytes,
                whole_of(item.max.as_ref(), "memory"),
            );
        }
        for quota in quotas {
            lower(
                &mut limits.cpu_limit_quota,
                quota::hard(quota, "limits.cpu"),
            );
            for key in ["limits.memory", "requests.memory", "memory"] {
                lower(
                    &mut limits.memory_quota_bytes,
                    quota::hard(quota, key).map(|it| it / 1000),
                );
            }
        }
        lower(&mut limits.max_memory_bytes, limits.memory_quota_bytes);
        limits
    }

    /// The most memory that each of a job's `workers` may take beyond its needs.
    pub fn memory_share_bytes(&self, workers: u32) -> u64 {
        let workers = WORKERS_PER_QUOTA.max(workers.into());
        (self.memory_quota_bytes).map_or(u64::MAX, |quota| quota / workers)
    }

    /// The limit for a worker that would have none, if it would then be refused or given a default.
    fn cpu_limit(&self, gpus: u64) -> Option<u64> {
        (self.default_cpu_limit.or(self.max_cpu))
            .or(self.max_cpu_ratio)
            .or(self.cpu_limit_quota)?;
        let wanted = (CPU_LIMIT * gpus).max(self.default_cpu_limit.unwrap_or(0));
        let share = self.cpu_limit_quota.map(|quota| {
            let cores = quota / WORKERS_PER_QUOTA / CORE;
            // A limit of zero would be no limit, and would pass a quota of zero.
            (cores.max(1) * CORE * gpus).min(quota.max(1))
        });
        [wanted].into_iter().chain(share).chain(self.max_cpu).min()
    }
}

pub fn of_worker(
    chart: &ResourceRequirements,
    runtime: Option<&Runtime>,
    profile: &Profile,
    namespace: &NamespaceLimits,
) -> ResourceRequirements {
    let (size, gpus) = (profile.size, profile.gpu_count() as u64);
    let for_all_gpus = |millis: u64| {
        let allowed = namespace.max_cpu.unwrap_or(u64::MAX);
        millis.saturating_mul(gpus).min(allowed).max(millis)
    };
    let [chart_request, chart_limit] = [&chart.requests, &chart.limits]
        .map(|it| thousandths_of(it.as_ref(), "cpu").map(for_all_gpus));
    let (mut request, mut limit) = (chart_request.or(chart_limit), chart_limit);
    if size.cpu_millis.is_some() {
        (request, limit) = (size.cpu_millis, size.cpu_millis);
    } else {
        if let (None, Some(allowed)) = (limit, namespace.cpu_limit(gpus)) {
            request = request.or(Some(CPU_REQUEST.min(allowed)));
            limit = Some(allowed).max(request).max(namespace.min_cpu);
        }
        let by_ratio = (limit.zip(namespace.max_cpu_ratio))
            .map(|(limit, ratio)| limit.saturating_mul(1000).div_ceil(ratio.max(1)));
        request = request.max(namespace.min_cpu).max(by_ratio);
    }

    let mut resources = chart.clone();
    let memory = memory_bytes(chart, runtime, size);
    for (amounts, cpu) in [
        (&mut resources.requests, request),
        (&mut resources.limits, limit),
    ] {
        // An amount that is the chart's keeps the chart's spelling.
        if let Some(cpu) = cpu.filter(|_| cpu != thousandths_of(amounts.as_ref(), "cpu")) {
            (amounts.get_or_insert_default()).insert("cpu".to_owned(), quantity::cpu(cpu));
        }
        if whole_of(amounts.as_ref(), "memory") != Some(memory) {
            (amounts.get_or_insert_default()).insert("memory".to_owned(), quantity::memory(memory));
        }
    }
    resources
}

/// The worker's memory request and limit.
pub fn memory_bytes(
    chart: &ResourceRequirements,
    runtime: Option<&Runtime>,
    size: WorkerSize,
) -> u64 {
    let of_runtime = runtime.and_then(|it| quantity::bytes(it.memory.as_deref()?));
    let default = of_runtime.unwrap_or_else(|| chart_memory_bytes(chart));
    (size.memory_bytes).unwrap_or(default.max(size.raised_memory_bytes.unwrap_or(0)))
}

pub fn chart_memory_bytes(chart: &ResourceRequirements) -> u64 {
    whole_of(chart.limits.as_ref(), "memory").unwrap_or(0)
}
