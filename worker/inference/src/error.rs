//! What can go wrong, sorted by whose fault it is: the model's, the request's or the device's.

use std::io;

/// Why a model cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// A valid model of a kind that this engine does not run.
    #[error("{0}")]
    Unsupported(String),
    #[error("{file} is damaged: {problem}; replace it with a whole copy")]
    Corrupt { file: String, problem: String },
    #[error(
        "the model has no {file}; it needs config.json, tokenizer.json and safetensors weights, \
         as transformers saves them, or to be a GGUF file"
    )]
    Missing { file: String },
    #[error("cannot read {file}: {error}")]
    Io { file: String, error: io::Error },
    #[error(transparent)]
    Device(#[from] DeviceError),
}

impl LoadError {
    pub fn corrupt(file: &str, problem: impl std::fmt::Display) -> Self {
        Self::Corrupt {
            file: file.to_owned(),
            problem: problem.to_string(),
        }
    }

    pub fn io(file: &str, error: io::Error) -> Self {
        let file = file.to_owned();
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing { file },
            _ => Self::Io { file, error },
        }
    }
}

/// Why one request is refused. Other requests are not affected. No message quotes the prompt.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error(
        "the prompt has {prompt_tokens} tokens and the answer may take {max_tokens}, but the \
         model's context holds {context_length}; shorten the prompt or ask for fewer tokens"
    )]
    PromptTooLong {
        prompt_tokens: usize,
        max_tokens: usize,
        context_length: usize,
    },
    /// It is over the context, and the rest of its tokens were not counted.
    #[error(
        "the prompt has more tokens than the {context_length} that the model's context holds; \
         shorten the prompt"
    )]
    PromptTooLarge { context_length: usize },
    #[error(
        "input {index} is longer than the model's {max_tokens} tokens; shorten or split it, or \
         ask for truncation"
    )]
    InputTooLong { index: usize, max_tokens: usize },
    #[error("this model gives embeddings, and generates no text; ask it for embeddings")]
    DoesNotGenerate,
    #[error(
        "this model generates text, and gives no embeddings; choose a sentence-transformers model"
    )]
    DoesNotEmbed,
    /// The cause may quote the schema.
    #[error("the schema cannot be enforced, so simplify it: {0}")]
    Unenforceable(String),
    #[error("{param} {message}")]
    Invalid {
        param: &'static str,
        message: String,
    },
    /// The model has no chat template that can be read.
    #[error("{0}")]
    NoTemplate(String),
    /// The template refuses these messages. Its words are the one place that may quote them.
    #[error("the model's chat template refuses these messages: {0}")]
    Template(String),
}

/// Why a device cannot go on.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    /// There is no NVIDIA driver, or it shows no such GPU.
    #[error("{0}")]
    NoDriver(String),
    /// The device is healthy, and works again once memory is freed.
    #[error("out of memory on {device}: {detail}; choose a smaller model or a larger device")]
    OutOfMemory { device: String, detail: String },
    /// Every later CUDA call in this process will fail, so the process must exit.
    #[error("{0}; the CUDA context is lost, and only a new process can use this GPU")]
    Poisoned(String),
    #[error("{0}")]
    Failed(String),
    /// The fault is in the weights, not in the device.
    #[error("the model's output is not a number, so its weights are damaged; replace them")]
    NotANumber,
    /// Infinities soon turn into NaNs, so a GPU that multiplies in F16 cannot tell the two apart.
    #[error(
        "the model's activations exceed the range of F16 (65,504), in which a GPU multiplies these \
         weights, or the weights are damaged; use BF16 weights with no quantization, or the CPU"
    )]
    ActivationOverflow,
    #[error(
        "the model's attention keys or values exceed the range of F16 (65,504), in which the \
         built-in engine caches them; run it in an external runtime (see docs/runtimes.md)"
    )]
    CacheOverflow,
}

impl DeviceError {
    pub fn host_out_of_memory(bytes: usize, error: &io::Error) -> Self {
        Self::OutOfMemory {
            device: "the host".into(),
            detail: format!("cannot allocate {bytes} bytes: {error}"),
        }
    }
}

/// As much of a text from a model's file as an error may quote.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(64)]
}
