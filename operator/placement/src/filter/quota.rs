//! Which GPUs a namespace may use under its GPU quotas.
//!
//! A quota counts workers' GPUs, idle or not, and a new one never starts past it. So a namespace that has
//! filled a quota may use only the GPUs that it has already, and those that the quota does not count.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::snapshot::{Gpu, GpuQuota, QuotaResource, Snapshot, Worker};

const RESOURCES: usize = QuotaResource::ALL.len();

/// What each namespace with a quota has taken of it, as the decisions so far have left that.
pub struct Quotas<'a> {
    gpus: &'a [Gpu<'a>],
    usage: HashMap<&'a str, Usage<'a>>,
}

#[derive(Default)]
struct Usage<'a> {
    /// By resource. A quota on a resource that no GPU has is left out.
    quotas: [Option<GpuQuota<'a>>; RESOURCES],
    taken: [usize; RESOURCES],
    /// The GPUs that the namespace has within its quotas, in order, and those past a lowered one.
    own: Vec<usize>,
    surplus: Vec<usize>,
    /// Whether there is a GPU that none of its quotas counts.
    has_uncounted: bool,
    /// Whether an overdue job has asked for one GPU of the quota to be kept.
    has_kept_one: bool,
}

/// What is left to a namespace that has filled a quota.
#[derive(Clone, Copy)]
pub struct Allowance<'q, 'a> {
    pub quota: GpuQuota<'a>,
    pub own: &'q [usize],
    /// Whether it allows no GPU at all.
    pub is_empty: bool,
    pub(super) is_full: [bool; RESOURCES],
}

impl Allowance<'_, '_> {
    pub fn allows(&self, index: usize, gpu: &Gpu) -> bool {
        (gpu.quota_resource).is_none_or(|resource| !self.is_full[resource as usize])
            || self.own.binary_search(&index).is_ok()
    }
}

impl<'a> Quotas<'a> {
    pub fn new(snapshot: &'a Snapshot<'a>) -> Self {
        let gpus = &snapshot.gpus[..];
        let mut usage: HashMap<_, Usage> = HashMap::default();
        if snapshot.gpu_quotas.is_empty() {
            return Self { gpus, usage };
        }
        let mut present: Vec<_> = ([None].into_iter().chain(QuotaResource::ALL.map(Some)))
            .filter(|&resource| gpus.iter().any(|gpu| gpu.quota_resource == resource))
            .collect();
        if present.is_empty() || !snapshot.pools.is_empty() {
            present.push(Some(snapshot.pool_resource));
        }
        for &(namespace, quota) in &snapshot.gpu_quotas {
            if present.contains(&Some(quota.resource)) {
                usage.entry(namespace).or_default().quotas[quota.resource as usize] = Some(quota);
            }
        }
        for (index, gpu) in gpus.iter().enumerate() {
            // While a GPU changes hands it counts for both namespaces.
            let next = gpu.tasks.iter().map(|task| task.namespace);
            for namespace in gpu.holder.into_iter().chain(next) {
                if let Some(usage) = usage.get_mut(namespace)
                    && usage.own.last() != Some(&index)
                {
                    usage.own.push(index);
                }
            }
        }
        for usage in usage.values_mut() {
            usage.has_uncounted = present.iter().any(|&it| usage.quota(it).is_none());
            usage.count(gpus);
        }
        Self { gpus, usage }
    }

