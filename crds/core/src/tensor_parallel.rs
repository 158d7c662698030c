//! How a model is split across a worker's GPUs. The planner and the worker both apply these rules.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limits::MAX_GPUS_PER_WORKER;
use crate::{Footprint, Sizing};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Heads {
    /// The number of attention heads in a layer.
    pub query: u64,
    /// The number of key and value heads in a layer.
    pub key_value: u64,
}

impl Heads {
    /// Each GPU gets whole query heads. Key and value heads are either divided or replicated.
    pub fn split_across(self, gpus: u32) -> bool {
        let gpus = u64::from(gpus);
        self.query.is_multiple_of(gpus)
            && (self.key_value.is_multiple_of(gpus) || gpus.is_multiple_of(self.key_value))
    }
}

impl Footprint {
    /// The numbers of GPUs that the model can be split across, the fewest first. A model whose heads
    /// are unknown is not split.
    pub fn gpu_counts(&self) -> impl Iterator<Item = u32> + use<> {
        let heads = self.heads;
        (1..=MAX_GPUS_PER_WORKER)
            .filter(move |&gpus| gpus == 1 || heads.is_some_and(|it| it.split_across(gpus)))
    }

    /// What each of `gpus` GPUs needs. A reported footprint is always that of the whole model.
    #[must_use]
    pub fn per_gpu(self, gpus: usize) -> Self {
        let gpus = gpus.max(1) as u64;
        let kv_shards = (self.heads).map_or(gpus, |it| it.key_value.clamp(1, gpus));
        Self {
            weight_bytes: self.weight_bytes.div_ceil(gpus),
            kv_bytes_per_token: self.kv_bytes_per_token.div_ceil(kv_shards),
            // NCCL's buffers take about as much again as the context.
            cuda_context_bytes: self.cuda_context_bytes.saturating_mul(gpus.min(2)),
            sizing: Sizing {
                gpu_memory_bytes: (self.sizing.gpu_memory_bytes).map(|bytes| bytes.div_ceil(gpus)),
                ..self.sizing
            },
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(query: u64, key_value: u64) -> Footprint {
        Footprint {
            weight_bytes: 800,
            workspace_bytes: 30,
            kv_bytes_per_token: 16,
            heads: Some(Heads { query, key_value }),
            ..Footprint::default()
        }
    }

    #[test]
    fn a_model_is_split_only_into_whole_heads() {
        let counts = |footprint: Footprint| footprint.gpu_counts().collect::<Vec<_>>();
        assert_eq!(counts(model(64, 8)), [1, 2, 4, 8, 16]);
        assert_eq!(counts(model(28, 4)), [1, 2, 4]);
        assert_eq!(counts(model(9, 3)), [1, 3, 9]);
        assert_eq!(counts(Footprint::default()), [1]);
    }

    #[test]
    fn each_gpu_has_its_own_workspace_and_at_least_one_kv_head() {
        let share = model(32, 2).per_gpu(8);
        assert_eq!(share.weight_bytes, 100);
        assert_eq!((share.workspace_bytes, share.kv_bytes_per_token), (30, 8));
    }
}
