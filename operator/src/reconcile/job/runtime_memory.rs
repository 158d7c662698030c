//! Sizes a runtime's worker from its model and from the nodes, once the model's size is known.
//!
//! The size goes in the job's status, as when a worker asks for more. Without it, the runtime's first
//! worker would start only to say that it is too small.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;

use warmset_core::{ModelKey, Placeholder, Runtime, Tier};
use warmset_crds::{InferenceJob, InferenceJobStatus};
use warmset_placement::{self as planner, Filter};

use crate::cache::variants;
use crate::executor::write::Write;
use crate::meta::id;
use crate::pod::{requests, resources};
use crate::reconcile::view::View;
use crate::reconcile::worker::{schedulable, size};

/// One more byte for this many covers the worker's own margin, and an estimate that is a little low.
const BYTES_PER_SPARE_BYTE: u64 = 4;
/// A server's pinned buffers are rounded up to powers of two, so its weights can take twice their size.
const SLEEPING_WEIGHTS_FACTOR: u64 = 2;

/// Holds what is the same for every job of a cycle.
pub struct Sizer<'a> {
    view: View<'a>,
    nodes: OnceCell<Vec<NodeMemory<'a>>>,
    /// The raised memory of the workers that hold each model, by namespace, model and width.
    warm: OnceCell<HashMap<(&'a str, ModelKey, usize), u64>>,
}

struct NodeMemory<'a> {
    node: planner::Node<'a>,
    /// Each with the memory that a model may use. A CPU slot has none.
    gpus: Vec<(planner::Gpu<'a>, Option<u64>)>,
    allocatable_bytes: u64,
    /// What its other pods leave.
    available_bytes: u64,
}

impl<'a> Sizer<'a> {
    pub fn new(view: View<'a>) -> Self {
        let (nodes, warm) = (OnceCell::new(), OnceCell::new());
        Self { view, nodes, warm }
    }

    /// Adds the size to a status that is about to be written, so that it costs no extra write. A job
    /// keeps the workers that it has, so this waits until it has none.
    pub fn add_to(&self, write: &mut Write) {
        let Write::SetStatus { job, status, .. } = write else {
            return;
        };
        let is_running = status.attempts.iter().any(|it| it.ended_at.is_none());
        let old = job.model_status();
        let is_due = status.model.as_ref().is_some_and(|new| {
            new.worker_memory_bytes.is_none()
                || new.gpus_per_worker != old.and_then(|old| old.gpus_per_worker)
        });
        if is_due && !is_running && !status.phase.is_finished() {
            let bytes = self.bytes(job, status);
            if let Some(model) = &mut status.model {
                model.worker_memory_bytes = model.worker_memory_bytes.max(bytes);
            }
        }
    }

    /// The memory for the job's workers once it has this status. `None` if there is no estimate, or
    /// if the default is enough.
    pub fn bytes(&self, job: &Arc<InferenceJob>, status: &InferenceJobStatus) -> Option<u64> {
        let view = self.view;
        let name = job
            .spec
            .runtime
            .as_ref()
            .or(status.runtime.as_ref().map(|it| &it.name))?;
        let runtime = &view.cache.runtimes.get(("", name))?.spec.runtime;
        let is_stated = (job.spec.resources.as_ref()).is_some_and(|it| it.memory.is_some());
        let rule = (runtime.host_memory).filter(|_| !is_stated && runtime.memory.is_none())?;
        let weight_bytes = status.model.as_ref()?.footprint?.weight_bytes;
        let gpus = gpus_per_worker(job, status);

        let needed = rule.bytes(weight_bytes, gpus);
        let default = resources::chart_memory_bytes(view.template.resources());
        let warm = self.of_warm_worker(job, status, name, gpus);
        let bytes = match warm.filter(|&bytes| bytes.max(default) >= needed) {
            Some(bytes) => bytes,
            None => self.choose(job, status, runtime, [weight_bytes, needed])?,
        };
        (bytes > default).then_some(bytes)
    }

    /// Asking for more than this would replace a worker that has the model.
    fn of_warm_worker(
        &self,
        job: &InferenceJob,
        status: &InferenceJobStatus,
        runtime: &str,
        gpus: usize,
    ) -> Option<u64> {
        let listed = variants::listed(job).ok()?;
        let shown = status.model.as_ref()?.variant.as_ref();
        let current = listed.iter().find(|one| shown.is_some_and(|it| one.is(it)));
        let mut variant = current.or(listed.first())?.variant.clone();
        variant.runtime = Some(runtime.to_owned());
        let warm = self.warm.get_or_init(|| warm_workers(self.view));
        warm.get(&(id(job).0, variant.key(), gpus)).copied()
    }

    /// The most memory that a worker could have now on a node that can run the job's model. `None` if
    /// there is no such node.
    pub fn available_bytes(&self, job: &InferenceJob, status: &InferenceJobStatus) -> Option<u64> {
        let overhead = self.view.cache.capacity.overhead_in(id(job).0).memory_bytes;
        let nodes = self.suitable_nodes(job, status).into_iter();
        nodes
            .map(|it| it.available_bytes.saturating_sub(overhead))
            .max()
    }

