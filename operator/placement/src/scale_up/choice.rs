//! Which pools suit a job.

use crate::filter::Filter;
use crate::learner::Learner;
use crate::plan::NoPool;
use crate::snapshot::{Job, Snapshot};

/// The smallest pools that fit the job, as indices in the snapshot's order. There is at least one.
/// A model that nobody has measured fits them all.
pub fn pools_for(snapshot: &Snapshot, learner: &Learner, job: &Job) -> Result<Vec<usize>, NoPool> {
    let filter = Filter::of(job);
    let mut allowed: Vec<_> = snapshot.pools.iter().enumerate().collect();
    allowed.retain(|(_, it)| filter.allows_pool(it.pool));
    if allowed.is_empty() {
        return Err(NoPool::NotSelected);
    }
    allowed.retain(|(_, it)| it.pool.gpus_per_node >= job.gpu_count());
    let largest_bytes = allowed.iter().map(|(_, it)| it.usable_bytes).max();
    let largest_bytes = largest_bytes.ok_or(NoPool::TooFewGpus(job.gpu_count()))?;
    let smallest = |needed_bytes: u64| {
        let fitting = (allowed.iter()).filter(|(_, it)| needed_bytes <= it.usable_bytes);
        let least = fitting.clone().map(|(_, it)| it.pool.gpu_bytes).min()?;
        let equals = fitting.filter(|(_, it)| it.pool.gpu_bytes == least);
        Some(equals.map(|&(index, _)| index).collect())
    };

    let needed_bytes = |job: &Job| learner.footprint(job).map_or(0, |it| it.least_bytes());
    let variants = job.variants.iter().map(|(variant, _)| variant);
    let offloaded = || {
        let (footprint, most) = (learner.footprint(job)?, job.max_offload_bytes?);
        let most = most / job.gpu_count() as u64;
        let pools = allowed.iter().map(|(_, it)| it.usable_bytes);
        smallest((pools.filter(|&bytes| footprint.offload_bytes(bytes) <= most)).max()?)
    };
    // As on GPUs that exist, an earlier job's measurement alone rules nothing out for good.
    let known = learner.known(job.namespace, job.model);
    let measured_again = || smallest(0).filter(|_| job.has_inherited_footprint(known));
    (variants.chain([job]))
        .find_map(|variant| smallest(needed_bytes(variant)))
        .or_else(offloaded)
        .or_else(measured_again)
        .ok_or(NoPool::TooSmall {
            needed_bytes: needed_bytes(job),
            largest_bytes,
        })
}
