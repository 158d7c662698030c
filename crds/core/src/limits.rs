//! Bounds that keep every object within the 1.5 MiB that etcd stores by default.

/// The most inline prompts in one job.
pub const MAX_PROMPTS: usize = 500;

/// The most characters in a job's inline prompts together.
pub const MAX_INPUT_CHARS: usize = 256 * 1024;

/// The most bytes in a [`Work`](crate::Work) once encoded as JSON.
pub const MAX_WORK_BYTES: usize = 800 * 1024;

/// The most bytes of text in a task's results together, once encoded as JSON.
pub const MAX_RESULT_BYTES: usize = 512 * 1024;

/// The most bytes in a failure's message. An Event's note holds no more.
pub const MAX_MESSAGE_BYTES: usize = 1024;

/// The most bytes in a model's URI.
pub const MAX_URI_BYTES: usize = 330;

/// The most models that one GPU lists as resident.
pub const MAX_RESIDENT_MODELS: usize = 64;