    /// The nodes that have enough GPUs that the job may use and that its model fits.
    fn suitable_nodes(
        &self,
        job: &InferenceJob,
        status: &InferenceJobStatus,
    ) -> Vec<&NodeMemory<'a>> {
        let gpus = gpus_per_worker(job, status);
        let whole = status.model.as_ref().and_then(|it| it.footprint);
        let share = whole.map_or(0, |it| it.per_gpu(gpus).least_bytes());
        let filter = Filter::of_placement(job.spec.placement.as_ref());
        let nodes = self.nodes.get_or_init(|| nodes(self.view)).iter();
        let suitable = nodes.filter(|it| {
            let usable = it.gpus.iter().filter(|(gpu, bytes)| {
                bytes.is_none_or(|bytes| share <= bytes)
                    && gpu.out_of_service(&it.node).is_none()
                    && filter.allows(gpu, &it.node)
            });
            usable.count() >= gpus
        });
        suitable.collect()
    }

    /// `None` if no worker can be large enough. A worker then refuses the model, and the job says why.
    fn choose(
        &self,
        job: &InferenceJob,
        status: &InferenceJobStatus,
        runtime: &Runtime,
        [weight_bytes, needed]: [u64; 2],
    ) -> Option<u64> {
        let namespace = id(job).0;
        let limits = size::limits(self.view, namespace);
        // Nothing says how large a node that is yet to come will be, so it gets no spare memory.
        let most = (self.available_bytes(job, status).unwrap_or(needed))
            .min(limits.max_memory_bytes.unwrap_or(u64::MAX));
        if needed > most {
            return None;
        }

        // Room for a sleeping model must not take another GPU's memory on any node that suits the job.
        let overhead = self.view.cache.capacity.overhead_in(namespace).memory_bytes;
        let gpus = gpus_per_worker(job, status) as u64;
        let shares = (self.suitable_nodes(job, status).into_iter())
            .filter(|it| it.gpus.iter().any(|(_, bytes)| bytes.is_some()))
            .map(|it| {
                (it.allocatable_bytes / it.gpus.len() as u64 * gpus).saturating_sub(overhead)
            });
        let share =
            (shares.min().unwrap_or(0).min(most)).min(limits.memory_share_bytes(job.parallelism()));
        let sleeper = needed.saturating_add(weight_bytes.saturating_mul(SLEEPING_WEIGHTS_FACTOR));
        let roomy = rounded_with_spare(needed.saturating_add(sleeper));
        let can_sleep = runtime.sleep.is_some() && runtime.takes(Placeholder::Sleep);
        Some(if can_sleep && roomy <= share {
            roomy
        } else {
            rounded_with_spare(needed).min(most)
        })
    }
}

fn gpus_per_worker(job: &InferenceJob, status: &InferenceJobStatus) -> usize {
    let chosen = status.model.as_ref().and_then(|it| it.gpus_per_worker);
    job.spec.gpus_per_worker.or(chosen).unwrap_or(1) as usize
}

/// Rounds up to a power of two or three quarters of one, so that similar models share workers.
fn rounded_with_spare(bytes: u64) -> u64 {
    let bytes = bytes.saturating_add(bytes / BYTES_PER_SPARE_BYTE);
    let power = bytes.checked_next_power_of_two().unwrap_or(u64::MAX);
    Some(power / 4 * 3)
        .filter(|&less| less >= bytes)
        .unwrap_or(power)
}

fn nodes(view: View<'_>) -> Vec<NodeMemory<'_>> {
    let nodes = view.cache.nodes.iter().map(|cached| &*cached.object);
    let described = nodes.filter_map(|node| {
        let gpus = view.cache.gpus_on(id(node).1).map(|gpu| {
            let memory = gpu.status.as_ref().and_then(|it| it.memory);
            let bytes = memory.map(|it| it.total_bytes.saturating_sub(it.used_by_others_bytes));
            (schedulable::describe_gpu(gpu, Some(node)), bytes)
        });
        Some(NodeMemory {
            gpus: Some(gpus.collect::<Vec<_>>()).filter(|it| !it.is_empty())?,
            node: schedulable::describe_node(view, id(node).1, Some(node)),
            allocatable_bytes: requests::allocatable(node).memory_bytes,
            available_bytes: view.cache.capacity.for_workers(node).memory_bytes,
        })
    });
    described.collect()
}

fn warm_workers(view: View<'_>) -> HashMap<(&str, ModelKey, usize), u64> {
    let mut warm = HashMap::new();
    for gpu in view.cache.gpus.iter().map(|cached| &*cached.object) {
        let (Some(holder), Some(status)) = (&gpu.spec.holder, &gpu.status) else {
            continue;
        };
        let pod = view.cache.pods.cached(holder.worker());
        let Some(profile) = pod
            .map(|it| &it.derived)
            .filter(|it| it.size.memory_bytes.is_none())
        else {
            continue;
        };
        let bytes = profile.size.raised_memory_bytes.unwrap_or(0);
        let models = status.resident_models.iter();
        for model in models.filter(|it| it.tier != Tier::Disk && it.runtime.is_some()) {
            let key = (&*holder.namespace, model.key(), profile.gpu_count());
            let least = warm.entry(key).or_insert(bytes);
            *least = bytes.min(*least);
        }
    }
    warm
}
