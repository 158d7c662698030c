//! The plugin's Prometheus metrics. They come straight from the slots, so they stay current while the
//! API server is unreachable.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use tokio::sync::watch;
use warmset_core::Tier;
use warmset_crds::{Gpu, GpuStatus};
use warmset_telemetry::{Labels, Monitored, Page};

use crate::model_cache::Usage;

pub struct Metrics {
    node: String,
    cache_budget_bytes: u64,
    /// It is set at the end of the plugin's start.
    cache: OnceLock<watch::Receiver<Usage>>,
    /// Each device's status, and how many tasks have run out of its memory.
    slots: Mutex<BTreeMap<u32, (GpuStatus, u64)>>,
}

impl Metrics {
    pub fn new(node: String, cache_budget_bytes: u64) -> Self {
        Self {
            node,
            cache_budget_bytes,
            cache: OnceLock::new(),
            slots: Mutex::default(),
        }
    }

    /// Call it once the plugin has read its node's objects and caches.
    pub fn mark_ready(&self, cache: watch::Receiver<Usage>) {
        self.cache.get_or_init(|| cache);
    }

    /// A slot with no status has no series.
    pub fn set_slot(&self, slot: u32, status: Option<GpuStatus>, ooms: u64) {
        match status {
            Some(status) => self.slots().insert(slot, (status, ooms)),
            None => self.slots().remove(&slot),
        };
    }

    fn slots(&self) -> MutexGuard<'_, BTreeMap<u32, (GpuStatus, u64)>> {
        self.slots.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn describe_gpus(&self, page: &mut Page) {
        let [mut info, mut states, mut ooms, mut models, mut bytes] = [const { Vec::new() }; 5];
        let [mut total, mut free, mut others] = [const { Vec::new() }; 3];
        for (&slot, (status, oom_count)) in self.slots().iter() {
            let gpu = Gpu::name_for(&self.node, slot);
            let labels = |more: &[(&'static str, &str)]| -> Labels {
                let all = [&[("node", &*self.node), ("gpu", &gpu)], more].concat();
                all.into_iter().map(|(k, v)| (k, v.to_owned())).collect()
            };
            let uuid = status.uuid.as_deref().unwrap_or_default();
            info.push((labels(&[("uuid", uuid), ("product", &status.product)]), 1));
            let state = format!("{:?}", status.state);
            let reason = status.reason.as_deref().unwrap_or_default();
            states.push((labels(&[("state", &state), ("reason", reason)]), 1));
            ooms.push((labels(&[]), *oom_count));
            if let Some(memory) = status.memory {
                total.push((labels(&[]), memory.total_bytes));
                free.push((labels(&[]), memory.free_bytes));
                others.push((labels(&[]), memory.used_by_others_bytes));
            }
            for tier in [Tier::Gpu, Tier::Host] {
                let labels = labels(&[("tier", &format!("{tier:?}"))]);
                let in_tier = status.resident_models.iter().filter(|it| it.tier == tier);
                models.push((labels.clone(), in_tier.clone().count() as u64));
                bytes.push((labels, in_tier.map(|model| model.bytes).sum()));
            }
        }
        page.gauges("gpu_info", "Each device's UUID and product", info);
        page.gauges("gpu_state", "Each device's current state", states);
        page.counters("gpu_ooms", "Tasks that ran out of the GPU's memory", ooms);
        page.gauges("gpu_memory_total_bytes", "The GPU's total memory", total);
        page.gauges("gpu_memory_free_bytes", "The GPU's free memory", free);
        let help = "The GPU's memory that other processes hold";
        page.gauges("gpu_memory_used_by_others_bytes", help, others);
        page.gauges("gpu_resident_models", "The worker's loaded models", models);
        page.gauges("gpu_resident_model_bytes", "Loaded models' memory", bytes);
    }
}

impl Monitored for Metrics {
    fn metrics(&self) -> String {
        let mut page = Page::new("device-plugin");
        if let Some(cache) = self.cache.get() {
            let of_node = |value| [(vec![("node", self.node.clone())], value)];
            let gpus = of_node(self.slots().len() as u64);
            page.gauges("node_gpus", "The node's devices, healthy or not", gpus);
            let used = of_node(cache.borrow().bytes);
            page.gauges("node_cache_bytes", "The size of the model caches", used);
            let budget = of_node(self.cache_budget_bytes);
            page.gauges("node_cache_budget_bytes", "The caches' size limit", budget);
        }
        self.describe_gpus(&mut page);
        page.finish(None)
    }

    fn is_ready(&self) -> bool {
        self.cache.get().is_some()
    }
}
