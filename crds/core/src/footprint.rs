//! How much memory a model needs. The planner and the worker both judge by this.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Heads;

/// A model fits a device only if the device can hold this many tokens, or the model's whole context
/// if that is shorter.
const LEAST_CONTEXT_LENGTH: u64 = 1024;

/// A context that is cut to fit is a multiple of this many tokens.
const CONTEXT_STEP: u64 = 256;

/// A context that is cut to fit leaves one token in this many unused. The job's other workers need
/// the same context, and a GPU of the same kind may have a little less free memory.
const TOKENS_PER_SPARE_TOKEN: u64 = 16;

/// One spare byte is kept for every this many bytes of KV cache, for the driver's rounding and CUDA
/// graphs.
const KV_BYTES_PER_SPARE_BYTE: u64 = 8;

/// A job's settings for the size of its model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Sizing {
    /// The job's model.contextLength. A device must be able to hold all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context_length: Option<u64>,
    /// The job's model.gpuMemory, which replaces the computed estimate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu_memory_bytes: Option<u64>,
}

impl Sizing {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

/// The memory that a model needs, computed from the headers of its files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Footprint {
    /// The size of the weights. A resident model that is not running takes only this much.
    pub weight_bytes: u64,
    /// The size of the buffers that the model uses while it runs.
    pub workspace_bytes: u64,
    /// The size of the KV cache for one token of context.
    pub kv_bytes_per_token: u64,
    /// The size of the worker's CUDA context and its kernels' scratch space. It is the only term
    /// that varies between GPUs.
    #[serde(default)]
    pub cuda_context_bytes: u64,
    /// The model's own context length, in tokens, or 0 if it is unknown.
    pub max_context_length: u64,
    /// The model's attention heads, which decide how many GPUs it can be split across.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heads: Option<Heads>,
    /// The host memory that the model needs.
    #[serde(default)]
    pub host: HostFootprint,
    /// The job's settings for the model's size.
    #[serde(default, skip_serializing_if = "Sizing::is_default")]
    pub sizing: Sizing,
}

/// The host memory that a model needs. A CPU slot also needs the KV cache and the workspace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostFootprint {
    /// The size of the weight files, which counts at 110%. It is 0 for weights that stream to a
    /// GPU.
    pub file_bytes: u64,
    /// The size of the token embedding in f32, which counts at 60%. It is 0 on a GPU.
    pub embedding_bytes: u64,
    /// The memory for the program, the tokenizer and buffers, beyond what the other two terms allow
    /// for.
    pub overhead_bytes: u64,
}

impl HostFootprint {
    pub fn file_term_bytes(&self) -> u64 {
        percent(self.file_bytes, 110)
    }

    pub fn embedding_term_bytes(&self) -> u64 {
        percent(self.embedding_bytes, 60)
    }

    /// The estimate for a model that is loaded but not running.
    pub fn loaded_bytes(&self) -> u64 {
        sum([
            self.file_term_bytes(),
            self.embedding_term_bytes(),
            self.overhead_bytes,
        ])
    }

    /// How much of a host's `memory_bytes` models may use.
    pub fn allowed_bytes(memory_bytes: u64) -> u64 {
        percent(memory_bytes, 90)
    }
}

impl Footprint {
    /// The same model's footprint for another job.
    #[must_use]
    pub fn sized(self, sizing: Sizing) -> Self {
        Self { sizing, ..self }
    }

    /// Whether the model can run at all in `available_bytes`, if only with a shortened context.
    pub fn fits(&self, available_bytes: u64) -> bool {
        self.least_bytes() <= available_bytes
    }

    /// What the model takes to run with the shortest context that the job accepts.
    pub fn least_bytes(&self) -> u64 {
        let computed = self.running_bytes(self.least_context_length());
        self.sizing.gpu_memory_bytes.unwrap_or(computed)
    }

    /// [`Self::least_bytes`] without the term that depends on the GPU. Out-of-memory errors are
    /// recorded under this value.
    pub fn portable_bytes(&self) -> u64 {
        let portable = Self {
            cuda_context_bytes: 0,
            ..*self
        };
        portable.least_bytes()
    }

    /// What the model takes to run with its whole context. A worker evicts until this much is free
    /// or nothing is left to evict, so that no prompt is too long because of another model.
    pub fn full_bytes(&self) -> u64 {
        let computed = self.running_bytes(self.full_context_length());
        self.sizing.gpu_memory_bytes.unwrap_or(0).max(computed)
    }

    pub fn least_context_length(&self) -> u64 {
        let asked = self.sizing.context_length.unwrap_or(LEAST_CONTEXT_LENGTH);
        asked.min(self.max_context_length)
    }

    pub fn full_context_length(&self) -> u64 {
        let asked = self.sizing.context_length.unwrap_or(u64::MAX);
        asked.min(self.max_context_length)
    }

    /// The context length to use on a device whose KV cache can hold `kv_tokens`.
    pub fn context_length_within(&self, kv_tokens: u64) -> u64 {
        if kv_tokens >= self.full_context_length() {
            return self.full_context_length();
        }
        self.rounded_context_length(kv_tokens - kv_tokens / TOKENS_PER_SPARE_TOKEN)
    }

    /// `tokens` rounded down, unless it is the whole context.
    pub fn rounded_context_length(&self, tokens: u64) -> u64 {
        if tokens >= self.full_context_length() {
            return self.full_context_length();
        }
        (tokens - tokens % CONTEXT_STEP).max(self.least_context_length())
    }

