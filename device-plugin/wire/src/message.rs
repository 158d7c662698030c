//! The messages.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warmset_core::{Batch, Download, Failure, Report, ResidentModel, Work};

/// The newest protocol that this release speaks.
pub const PROTOCOL: u32 = 4;

/// The oldest protocol that this release speaks. Workers of the previous release speak it while they
/// finish their tasks during an upgrade.
pub const OLDEST_PROTOCOL: u32 = 3;

/// The least time between two of a worker's pulses.
pub const PULSE_INTERVAL: Duration = Duration::from_millis(500);

/// The UID of an `InferenceTask`. Unlike a name, it is never used twice.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TaskId(pub String);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a worker says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum ToPlugin {
    /// The first message on a connection, and only that.
    Hello {
        /// The newest protocol that the worker speaks.
        protocol: u32,
        /// The tasks that it holds: queued, running, or finished and not yet acknowledged.
        tasks: Vec<TaskId>,
    },
    /// A task's progress or its end. Send it [`Report::bounded`], so that it fits in a message.
    Report { task: TaskId, report: Report },
    /// Every model that the worker has in its devices' memory or has parked in host memory. All
    /// sizes are sums over the worker's devices.
    #[serde(rename_all = "camelCase")]
    Residency {
        models: Vec<ResidentModel>,
        /// All that they take of the devices' memory, with any buffers and KV cache.
        device_bytes: u64,
    },
    /// The work has advanced since the last pulse. At most one in each [`PULSE_INTERVAL`].
    #[serde(rename_all = "camelCase")]
    Pulse {
        /// Whether it now waits for its device, and so whether a hang from here is the device's.
        on_device: bool,
    },
}

/// What the plugin says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[expect(clippy::large_enum_variant, reason = "the large one is the common one")]
pub enum ToWorker {
    /// Accepts a `Hello`, and names the protocol for the rest of the connection.
    Welcome { protocol: u32 },
    /// Turns down a `Hello`.
    Refuse { message: String },
    /// Run this task.
    #[serde(rename_all = "camelCase")]
    Assign {
        task: TaskId,
        work: Work,
        /// It comes with each task, so that a new limit reaches a worker that is already running.
        max_resident_models: u32,
    },
    /// End the task with `failure` at the next step, and report what it has finished.
    Stop { task: TaskId, failure: Failure },
    /// The task no longer exists: stop it and forget it.
    Cancel { task: TaskId },
    /// The task's finished report is stored: forget it.
    Acknowledge { task: TaskId },
    /// The batch's job has been deleted: remove its working folder.
    Discard { batch: Box<Batch> },
    /// Download this model in the background, in place of any other.
    Download { download: Option<Download> },
}

impl ToWorker {
    /// The oldest protocol that has this kind of message.
    pub fn protocol(&self) -> u32 {
        match self {
            Self::Discard { .. } | Self::Download { .. } => 4,
            _ => OLDEST_PROTOCOL,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{decode, encode};

    /// Workers outlive the plugin that started them, so these lines must parse after an upgrade.
    #[test]
    fn the_lines_of_protocol_3_keep_their_spelling() {
        for line in [
            r#"{"hello":{"protocol":3,"tasks":["t"]}}"#,
            r#"{"pulse":{"onDevice":true}}"#,
            r#"{"residency":{"models":[{"uri":"hf://a/b","revision":"c","tier":"Gpu","bytes":1}],"deviceBytes":2}}"#,
            r#"{"report":{"task":"t","report":{"stage":"Finished","requests":{"total":1,"completed":1,"failed":0},"usage":{"promptTokens":2,"completionTokens":3,"gpuSeconds":0.5},"results":[{"index":0,"text":"hi","finishReason":"stop"}]}}}"#,
        ] {
            let message: ToPlugin = decode(line.as_bytes()).unwrap();
            assert_eq!(encode(&message).unwrap(), format!("{line}\n").as_bytes());
        }
        for line in [
            r#"{"welcome":{"protocol":3}}"#,
            r#"{"refuse":{"message":"no"}}"#,
            r#"{"assign":{"task":"t","work":{"model":"hf://a/b","prompts":["hi"],"parameters":{"maxTokens":1},"evict":["c-1"]},"maxResidentModels":3}}"#,
            r#"{"stop":{"task":"t","failure":{"reason":"Preempted","message":"m"}}}"#,
            r#"{"cancel":{"task":"t"}}"#,
            r#"{"acknowledge":{"task":"t"}}"#,
        ] {
            let message: ToWorker = decode(line.as_bytes()).unwrap();
            assert_eq!(message.protocol(), 3);
            assert_eq!(encode(&message).unwrap(), format!("{line}\n").as_bytes());
        }
    }

    #[test]
    fn a_field_from_a_newer_release_is_skipped() {
        let line = br#"{"hello":{"protocol":7,"tasks":[],"engines":[{"name":"x"}]}}"#;
        let hello = ToPlugin::Hello {
            protocol: 7,
            tasks: vec![],
        };
        assert_eq!(decode::<ToPlugin>(line).unwrap(), hello);
    }
}