    pub fn of(&self, namespace: &str, resource: QuotaResource) -> Option<GpuQuota<'a>> {
        self.usage.get(namespace)?.quota(Some(resource))
    }

    /// `None` unless the namespace has filled a quota.
    pub fn allowance(&self, namespace: &str) -> Option<Allowance<'_, 'a>> {
        let usage = self.usage.get(namespace)?;
        let filled = QuotaResource::ALL.map(|resource| {
            let resource = resource as usize;
            usage.quotas[resource].filter(|quota| usage.taken[resource] >= quota.limit())
        });
        Some(Allowance {
            quota: filled.into_iter().flatten().next()?,
            own: &usage.own,
            is_empty: usage.own.is_empty() && !usage.has_uncounted && filled == usage.quotas,
            is_full: filled.map(|quota| quota.is_some()),
        })
    }

    pub fn has_any(&self, namespace: &str) -> bool {
        self.usage.contains_key(namespace)
    }

    /// The GPUs that the namespace has within its quotas, in order.
    pub fn own(&self, namespace: &str) -> &[usize] {
        self.usage.get(namespace).map_or(&[], |usage| &usage.own)
    }

    /// How many more GPUs like this one the namespace may take.
    pub fn spare(&self, namespace: &str, gpu: usize) -> usize {
        let spare = self.usage.get(namespace).and_then(|usage| {
            let quota = usage.quota(self.gpus[gpu].quota_resource)?;
            Some((quota.limit()).saturating_sub(usage.taken[quota.resource as usize]))
        });
        spare.unwrap_or(usize::MAX)
    }

    /// How many of its other GPUs the namespace must give up before it may have all of `gpus`.
    pub fn lacking(&self, namespace: &str, gpus: &[usize]) -> usize {
        let own = self.own(namespace);
        let new = gpus.iter().filter(|gpu| own.binary_search(gpu).is_err());
        new.count().saturating_sub(self.spare(namespace, gpus[0]))
    }

    /// The quota that has no room left for `count` more GPUs like this one.
    pub fn short(&self, namespace: &str, gpu: usize, count: usize) -> Option<GpuQuota<'a>> {
        let quota = self.of(namespace, self.gpus[gpu].quota_resource?);
        quota.filter(|_| self.spare(namespace, gpu) < count)
    }

    /// A quota that would not allow `count` of `gpus` even with no other worker, if none would.
    pub fn too_small(&self, namespace: &str, gpus: &[usize], count: usize) -> Option<GpuQuota<'a>> {
        let usage = self.usage.get(namespace)?;
        let quota = |&gpu: &usize| {
            (usage.quota(self.gpus[gpu].quota_resource)).filter(|it| it.max_kept() < count)
        };
        quota(gpus.first()?).filter(|_| gpus.iter().all(|gpu| quota(gpu).is_some()))
    }

    /// Counts a GPU that the namespace is given, unless it has that one already.
    pub fn take(&mut self, namespace: &str, gpu: usize) {
        if let Some(usage) = self.usage.get_mut(namespace)
            && let Some(resource) = self.gpus[gpu].quota_resource
            && let Err(position) = usage.own.binary_search(&gpu)
        {
            usage.own.insert(position, gpu);
            usage.taken[resource as usize] += 1;
        }
    }

    /// Keeps one GPU of the quota for the namespace's first overdue job, which waits for one of `gpus`.
    /// Later jobs could otherwise have filled the quota whenever one of those came free.
    pub fn keep_one(&mut self, namespace: &str, gpus: &[usize]) {
        if let Some(usage) = self.usage.get_mut(namespace)
            && !std::mem::replace(&mut usage.has_kept_one, true)
            && gpus.iter().all(|gpu| usage.own.binary_search(gpu).is_err())
            && let Some(resource) = gpus.first().and_then(|&gpu| self.gpus[gpu].quota_resource)
        {
            usage.taken[resource as usize] += 1;
        }
    }

    pub fn is_surplus(&self, namespace: &str, gpu: usize) -> bool {
        (self.usage.get(namespace)).is_some_and(|usage| usage.surplus.contains(&gpu))
    }

    /// The GPUs whose workers are past their namespaces' quotas.
    pub fn surplus(&self) -> impl Iterator<Item = usize> {
        self.usage.iter().flat_map(move |(&namespace, usage)| {
            let gpus = usage.surplus.iter().copied();
            gpus.filter(move |&gpu| self.gpus[gpu].holder == Some(namespace))
        })
    }
}

impl<'a> Usage<'a> {
    fn quota(&self, resource: Option<QuotaResource>) -> Option<GpuQuota<'a>> {
        self.quotas[resource? as usize]
    }

    /// Past a quota that was lowered, busy workers are kept first, and then those with the most models.
    fn count(&mut self, gpus: &[Gpu]) {
        let mut all = std::mem::take(&mut self.own);
        all.sort_by_key(|&index| {
            let gpu = &gpus[index];
            let idle_models = gpu.tasks.is_empty().then_some(Reverse(gpu.resident.len()));
            (gpu.worker == Worker::Unavailable, idle_models)
        });
        for index in all {
            let Some(quota) = self.quota(gpus[index].quota_resource) else {
                continue;
            };
            let taken = &mut self.taken[quota.resource as usize];
            *taken += 1;
            if *taken <= quota.max_kept() {
                self.own.push(index);
            } else {
                self.surplus.push(index);
            }
        }
        self.own.sort_unstable();
    }
}
