//! The values that a runtime's command is given.

use std::fmt;

macro_rules! placeholders {
    ($($(#[$doc:meta])* $variant:ident => $name:literal,)*) => {
        /// Written as `$(name)`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Placeholder {
            $($(#[$doc])* $variant,)*
        }

        impl Placeholder {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

placeholders! {
    /// The model's folder, or its GGUF file.
    ModelPath => "modelPath",
    /// The `model` of every request that the server is sent. It is the same for every model.
    ModelName => "modelName",
    /// The port of 127.0.0.1 to listen on.
    Port => "port",
    /// `cuda`, or `cpu` on a CPU slot.
    Device => "device",
    /// The runtime's `concurrency`.
    Concurrency => "concurrency",
    /// The job's `model.contextLength`, or else the length that the worker has chosen, if any.
    ContextLength => "contextLength",
    /// The job's `model.quantization`, if it is set.
    Quantization => "quantization",
    /// The GPU memory that the server may take. A CPU slot has none.
    MemoryMib => "memoryMiB",
    /// That memory as a fraction of the GPU's total.
    MemoryFraction => "memoryFraction",
    /// How much of the model must stay in host memory, rounded up, if it does not fit.
    OffloadGib => "offloadGiB",
    /// The number of GPUs or CPU slots that the worker holds.
    Gpus => "gpus",
    /// The size of the KV cache on each CPU slot, in whole GiB. A GPU has none.
    CpuKvCacheGib => "cpuKvCacheGiB",
    /// A folder on the node that outlives the pod, for what the server compiles.
    CompileCache => "compileCache",
    /// `1`, if the server may be asked to sleep.
    Sleep => "sleep",
    /// The parser for tool calls, if the model has one.
    ToolParser => "toolParser",
    /// The parser for reasoning, if the model has one.
    ReasoningParser => "reasoningParser",
    /// The folder of the job's adapter, if it has one.
    AdapterPath => "adapterPath",
    /// The adapter's rank, rounded up to a power of two of at least 8.
    AdapterRank => "adapterRank",
    /// The `model` of every request for the adapter.
    AdapterName => "adapterName",
    /// `cpu` or `gpu`, if the job places the text encoder.
    TextEncoder => "textEncoder",
    /// `cpu` or `gpu`, if the job places the transformer.
    Transformer => "transformer",
    /// `cpu` or `gpu`, if the job places the VAE.
    Vae => "vae",
}

impl fmt::Display for Placeholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "$({})", self.name())
    }
}

impl Placeholder {
    /// The form that adds no text, and only requires the placeholder to have a value.
    pub fn as_condition(self) -> String {
        format!("$(if:{})", self.name())
    }

    /// The placeholder whose condition `text` starts with, and the rest of `text`.
    pub fn strip_condition_from(text: &str) -> Option<(Self, &str)> {
        Self::strip_name_from(text.strip_prefix("$(if:")?)
    }

    /// The placeholder that `text` starts with, and the rest of `text`.
    pub fn strip_from(text: &str) -> Option<(Self, &str)> {
        Self::strip_name_from(text.strip_prefix("$(")?)
    }

    fn strip_name_from(text: &str) -> Option<(Self, &str)> {
        let (name, rest) = text.split_once(')')?;
        let found = Self::ALL.iter().find(|known| known.name() == name)?;
        Some((*found, rest))
    }
}
