//! The protocol by which a worker streams answers while it generates them.
//!
//! The worker listens on its pod's loopback, which only the API server's `pods/portforward` reaches. A reader
//! sends an HTTP GET request for a task's [`path`]. The response has a [`Piece`] on each line, as JSON, and ends
//! with the task. The feed is a preview: the answers that count are in the job's status.

use serde::{Deserialize, Serialize};

pub const PORT: u16 = 7471;

/// The most bytes of text in one [`Piece`].
pub const MAX_PIECE_BYTES: usize = 16 << 10;

/// The most bytes in a line. JSON may need six bytes to escape one byte of text.
pub const MAX_LINE_BYTES: usize = 7 * MAX_PIECE_BYTES;

/// The most bytes of text in one task's feed. The rest is not shown.
pub const MAX_TEXT_BYTES: usize = 4 << 20;

/// The path of the feed of the `InferenceTask` with this UID. The task need not have begun.
pub fn path(task_uid: &str) -> String {
    format!("/tasks/{task_uid}/answers")
}

/// More of one answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    /// The prompt's position in its task. A task leaves out prompts that an earlier attempt answered.
    pub index: u64,
    pub text: String,
    /// Nothing more follows for this prompt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub last: bool,
}