    /// The computed need, with a KV cache of `kv_tokens`.
    pub fn running_bytes(&self, kv_tokens: u64) -> u64 {
        sum([
            self.weight_bytes,
            self.kv_term_bytes(kv_tokens),
            self.workspace_bytes,
            self.cuda_context_bytes,
        ])
    }

    /// A KV cache of `kv_tokens` on a device, with the spare memory that goes with it.
    pub fn kv_term_bytes(&self, kv_tokens: u64) -> u64 {
        let spare_bytes = self.kv_bytes_per_token / KV_BYTES_PER_SPARE_BYTE;
        sum([self.kv_bytes_per_token, spare_bytes]).saturating_mul(kv_tokens)
    }

    /// [`Self::least_bytes`] and its terms, in words.
    pub fn terms(&self) -> String {
        match self.sizing.gpu_memory_bytes {
            Some(bytes) => format!("{} (the stated gpuMemory)", Size(bytes)),
            None => self.terms_with(self.least_context_length()),
        }
    }

    /// [`Self::running_bytes`] and its terms, in words.
    pub fn terms_with(&self, tokens: u64) -> String {
        if self.max_context_length == 0 {
            let [all, weights] = [self.running_bytes(0), self.weight_bytes].map(Size);
            let overhead = Size(self.workspace_bytes);
            return format!("{all} (weights {weights} + the runtime's overhead {overhead})");
        }
        format!(
            "{} (weights {} + KV cache {} for {tokens} tokens + workspace {} + CUDA context {})",
            Size(self.running_bytes(tokens)),
            Size(self.weight_bytes),
            Size(self.kv_term_bytes(tokens)),
            Size(self.workspace_bytes),
            Size(self.cuda_context_bytes),
        )
    }

    pub(crate) fn numbers(&mut self) -> impl Iterator<Item = &mut u64> {
        let always = [
            &mut self.weight_bytes,
            &mut self.workspace_bytes,
            &mut self.kv_bytes_per_token,
            &mut self.cuda_context_bytes,
            &mut self.max_context_length,
            &mut self.host.file_bytes,
            &mut self.host.embedding_bytes,
            &mut self.host.overhead_bytes,
        ];
        (always.into_iter())
            .chain((self.heads.iter_mut()).flat_map(|it| [&mut it.query, &mut it.key_value]))
            .chain(&mut self.sizing.context_length)
            .chain(&mut self.sizing.gpu_memory_bytes)
    }
}

/// A number of bytes, printed as the nearest whole MiB. A size between 0 and 1 MiB prints as 1 MiB.
#[derive(Clone, Copy, Debug)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mebibytes = self.0.saturating_add(1 << 19) >> 20;
        write!(f, "{} MiB", mebibytes.max(self.0.min(1)))
    }
}

fn sum<const N: usize>(terms: [u64; N]) -> u64 {
    terms.into_iter().fold(0, u64::saturating_add)
}

fn percent(bytes: u64, share: u128) -> u64 {
    u64::try_from(u128::from(bytes) * share / 100).unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model() -> Footprint {
        Footprint {
            weight_bytes: 1_000_000,
            workspace_bytes: 20_000,
            kv_bytes_per_token: 8,
            cuda_context_bytes: 300,
            max_context_length: 8192,
            ..Footprint::default()
        }
    }

    fn asking(context_length: Option<u64>, gpu_memory_bytes: Option<u64>) -> Footprint {
        model().sized(Sizing {
            context_length,
            gpu_memory_bytes,
        })
    }

    #[test]
    fn a_model_fits_with_less_than_its_whole_context() {
        assert!(model().fits(1_029_516));
        assert!(!model().fits(1_029_515));
        assert_eq!(model().full_bytes(), 1_094_028);
    }

    #[test]
    fn a_context_that_is_cut_still_fits_with_a_little_less_memory() {
        for kv_tokens in 1100..8192 {
            let context_length = model().context_length_within(kv_tokens);
            assert!((kv_tokens * 3 / 4..=kv_tokens - kv_tokens / 16).contains(&context_length));
            assert_eq!(
                model().rounded_context_length(context_length),
                context_length
            );
        }
        assert_eq!(model().context_length_within(8192), 8192);
        assert_eq!(model().context_length_within(0), 1024);
    }

    #[test]
    fn a_stated_context_is_both_the_least_and_the_most() {
        for (context_length, bytes) in [(100, 1_021_200), (4096, 1_057_164)] {
            let sized = asking(Some(context_length), None);
            assert_eq!([sized.least_bytes(), sized.full_bytes()], [bytes; 2]);
        }
    }

    #[test]
    fn stated_memory_decides_the_fit_whether_it_is_more_or_less() {
        assert!(asking(None, Some(5)).fits(5));
        assert!(!asking(None, Some(9_000_000)).fits(8_999_999));
        assert_eq!(asking(None, Some(5)).full_bytes(), model().full_bytes());
    }

    #[test]
    fn absurd_terms_do_not_wrap_around() {
        let absurd = Footprint {
            kv_bytes_per_token: u64::MAX,
            ..model()
        };
        assert!(!absurd.fits(u64::MAX - 1));
        let absurd = HostFootprint {
            file_bytes: u64::MAX,
            embedding_bytes: u64::MAX,
            overhead_bytes: 1,
        };
        assert_eq!(absurd.loaded_bytes(), u64::MAX);
    }
}
